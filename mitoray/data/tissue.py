"""Tells stained tissue from glass, black padding, dust and green ink."""

import cv2
import numpy as np

from mitoray.data.images import Image

CELL_UM = 8.0
GLASS, FAINTEST_GLASS = 215, 232
NUCLEUS_RED = 205
"""Haematoxylin absorbs red. Nothing with more red than this, over 2 µm, is chromatin."""


def is_tissue(pixels: np.ndarray, glass: int = GLASS) -> np.ndarray:
    """For pixels of several micrometres. Both stains absorb green most."""
    red, green, blue = cv2.split(pixels)
    return np.asarray((green < glass) & (cv2.subtract(cv2.max(red, blue), green) > 4))


def tissue_of(image: Image) -> np.ndarray:
    return is_tissue(image.at(CELL_UM).pixels)


def nuclei_box(pixels: np.ndarray, step: int) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom of all that could be a nucleus, in cells of `step` pixels."""
    size = pixels.shape[1] // step, pixels.shape[0] // step
    red = cv2.resize(cv2.extractChannel(pixels, 0), size, interpolation=cv2.INTER_AREA)
    x, y, width, height = cv2.boundingRect(cv2.inRange(red, 0, NUCLEUS_RED))
    return (x, y, x + width, y + height) if width else None
