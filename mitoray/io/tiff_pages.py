"""Decodes a TIFF's tiles and strips. OpenSlide's compositing would take three times as long."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from mitoray.io.images import Box, Level
from mitoray.io.pyramids import mend_levels, read_resized

LARGEST_TILE = 8192**2
IN_MEMORY_BYTES = 2**29

Redraw = Callable[[Box], np.ndarray | None]
"""Gives the samples of a tile that the file leaves empty, or None where nothing was scanned."""


def read_levels(pages: Sequence[Any]) -> list[Level]:
    """Returns one plane's levels, finest first. They give all samples, in the file's own type."""
    levels: list[Level] = []
    for page in pages:
        layout = page.keyframe
        size_px = layout.imagewidth, layout.imagelength
        if layout.is_tiled:
            redraw = partial(_redraw, pages[0], levels[-1], size_px) if levels else lambda _: None
            level = Level(size_px, _from_tiles(page, redraw), (layout.tilewidth, layout.tilelength))
        else:
            level = Level(size_px, _from_strips(page))
        levels = mend_levels([*levels, level])
    return levels


def _redraw(finest: Any, finer: Level, size_px: tuple[int, int], box: Box) -> np.ndarray | None:
    """Makes a reduced level's missing tile from the level below, if the scan has pixels there."""
    layout = finest.keyframe
    if layout.is_tiled:
        across, down = _count_tiles(layout)
        scale = np.divide((layout.imagewidth, layout.imagelength), size_px)
        corners = np.reshape(box, (2, 2)) * scale / (layout.tilewidth, layout.tilelength)
        (left, top), (right, bottom) = np.floor(corners[0]), np.ceil(corners[1])
        rows = range(int(top), min(down, int(bottom)))
        below = (
            finest.databytecounts[y * across + int(left) : y * across + int(right)] for y in rows
        )
        if not any(map(any, below)):
            return None
    return read_resized(finer, size_px, box)


def _count_tiles(layout: Any) -> tuple[int, int]:
    return -(-layout.imagewidth // layout.tilewidth), -(-layout.imagelength // layout.tilelength)


def _from_strips(page: Any) -> Callable[[Box], np.ndarray]:
    """Returns a reader that decodes all strips once: if they are large, into a temporary file."""

    @cache
    def whole() -> np.ndarray:
        large = page.keyframe.nbytes > IN_MEMORY_BYTES
        planes = page.asarray(out="memmap" if large else None, squeeze=False, maxworkers=1)[:, 0]
        return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)

    def read(box: Box) -> np.ndarray:
        with page.parent.filehandle.lock:
            return whole()[box[1] : box[3], box[0] : box[2]]

    return read


def _from_tiles(page: Any, redraw: Redraw) -> Callable[[Box], np.ndarray]:
    layout, handle = page.keyframe, page.parent.filehandle
    height, width = layout.tilelength, layout.tilewidth
    if not 0 < height * width <= LARGEST_TILE:
        raise ValueError(f"its tiles of {width} x {height} px are too large")
    across, down = _count_tiles(layout)
    planes, depth, decode = layout.shaped[0], layout.shaped[-1], layout.decode

    def read(box: Box) -> np.ndarray:
        left, top, right, bottom = box
        pixels = np.empty((bottom - top, right - left, planes * depth), layout.dtype)
        ys, xs = range(top - top % height, bottom, height), range(left - left % width, right, width)
        for plane, y, x in itertools.product(range(planes), ys, xs):
            index = (plane * down + y // height) * across + x // width
            with handle.lock:
                handle.seek(page.dataoffsets[index])
                data = handle.read(page.databytecounts[index])
            if len(data) < page.databytecounts[index]:
                raise ValueError("the file is cut short")
            x0, y0, x1, y1 = (
                max(x, left),
                max(y, top),
                min(x + width, right),
                min(y + height, bottom),
            )
            samples = slice(plane * depth, (plane + 1) * depth)
            target = pixels[y0 - top : y1 - top, x0 - left : x1 - left, samples]
            if data:
                tile = decode(data, index, jpegtables=page.jpegtables)[0][0]
                target[:] = tile[y0 - y : y1 - y, x0 - x : x1 - x]
            elif (redrawn := redraw((x0, y0, x1, y1))) is not None:
                target[:] = redrawn[..., samples]
            else:  # never scanned
                target[:] = np.iinfo(layout.dtype).max
        return pixels

    return read
