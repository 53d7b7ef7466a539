"""Small data and quick settings for the tests."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pypdf
import tifffile
from PIL import Image as Pillow

from mitoray.data.samples import Field, LabelledCell, Patch
from mitoray.geometry import as_points
from mitoray.inference.bundle import Manifest, open_bundle
from mitoray.storage import as_path
from mitoray.training.config import merge_settings
from tests.synthetic import MPP, draw_field

MITORAY = [sys.executable, "-m", "mitoray"]
TINY_BACKBONE = {"backbone.name": "test_resnet", "backbone.weights": "random"}
QUICK = TINY_BACKBONE | {
    "segmenter.encoder": "test_resnet",
    "segmenter.weights": "random",
    "segmenter.channels": 16,
    "segmenter.steps": 120,
    "segmenter.batch_size": 16,
    "segmenter.learning_rate": 0.01,
    "segmenter.mine_at": [0.5],
    "search.name": "none",
}
OWN_LOGIT = {"finetune.steps": 80, "finetune.batch_size": 16, "finetune.learning_rate": 0.01}


def set_flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def cli(*words, **options):
    command = [*MITORAY, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def as_in_a_terminal():
    """For `preexec_fn`: a process group of its own, and Ctrl-C even if the tests ignore it."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_image(path, size=(80, 60), seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path).encode()) if seed is None else seed)
    Pillow.fromarray(rng.integers(60, 255, (size[1], size[0], 3), np.uint8)).save(path)
    return path


def lay_out(folder, files):
    """A text of None stands for an image of 80 x 60 px."""
    for name, text in {"dataset.yaml": "mpp: 0.5", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(folder / name) if text is None else (folder / name).write_text(text)
    return folder


def write_slide(path, pixels, mpp=MPP, downsamples=(4, 32), compression="jpeg"):
    """A tiled pyramid, with Aperio's description if its name ends in .svs."""
    height, width = pixels.shape[:2]
    options = {"tile": (240, 240), "compression": compression, "metadata": None}
    first = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    if path.suffix == ".svs":
        first = {"description": f"Aperio Image Library v1\n{width}x{height} |MPP = {mpp}"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, **options, **first)
        if path.suffix == ".svs":
            file.write(pixels[::64, ::64], metadata=None)
        for factor in downsamples:
            size = int(width / factor), int(height / factor)
            level = np.asarray(Pillow.fromarray(pixels).resize(size, Pillow.Resampling.BOX))
            file.write(level, subfiletype=int(path.suffix != ".svs"), **options)
    return path


def write_leica(path, pixels, corner_px, size_px, objective="<objective>40</objective>"):
    """An SCN slide at 0.25 µm/px, scanned only where `pixels` lie."""
    height, width = pixels.shape[:2]
    x, y, whole_width, whole_height = (250 * px for px in (*corner_px, *size_px))
    description = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" sizeX="{whole_width}" sizeY="{whole_height}"><image name="i">
<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/>
</pixels><view sizeX="{250 * width}" sizeY="{250 * height}" offsetX="{x}" offsetY="{y}"/>
<scanSettings><objectiveSettings>{objective}</objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""
    tags = {"resolution": (40_000, 40_000), "resolutionunit": "CENTIMETER", "metadata": None}
    tifffile.imwrite(path, pixels, tile=(128, 128), description=description, **tags)
    return path


def geojson(*objects):
    """As QuPath exports them. Each is a label, a geometry's type and its coordinates."""
    features = [
        {
            "type": "Feature",
            "id": str(index),
            "geometry": {"type": kind, "coordinates": coordinates},
            "properties": {"classification": {"name": label}} if label else {},
        }
        for index, (label, kind, coordinates) in enumerate(objects)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def rectangle(label, left, top, right, bottom):
    return label, "Polygon", [[[left, top], [right, top], [right, bottom], [left, bottom]]]


def places(result):
    return as_points([(detection.x, detection.y) for detection in result.detections])


def write_patches(folder, cases, classes=("mitosis", "nonmitosis"), side_px=80):
    for case in cases:
        pixels, *centres = draw_field(np.random.default_rng(100 + case), 448, 6)
        padded = np.pad(pixels, [(side_px // 2,) * 2] * 2 + [(0, 0)], mode="reflect")
        for label, points in zip(classes, centres, strict=False):
            (folder / label).mkdir(parents=True, exist_ok=True)
            for x, y in points:
                patch = Pillow.fromarray(padded[y : y + side_px, x : x + side_px])
                patch.save(folder / label / f"p{case}_{x}_{y}.png")
    (folder / "dataset.yaml").write_text(f"mpp: {MPP}\ncase: '^([^_]+)_'\n")
    return folder


def write_tissue(folder):
    """Unlabelled images, of which the first holds a mitosis."""
    for index in range(8):
        pixels = draw_field(np.random.default_rng(200 + index), 448, int(not index))[0]
        Pillow.fromarray(pixels).save(folder / f"{index}.png")
    (folder / "dataset.yaml").write_text(f"mpp: {MPP}")
    return folder


def sample(name="a", case="c", mitoses=(), patch=False):
    cells = [LabelledCell(x, y, "mitosis", True) for x, y in mitoses]
    if patch and not cells:
        cells = [LabelledCell(5, 5, "look-alike", False)]
    return (Patch if patch else Field)(Path(name), name, case, 1.0, (100, 100), tuple(cells))


def edit_bundle(model, changes):
    """Returns the model in memory, with some dotted keys of its manifest changed."""
    bundle = open_bundle(model).in_memory()
    values = merge_settings(bundle.manifest.model_dump(), changes)
    return replace(bundle, manifest=Manifest.model_validate(values))


def wait_for(condition, seconds=360):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def upload(folder, uri):
    for path in filter(Path.is_file, folder.rglob("*")):
        (as_path(uri) / path.relative_to(folder).as_posix()).write_bytes(path.read_bytes())
    return uri


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def socket_hosts(processes):
    """Every address that the processes listen on or talk to."""
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for link in process.net_connections("inet"):
                hosts |= {end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end}
    return hosts


def print_text(page, pages=None):
    """Prints a browser's page on A4, and returns the PDF's words."""
    reader = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4")))
    assert pages in (None, len(reader.pages))
    return " ".join(" ".join(own.extract_text() for own in reader.pages).split())


@contextmanager
def run_server(*words, token=""):
    """Runs `mitoray serve`, which prints its URL when it is ready."""
    process = psutil.Popen(
        [*MITORAY, "serve", *words, "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=as_in_a_terminal,
        env=os.environ | {"MITORAY_TOKEN": token},
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(60)
