"""The colour of tissue, in three numbers."""

import cv2
import numpy as np

from mitoray.data.images import Image
from mitoray.data.stain import DENSITY


def look_of(image: Image, tissue: np.ndarray) -> np.ndarray:
    """Its darkness and its red and blue hues, as logarithms; zeros if there is no tissue.

    `tissue` is a coarser mask of the image.
    """
    if min(image.size_um) < 32 or not tissue.any():
        return np.zeros(3)
    density = cv2.LUT(image.at(1.0).pixels, DENSITY)
    mask = cv2.resize(tissue.view(np.uint8), density.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    red, green, blue = np.array(cv2.mean(density, mask)[:3]) + 1e-4
    return np.log([green, red / green, blue / green])
