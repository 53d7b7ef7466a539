"""What a model makes of damaged and undamaged slides, which are laid out from real fields."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import tifffile
from damage import DAMAGES, GLASS, Damage
from harness import Row, arguments, midesec, print_table, remembered
from matplotlib.figure import Figure

import mitoray
from mitoray.api.detection import list_inputs
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample
from mitoray.device import map_in_threads
from mitoray.evaluation.metrics import match_outcome
from mitoray.inference import scanning
from mitoray.inference.bundle import Bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.io.images import Image, Raster
from mitoray.io.reading import open_raster

INKS = {"Red": (205, 35, 50), "Blue": (30, 60, 170), "Green": (25, 120, 80), "Black": (35, 30, 40)}


def read_images(folder: Path) -> list[Image]:
    images = []
    for path, mpp in list_inputs(folder, None).items():
        with open_raster(path, mpp) as raster:
            images.append(raster.region(raster.bounds_um, raster.mpp)[0])
    return images


def lay_out(images: Sequence[Image], columns: int, glass_um: float = 0) -> Image:
    """Sets images in rows, with glass on their right."""
    mpp = images[0].mpp
    frames = [image.at(mpp).pixels for image in images]
    height, width, _ = np.max([frame.shape for frame in frames], axis=0)
    shape = height * math.ceil(len(frames) / columns), width * columns + round(glass_um / mpp), 3
    pixels = np.full(shape, GLASS, np.uint8)
    for index, frame in enumerate(frames):
        top, left = index // columns * height, index % columns * width
        pixels[top : top + len(frame), left : left + frame.shape[1]] = frame
    return Image(pixels, mpp)


def draw_ink(slide: Image, colour: tuple[int, int, int]) -> Image:
    """Draws an uneven stroke of a pen, 0.6 mm wide, down the glass."""
    height, width, _ = slide.pixels.shape
    strip = slide.pixels[:, width - round(1000 / slide.mpp) :]
    rng = np.random.default_rng(0)
    depth = rng.uniform(0.6, 1.1, (40, 25)).astype(np.float32)
    depth[:, :5] = depth[:, -5:] = 0
    depth = cv2.resize(depth, (strip.shape[1], height))[..., None]
    inked = GLASS * (np.float32(colour) / GLASS) ** depth
    inked += 3 * rng.standard_normal(depth.shape, np.float32)
    pixels = np.hstack([slide.pixels[:, : -strip.shape[1]], inked.clip(0, 255).astype(np.uint8)])
    return Image(pixels, slide.mpp)


def write_slide(slide: Image, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 95}}
    with tifffile.TiffWriter(path) as file:
        file.write(slide.pixels, metadata=None, **options)
        file.write(slide.at(16 * slide.mpp).pixels, subfiletype=1, metadata=None, **options)
    return path


def count(model: Pipeline, work: Path, make: Callable[[], Image], **options: float) -> Row:
    slide = make()
    result = model.detect(write_slide(slide, work / "slide.tif"), slide.mpp, **options)
    names = {"count", "tissue_mm2", "excluded_mm2", "mitotic_score", "score_range", "notes"}
    return result.model_dump(include=names) | {"hotspot": result.hotspot and result.hotspot.count}


def measure_recall(model: Pipeline, fields: Sequence[Sample], damage: Damage, grade: float) -> Row:
    """Counts the fields with nothing left out, which shows where a limit belongs."""
    values = model.manifest.model_dump(mode="json")
    values["inference"]["quality"] = model.manifest.inference.quality.without_exclusion()
    lenient = Pipeline(Bundle.from_values(values, model.bundle.in_memory().contents))

    def match(field: Sample) -> tuple[int, ...]:
        image = field.read()
        damaged = damage(image, grade)
        cells = lenient.scan(Raster.of(damaged)).cells
        points_um = cells.points_um * image.size_um / damaged.size_um
        return match_outcome(field, points_um, cells.probabilities).count(model.manifest.threshold)

    tp, fn, fp, _ = np.sum(list(map_in_threads(match, fields)), axis=0).tolist()
    return {"recall": tp / (tp + fn), "count": tp + fp}


def time_quality(model: Pipeline, slide: Path, mpp: float) -> Row:
    """Returns the share of `detect`'s processor time that measures and corrects the quality."""
    seconds = []

    def time_calls(function: Callable) -> Callable:
        def call(*arguments: object) -> object:
            started = time.thread_time()
            result = function(*arguments)
            seconds.append(time.thread_time() - started)
            return result

        return call

    with ExitStack() as stack:
        parts = (scanning, "map_quality"), (scanning, "strengthen"), (scanning.Scanner, "_survey")
        for owner, name in parts:
            stack.enter_context(patch.object(owner, name, time_calls(getattr(owner, name))))
        started = time.process_time()
        model.detect(slide, mpp)
    return {"share": sum(seconds) / (time.process_time() - started)}


