"""The outline of each candidate, as its radius in each of several directions."""

import cv2
import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.segment.candidates import Candidates

RAYS = np.exp(2j * np.pi * np.arange(16) / 16)
STEPS_UM = np.arange(1.5, 10.1, 0.5)


def radii_um(logits: np.ndarray, cell_um: float, found: Candidates) -> np.ndarray:
    """Shape (n, rays): where the probability has fallen to half of the peak's."""
    if not len(found):
        return np.empty((0, len(RAYS)), np.float32)
    centres = found.points_um @ np.array([1, 1j])
    cells = (centres[:, None] + np.outer(RAYS, STEPS_UM).ravel()) / cell_um - (0.5 + 0.5j)
    places = cells.real.astype(np.float32), cells.imag.astype(np.float32)
    along = cv2.remap(logits, *places, cv2.INTER_LINEAR, borderValue=-50)
    outside = sigmoid(along) < sigmoid(found.logits)[:, None] / 2
    outside = outside.reshape(len(found), len(RAYS), len(STEPS_UM))
    outside[..., -1] = True
    return STEPS_UM[outside.argmax(axis=2)].astype(np.float32)


def rings_um(points_um: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Shape (n, rays, 2)."""
    return np.asarray(points_um[:, None] + radii[..., None] * np.c_[RAYS.real, RAYS.imag])
