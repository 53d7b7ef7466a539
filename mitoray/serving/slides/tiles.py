"""The viewer's tiles. They come from a slide's levels alone, and so never show its label."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from mitoray.errors import NotFoundError
from mitoray.inference.scanning import THUMBNAIL_PX
from mitoray.io.images import BLANK, LEVEL_SLACK, Box, Level, Raster, wrap_pixels
from mitoray.io.pyramids import read_resized
from mitoray.io.reading import open_raster

TILE_PX = 256
MOST_READ_PX, BLOCK_PX = 8192, 2048
"""A tile is made from a square of at most this side, which is read a block at a time."""

OPEN_SLIDES = 4
ANY_MPP = 0.25
"""Tiles are in pixels, so a slide shows before its resolution is known."""

PictureFinder = Callable[[], np.ndarray | None]
"""Gives the small picture of a slide that its count has left."""

_decoding = threading.Semaphore(2)
"""More threads would only take turns at Python's lock, and slow down every other request."""


class OpenSlide:
    """A slide that stays open for as long as anything refers to it."""

    def __init__(self, path: Path) -> None:
        stack = ExitStack()
        self.pyramid = stack.enter_context(open_raster(path, ANY_MPP, path.name)).pyramid
        weakref.finalize(self, stack.close)

    def at(self, mpp: float) -> Raster:
        return Raster(self.pyramid, mpp)

    @property
    def is_shallow(self) -> bool:
        """Whether it lacks the reduced levels from which a view of all of it could be made."""
        return max(self.pyramid.levels[-1].size_px) > MOST_READ_PX

    def cut_tile(self, halvings: int, column: int, row: int, find_picture: PictureFinder) -> bytes:
        """Returns a tile as JPEG. A slow one comes from the slide's picture, if it has one."""
        levels = self.pyramid.levels
        width, height = (math.ceil(side / 2**halvings) for side in levels[0].size_px)
        left, top = column * TILE_PX, row * TILE_PX
        if left >= width or top >= height:
            raise NotFoundError("That tile lies outside the slide.")
        box = left, top, min(width, left + TILE_PX), min(height, top + TILE_PX)
        level = [own for own in levels if own.size_px[0] * LEVEL_SLACK >= width - 1][-1]
        shrink = level.size_px[0] / width
        is_too_large = min(TILE_PX, max(width, height)) * shrink > MOST_READ_PX
        if is_too_large or (shrink > 2 and max(width, height) <= THUMBNAIL_PX):
            picture = None if self.pyramid.scanned_px else find_picture()
            if picture is not None and (is_too_large or picture.shape[1] >= width):
                level = wrap_pixels(picture).levels[0]
            elif is_too_large:
                level = wrap_pixels(np.full((1, 1, 3), BLANK, np.uint8)).levels[0]
        with _decoding:
            return encode_jpeg(_read_in_blocks(level, (width, height), box))


def _read_in_blocks(level: Level, size_px: tuple[int, int], box: Box) -> np.ndarray:
    left, top, right, bottom = box
    step = max(1, int(BLOCK_PX * size_px[0] / level.size_px[0]))
    pixels = np.empty((bottom - top, right - left, 3), np.uint8)
    for x, y in itertools.product(range(left, right, step), range(top, bottom, step)):
        block = read_resized(level, size_px, (x, y, min(right, x + step), min(bottom, y + step)))
        pixels[y - top : y - top + step, x - left : x - left + step] = block
    return pixels


def encode_jpeg(pixels: np.ndarray) -> bytes:
    quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
    return bytes(cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), quality)[1])


@lru_cache(OPEN_SLIDES)
def open_slide(version: tuple[Path, int, int]) -> OpenSlide:
    return OpenSlide(version[0])
