"""An image or a slide that is read a region at a time, whatever its format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.data.images import Image
from mitoray.data.resolution import Stated

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

LEVEL_SLACK = 1.1
"""A level this much coarser than asked for still serves: scanners' 40x runs from 0.22 to 0.27."""


@dataclass(frozen=True)
class Level:
    """`read` gives RGB uint8, from any thread."""

    size_px: tuple[int, int]
    read: Callable[[Box], np.ndarray]


@dataclass(frozen=True)
class Pyramid:
    """What a file holds, finest level first. `scanned_px` is a slide's bounds, if it has any."""

    levels: Sequence[Level]
    stated: Stated | None = None
    scanned_px: Box | None = None
    rotated: bool = False
    is_slide: bool = False


@dataclass(frozen=True)
class Raster:
    """Micrometres count from the top left corner of the finest level."""

    pyramid: Pyramid
    mpp: float

    @classmethod
    def of(cls, image: Image) -> "Raster":
        return cls(in_memory(image.pixels), image.mpp)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.pyramid.levels[0].size_px

    @property
    def bounds_px(self) -> Box:
        return self.pyramid.scanned_px or (0, 0, *self.size_px)

    @property
    def bounds_um(self) -> np.ndarray:
        """The top left and the bottom right corner, shape (2, 2)."""
        return np.reshape(self.bounds_px, (2, 2)) * self.mpp

    @property
    def area_mm2(self) -> float:
        return float(np.diff(self.bounds_um, axis=0).prod()) / 1e6

    def level_for(self, mpp: float) -> Level:
        """The coarsest level that is fine enough."""
        finest, *others = self.pyramid.levels
        fine = [level for level in others if self.pixel_um(level).mean() <= mpp * LEVEL_SLACK]
        return fine[-1] if fine else finest

    def pixel_um(self, level: Level) -> np.ndarray:
        """From the sizes, along each axis: a rounded downsample would drift across the slide."""
        return np.asarray(np.divide(self.size_px, level.size_px) * self.mpp)

    def region(self, corners_um: np.ndarray, mpp: float) -> tuple[Image, np.ndarray]:
        """As much as exists between two corners, at `mpp` or finer, and where it starts."""
        level = self.level_for(mpp)
        pixel_um = self.pixel_um(level)
        start, stop = np.rint(corners_um / pixel_um).astype(int)
        start = start.clip(0, np.subtract(level.size_px, 1))
        left, top, right, bottom = np.r_[start, stop.clip(start + 1, level.size_px)].tolist()
        return Image(level.read((left, top, right, bottom)), pixel_um.mean()), start * pixel_um

    def cut(self, box_px: Box) -> Image:
        return Image(self.pyramid.levels[0].read(box_px), self.mpp)

    def patch(self, centre_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        reach_um = side_px * mpp / 2 + 2
        image, origin_um = self.region(np.array([centre_um - reach_um, centre_um + reach_um]), mpp)
        return np.asarray(image.patches((centre_um - origin_um)[None], side_px, mpp)[0])


def in_memory(pixels: np.ndarray) -> Pyramid:
    height, width = pixels.shape[:2]
    return Pyramid([Level((width, height), lambda box: pixels[box[1] : box[3], box[0] : box[2]])])


def on_glass(pixels: np.ndarray) -> np.ndarray:
    """From RGBA to RGB. What is transparent was not scanned, and is white like the glass."""
    colours, alpha = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
    if alpha.min() == 255:
        return np.asarray(colours)
    return np.asarray(~cv2.multiply(~colours, cv2.merge([alpha] * 3), scale=1 / 255))
