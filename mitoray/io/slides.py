"""Scanners' formats, through OpenSlide."""

import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import openslide
from openslide_bin import libopenslide1

from mitoray.io.images import Box, Level, Pyramid, blend_onto_glass, make_resolution
from mitoray.storage import is_remote


def open_slide(path: Path) -> openslide.OpenSlide:
    if _crashes(path.resolve(), path.stat().st_mtime_ns):
        raise openslide.OpenSlideError("it crashes OpenSlide")
    return openslide.OpenSlide(path)


@lru_cache(4096)
def _crashes(path: Path, version: int) -> bool:
    """Tells whether a file crashes OpenSlide, as some damaged headers do, by trying it apart."""
    # The bare library starts ten times as fast as its Python package.
    trial = "import ctypes, os, sys\n"
    trial += "ctypes.CDLL(sys.argv[1]).openslide_open(os.fsencode(sys.argv[2]))"
    command = [sys.executable, "-I", "-S", "-c", trial, libopenslide1._name, str(path)]
    ended = subprocess.run(command, capture_output=True)
    return ended.returncode not in (0, 1, -2)  # -2 is Ctrl-C


def read_slide_pyramid(slide: openslide.OpenSlide) -> Pyramid:
    def level(index: int) -> Level:
        downsample = slide.level_downsamples[index]

        def read(box: Box) -> np.ndarray:
            left, top, right, bottom = box
            corner = round(left * downsample), round(top * downsample)
            region = slide.read_region(corner, index, (right - left, bottom - top))
            return blend_onto_glass(np.asarray(region))

        width, height = map(int, numbers(f"openslide.level[{index}].tile-{{}}", "width", "height"))
        return Level(slide.level_dimensions[index], read, (width, height) if width else None)

    def numbers(pattern: str, *names: str) -> list[float]:
        return [float(slide.properties.get(pattern.format(name), 0)) for name in names]

    x, y, width, height = map(int, numbers("openslide.bounds-{}", "x", "y", "width", "height"))
    x_mpp, y_mpp = numbers("openslide.mpp-{}", "x", "y")
    x_nm, y_nm = numbers("hamamatsu.{}OffsetFromSlideCentre", "X", "Y")
    return Pyramid(
        [level(index) for index in range(slide.level_count)],
        make_resolution(x_mpp, y_mpp),
        scanned_px=(x, y, x + width, y + height) if width and height else None,
        is_slide=True,
        centre_um=(x_nm / 1000, y_nm / 1000),
    )


SAMPLE_PX, SAME_GREY_LEVELS = 64, 3


def agree(first: Pyramid, second: Pyramid) -> bool:
    """Tells whether two readers give levels of the same sizes, which start with the same pixels."""
    if [own.size_px for own in first.levels] != [own.size_px for own in second.levels]:
        return False
    for one, other in zip(first.levels, second.levels, strict=True):
        box = 0, 0, min(SAMPLE_PX, one.size_px[0]), min(SAMPLE_PX, one.size_px[1])
        if np.abs(one.read(box).astype(int) - other.read(box)).mean() > SAME_GREY_LEVELS:
            return False
    return True


def keep_one_file_per_slide(files: list[Path]) -> list[Path]:
    """Drops all but one of each slide's DICOM files. Each holds a level, and any opens all."""
    first_of: dict[object, Path] = {}
    for path in files:
        series: object = path
        if not is_remote(path):
            with suppress(openslide.OpenSlideError), open_slide(path) as slide:
                series = path.parent, slide.properties.get("dicom.SeriesInstanceUID", path)
        first_of.setdefault(series, path)
    return list(first_of.values())