def plot(curves: dict[str, list[tuple[float, float, bool]]], undamaged: float, path: Path) -> None:
    """Draws recall against each damage, of which a curve holds grades, recalls and verdicts."""
    figure = Figure(figsize=(13, 3), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (name, curve) in zip(panels, curves.items(), strict=True):
        grades, recalls, is_scored = map(np.array, zip(*sorted(curve), strict=True))
        axes.plot(grades, recalls, color="silver")
        axes.plot(grades[is_scored], recalls[is_scored], "o", label="slide scored")
        axes.plot(grades[~is_scored], recalls[~is_scored], "x", label="no score")
        axes.axhline(0.75 * undamaged, color="grey", linestyle=":", label="a quarter lost")
        axes.set(xlabel=name, ylim=(-0.03, 1))
    panels[0].set_ylabel("Recall")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=80)


def describe(row: Row, plain: Row) -> list[object]:
    shares = (row[name] / plain[name] for name in ("count", "tissue_mm2"))
    causes = " ".join(note.split(". ")[0].rstrip(".") + "." for note in row["notes"][:2])
    return [*shares, row["hotspot"], row["mitotic_score"] or f"none: {causes}"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--only", choices=("damaged", "undamaged"))
    args = parser.parse_args()
    model = mitoray.load(args.model)
    work = args.work / f"quality-{model.model_id}"
    if args.only != "undamaged":
        report_damaged(model, args.data, midesec(args.data, args.work)[0], work)
    if args.only != "damaged":
        report_undamaged(model, args.data, work)


def report_damaged(model: Pipeline, data: Path, validation: Path, work: Path) -> None:
    images = read_images(data / "midesec")[:48]
    fields = read_folders(validation, None).samples

    def try_slide(name: str, make: Callable[..., Image], *arguments: object) -> Row:
        job = partial(count, model, work, partial(make, *arguments))
        return remembered(work / f"{name}.json", job)

    def try_fields(name: str, damage: Damage, grade: float) -> Row:
        job = partial(measure_recall, model, fields, damage, grade)
        return remembered(work / f"recall {name}.json", job)

    def lay_out_damaged(damage: Damage, grade: float) -> Image:
        return lay_out([damage(image, grade) for image in images], 8)

    plain = try_slide("plain", lay_out, images, 8, 1000)
    recall = try_fields("plain", lambda image, _: image, 0)["recall"]
    rows, curves = [["Undamaged", recall, *describe(plain, plain)]], {}
    for kind, (damage, undamaged, grades) in DAMAGES.items():
        curves[kind] = [(undamaged, recall, True)]
        for grade in grades:
            row = try_slide(name := f"{kind}: {grade}", lay_out_damaged, damage, grade)
            own = try_fields(name, damage, grade)["recall"]
            curves[kind].append((grade, own, bool(row["mitotic_score"])))
            rows.append([name, own, *describe(row, plain)])
    for name, colour in INKS.items():
        row = try_slide(name, lambda own: draw_ink(lay_out(images, 8, 1000), own), colour)
        rows.append([f"{name} ink beside it", "", *describe(row, plain)])
    core = try_slide("core", lay_out, images, 2, 2000)
    rows.append(["A core 0.5 mm wide", "", *describe(core, plain)])
    print_table(["Slide", "Recall", "Count", "Area", "Hotspot", "Score"], rows)
    plot(curves, recall, work / "damage.png")
    slide = write_slide(lay_out(images, 8), work / "slide.tif")
    cost = remembered(work / "cost.json", partial(time_quality, model, slide, images[0].mpp))
    print(f"The quality map takes {cost['share']:.1%} of the time.\n")


def report_undamaged(model: Pipeline, data: Path, work: Path) -> None:
    def lay_out_folder(folder: Path) -> Image:
        images = read_images(folder)
        return lay_out(images, math.ceil(len(images) ** 0.5))

    rows = []
    slides = filter(Path.is_dir, [*data.glob("quiet/*"), *data.glob("tissue/*")])
    for folder in data / "midesec", data / "midog094", *sorted(slides):
        options = {} if folder.parent.name == "quiet" else {"hotspot_mm2": 0.25}  # some are small
        job = partial(count, model, work, partial(lay_out_folder, folder), **options)
        row = remembered(work / f"{folder.name}.json", job)
        lost = row["excluded_mm2"] / (row["excluded_mm2"] + row["tissue_mm2"])
        score = "given" if options else f"{row['mitotic_score']}, in {row['score_range']}"
        verdict = score if row["mitotic_score"] else f"none: {' '.join(row['notes'])}"
        rows.append([folder.relative_to(data), row["tissue_mm2"], row["count"], lost, verdict])
    print_table(["Slide", "mm²", "Count", "Share left out", "Score"], rows)


if __name__ == "__main__":
    main()
