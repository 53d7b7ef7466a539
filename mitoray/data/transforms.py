"""Random changes of geometry, staining and focus that leave a mitosis a mitosis."""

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


MAX_ZOOM = 1.2


def random_turn(rng: np.random.Generator, most_shrunk: float = MAX_ZOOM) -> np.ndarray:
    """A 2 x 2 matrix that rotates, zooms a little, and mirrors half the time."""
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin, mirror = np.cos(angle), np.sin(angle), rng.choice((-1, 1))
    zoom = np.exp(rng.uniform(-np.log(MAX_ZOOM), np.log(most_shrunk)))
    return zoom * np.array([[cos * mirror, -sin], [sin * mirror, cos]])


def warp(pixels: np.ndarray, centre_px: np.ndarray, turn: np.ndarray, side_px: int) -> np.ndarray:
    """The square whose point p, counted from its middle, shows `centre_px + turn @ p`."""
    # OpenCV counts from the middle of the first pixel, we from its corner.
    origin = centre_px - 0.5 + turn @ np.full(2, 0.5 - side_px / 2)
    return cv2.warpAffine(
        pixels,
        np.column_stack([turn, origin]),
        (side_px, side_px),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )


def vary_look(pixels: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """Another staining and, at times, another focus."""
    if rng.random() < 0.25:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.3, 0.8))
    return restain(pixels, rng, strength)


def oriented(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """One of the eight ways to lay squares down, for pixels of shape (..., side, side, 3)."""
    turned = np.rot90(pixels, (0, 2, 1, 3)[orientation % 4], axes=(-3, -2))
    return np.flip(turned, axis=-2) if orientation % 8 >= 4 else turned
