"""Random changes of staining, made in optical density, where stains add up."""

import cv2
import numpy as np

# Haematoxylin and eosin as Ruifrok and Johnston measured them, and the axis that they leave.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
_AXES = np.vstack([_STAINS, np.cross(*_STAINS)]).T
_UNMIX = np.linalg.inv(_AXES)
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def restain(pixels: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """The same tissue with other amounts and hues of each stain, under another lamp."""
    amounts = np.exp(strength * (rng.uniform(-0.3, 0.3, 3) + rng.uniform(-0.2, 0.2)))
    hues = _AXES + strength * rng.normal(0, 0.05, (3, 3))
    lamp = strength * (rng.uniform(-0.03, 0.03, (3, 1)) + rng.uniform(-0.05, 0.05))
    change = np.hstack([(hues * amounts) @ _UNMIX, lamp])
    light = cv2.exp(cv2.transform(cv2.LUT(pixels, DENSITY), -change))
    return cv2.convertScaleAbs(light, alpha=256, beta=-1)
