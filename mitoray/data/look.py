"""A few numbers for how tissue looks: its colour, and the size of its structures."""

import cv2
import numpy as np

from mitoray.data.images import Image
from mitoray.data.stain import DENSITY

LOOKS = ("darkness", "red hue", "blue hue", "contrast", "grain")


def look_of(image: Image, tissue: np.ndarray) -> np.ndarray:
    """One number for each of `LOOKS`, over the tissue. `tissue` is a coarser mask of the image."""
    if min(image.size_um) < 32 or not tissue.any():
        return np.zeros(len(LOOKS))
    density = cv2.LUT(image.at(1.0).pixels, DENSITY)

    def mean(values: np.ndarray) -> np.ndarray:
        mask = cv2.resize(
            tissue.view(np.uint8), values.shape[1::-1], interpolation=cv2.INTER_NEAREST
        )
        return np.array(cv2.mean(values, mask)[:3]) + 1e-4

    red, green, blue = mean(density)
    level, bands = cv2.extractChannel(density, 0), []
    for _ in range(4):
        coarser = cv2.pyrDown(level)
        bands.append(mean(cv2.absdiff(level, cv2.pyrUp(coarser, dstsize=level.shape[::-1])))[0])
        level = coarser
    grain = (bands[0] * bands[1] / bands[2] / bands[3]) ** 0.5
    return np.log([green, red / green, blue / green, bands[1] / red, grain])
