"""Ways in which a slide goes wrong, each applied to an image at a grade."""

from collections.abc import Callable

import cv2
import numpy as np

from mitoray.io.images import Image

GLASS = 245


def _compress(pixels: np.ndarray) -> np.ndarray:
    """Passes pixels through JPEG, as a scanner does after whatever has gone wrong."""
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], 1)


def defocus(image: Image, sigma_um: float) -> Image:
    return Image(_compress(cv2.GaussianBlur(image.pixels, (0, 0), sigma_um / image.mpp)), image.mpp)


def stain(image: Image, density: float) -> Image:
    table = (GLASS * (np.arange(256) / GLASS) ** density).clip(0, 255).astype(np.uint8)
    return Image(_compress(cv2.LUT(image.pixels, table)), image.mpp)


def fold(image: Image, layers: float) -> Image:
    """Lays turned copies of the tissue over it. A fraction is a paler one."""
    light = image.pixels.astype(np.float32)
    for layer in range(1, int(np.ceil(layers))):
        other = np.flip(image.pixels, axis=(0, 1)[: 3 - layer]) / np.float32(GLASS)
        light *= other ** min(1, layers - layer)
    return Image(_compress(light.clip(0, 255).astype(np.uint8)), image.mpp)


def scan_at(image: Image, mpp: float) -> Image:
    return Image(_compress(image.at(mpp).pixels), mpp)


def misstate(image: Image, factor: float) -> Image:
    return Image(image.pixels, image.mpp * factor)


Damage = Callable[[Image, float], Image]
DAMAGES: dict[str, tuple[Damage, float, tuple[float, ...]]] = {
    "Out of focus, µm": (defocus, 0, (0.25, 0.4, 0.5, 0.6, 0.75, 1, 1.5, 2)),
    "Stain density": (stain, 1, (1.5, 0.7, 0.5, 0.35, 0.25, 0.15)),
    "Layers of tissue": (fold, 1, (1.5, 2, 3)),
    "Scanned at µm per pixel": (scan_at, 0.25, (0.5, 0.7, 0.85, 1)),
    "Stated over true resolution": (misstate, 1, (0.5, 0.7, 0.85, 1.2, 1.4, 2)),
}
"""Each damage, the grade that does nothing, and the grades to try."""
