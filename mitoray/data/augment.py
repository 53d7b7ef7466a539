"""Random changes that leave a mitosis a mitosis."""

import cv2
import numpy as np

from mitoray.data.stain import restain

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
