"""Training images on disk, decoded and in small tiles, so that any crop is a few short reads."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mitoray.data.samples import Sample, View
from mitoray.device import map_in_threads
from mitoray.io.images import Box, Level, Pyramid, Raster
from mitoray.progress import show_progress
from mitoray.storage import compute_key, write_atomically

TILE_PX = 64
TILE_BYTES = TILE_PX * TILE_PX * 3
HEADER_BYTES = 8
"""A file holds its image's width and height as two int32, and then its RGB tiles, row by row."""


def measure_cache(samples: Sequence[Sample], mpp: float) -> int:
    """Returns the bytes that the samples take in a cache."""
    sides = (np.multiply(s.size_px, s.mpp / max(s.mpp, mpp)) for s in samples)
    return sum(int(np.ceil(side / TILE_PX).prod()) * TILE_BYTES for side in sides)


def cache_samples(
    samples: Sequence[Sample], mpp: float, folder: Path, first: int = 0
) -> list[Raster]:
    """Writes the samples that `folder` lacks, and opens them all.

    They are stored at `mpp`, or at their own resolution if that is coarser. Workers that share the
    folder each give another `first` sample to start at, and so share the work.
    """
    cache = partial(_cache_sample, mpp=mpp, folder=folder)
    rasters = map_in_threads(cache, [*samples[first:], *samples[:first]])
    rotated = list(show_progress("Caching tiles", len(samples), rasters))
    return rotated[len(samples) - first :] + rotated[: len(samples) - first]


def _cache_sample(sample: Sample, mpp: float, folder: Path) -> Raster:
    mpp = max(sample.mpp, mpp)
    path = folder / f"{compute_key(sample.digest, sample.mpp, mpp)}.tiles"
    if not path.exists():
        write_atomically(path, _encode(View(sample).read().at(mpp).pixels))
    width, height = np.fromfile(path, "<i4", count=2).tolist()
    level = Level((width, height), partial(_read_box, path, math.ceil(width / TILE_PX)))
    return Raster(Pyramid([level]), mpp)


def _encode(pixels: np.ndarray) -> bytes:
    height, width = pixels.shape[:2]
    pixels = np.pad(pixels, ((0, -height % TILE_PX), (0, -width % TILE_PX), (0, 0)))
    tiles = pixels.reshape(len(pixels) // TILE_PX, TILE_PX, -1, TILE_PX, 3).swapaxes(1, 2)
    return np.array([width, height], "<i4").tobytes() + tiles.tobytes()


def _read_box(path: Path, tiles_across: int, box: Box) -> np.ndarray:
    """Reads a box of pixels. A memory map would add every page that was read to our memory."""
    left, top, right, bottom = box
    rows = range(top // TILE_PX, math.ceil(bottom / TILE_PX))
    columns = range(left // TILE_PX, math.ceil(right / TILE_PX))
    tiles = np.empty((len(rows), len(columns), TILE_PX, TILE_PX, 3), np.uint8)
    with path.open("rb", buffering=0) as file:
        for row, strip in zip(rows, tiles, strict=True):
            file.seek(HEADER_BYTES + (row * tiles_across + columns.start) * TILE_BYTES)
            file.readinto(strip.data)
    pixels = tiles.swapaxes(1, 2).reshape(len(rows) * TILE_PX, -1, 3)
    x, y = left % TILE_PX, top % TILE_PX
    return pixels[y : y + bottom - top, x : x + right - left]
