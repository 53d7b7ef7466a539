"""The small picture of a slide, and its map of tissue."""

from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.data.images import Image
from mitoray.data.tissue import CELL_UM

MAP_PX = 1600


@dataclass(frozen=True)
class Chart:
    """A small picture of all within `bounds_um`, and the share of tissue in each of its pixels."""

    bounds_um: np.ndarray
    picture: np.ndarray
    tissue: np.ndarray

    @classmethod
    def blank(cls, bounds_um: np.ndarray, coarse: Image | None) -> "Chart":
        extent_um = np.diff(bounds_um, axis=0)[0]
        width, height = np.ceil(extent_um / max(CELL_UM, extent_um.max() / MAP_PX)).astype(int)
        pixels = coarse.pixels if coarse else np.full((1, 1, 3), 255, np.uint8)
        return cls(bounds_um, _fitted(pixels, (height, width)), np.zeros((height, width), "f4"))

    def in_pixels(self, points_um: np.ndarray) -> np.ndarray:
        shares = (points_um - self.bounds_um[0]) / np.diff(self.bounds_um, axis=0)
        return np.asarray(shares * self.tissue.shape[::-1])

    def window(self, corners_um: np.ndarray) -> tuple[slice, slice]:
        (left, top), (right, bottom) = np.rint(self.in_pixels(corners_um)).astype(int)
        return slice(top, bottom), slice(left, right)

    def draw(self, corners_um: np.ndarray, picture: np.ndarray, tissue: np.ndarray) -> None:
        window = self.window(corners_um)
        if all(size := self.tissue[window].shape):
            self.picture[window] = _fitted(picture, size)
            self.tissue[window] = _fitted(tissue.astype(np.float32), size)


def _fitted(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.asarray(cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA))
