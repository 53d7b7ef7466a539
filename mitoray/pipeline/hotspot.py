"""How much tissue an image holds, and where its mitoses are densest."""

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.data.images import Image

WINDOW_MM2 = 2.0
GLASS = 215
"""Tissue is darker than this in at least one colour, at 8 µm per pixel."""


class Hotspot(BaseModel, frozen=True):
    """A window in the image's pixels, from its top left corner."""

    x: float
    y: float
    width: float
    height: float
    area_mm2: float
    count: int


def tissue_mm2(image: Image) -> float:
    height, width = image.pixels.shape[:2]
    step = max(1, int(2 / image.mpp))
    coarse = Image(image.pixels[::step, ::step], image.mpp * step).at(8.0).pixels
    glass = cv2.inRange(coarse, np.full(3, GLASS), np.full(3, 255))
    return float((glass == 0).mean() * height * width * image.mpp**2 / 1e6)


def find_hotspot(points_um: np.ndarray, size_um: np.ndarray, mpp: float) -> Hotspot:
    """The fullest window inside an image of at least its area: a square, where one fits."""
    area_um2 = WINDOW_MM2 * 1e6
    width = float(np.clip(area_um2**0.5, area_um2 / size_um[1], size_um[0]))
    height = area_um2 / width
    best = 0, 0.0, 0.0
    # Some fullest window has a point on its left edge and one on its top, or meets the border.
    for left in np.unique(np.minimum(points_um[:, 0], size_um[0] - width)):
        inside = (points_um[:, 0] >= left) & (points_um[:, 0] <= left + width + 1e-6)
        ys = np.sort(points_um[inside, 1])
        tops = np.minimum(ys, size_um[1] - height)
        counts = np.searchsorted(ys, tops + height + 1e-6) - np.searchsorted(ys, tops)
        best = max(best, (int(counts.max()), float(left), float(tops[counts.argmax()])))
    x, y, width, height = (round(length / mpp, 1) for length in (*best[1:], width, height))
    return Hotspot(x=x, y=y, width=width, height=height, area_mm2=WINDOW_MM2, count=best[0])
