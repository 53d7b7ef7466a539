"""Random changes of geometry, staining and focus that leave a mitosis a mitosis."""

import cv2
import numpy as np

# Haematoxylin and eosin as Ruifrok and Johnston measured them, and the axis that they leave.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
_AXES = np.vstack([_STAINS, np.cross(*_STAINS)]).T
_UNMIX = np.linalg.inv(_AXES)
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
STRIP_PX = 256
"""A field is restained this many rows at a time, since its densities take four times its bytes."""


def restain(pixels: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """Returns the tissue with other amounts and hues of each stain, under another lamp.

    The change is made in optical density, where stains add up.
    """
    amounts = np.exp(strength * (rng.uniform(-0.3, 0.3, 3) + rng.uniform(-0.2, 0.2)))
    hues = _AXES + strength * rng.normal(0, 0.05, (3, 3))
    lamp = strength * (rng.uniform(-0.03, 0.03, (3, 1)) + rng.uniform(-0.05, 0.05))
    change = np.hstack([(hues * amounts) @ _UNMIX, lamp])
    restained = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), STRIP_PX):
        rows = slice(top, top + STRIP_PX)
        light = cv2.exp(cv2.transform(cv2.LUT(pixels[rows], DENSITY), -change))
        restained[rows] = cv2.convertScaleAbs(light, alpha=256, beta=-1)
    return restained


MAX_ZOOM = 1.2


def draw_affine(rng: np.random.Generator, most_enlarged: float, most_shrunk: float) -> np.ndarray:
    """Draws a 2 x 2 matrix that rotates, zooms a little, and mirrors half the time."""
    angle = rng.uniform(0, 2 * np.pi)
    cos = np.cos(angle)
    sin = np.sin(angle)
    mirror = 1 if rng.random() < 0.5 else -1
    zoom = np.exp(rng.uniform(-np.log(most_enlarged), np.log(most_shrunk)))
    return zoom * np.array([[cos * mirror, -sin], [sin * mirror, cos]])


def warp(pixels: np.ndarray, centre_px: np.ndarray, affine: np.ndarray, side_px: int) -> np.ndarray:
    """Cuts the square whose point p, counted from its middle, shows `centre_px + affine @ p`."""
    # OpenCV counts from the middle of the first pixel, we from its corner.
    origin = centre_px - 0.5 + affine @ np.full(2, 0.5 - side_px / 2)
    return cv2.warpAffine(
        pixels,
        np.column_stack([affine, origin]),
        (side_px, side_px),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )


def vary_appearance(
    pixels: np.ndarray, rng: np.random.Generator, strength: float = 1.0
) -> np.ndarray:
    """Restains the pixels at random and, at times, blurs them."""
    if rng.random() < 0.25:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.3, 0.8))
    return restain(pixels, rng, strength)


def vary_scanner(
    pixels: np.ndarray,
    mpp: float,
    rng: np.random.Generator,
    softened_share: float,
    most_blur_um: float,
) -> np.ndarray:
    """Returns the pixels as another scanner might give them: softer, sharpened, compressed.

    A softened crop is scanned more coarsely, and half of those are out of focus too.
    """
    size, scale = pixels.shape[1::-1], 1.0
    if rng.random() < softened_share:
        scale = min(1, mpp / rng.uniform(0.35, 0.55))
        if most_blur_um and rng.random() < 0.5:
            pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.3, 1) * most_blur_um / mpp)
    pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.3:
        amount = rng.uniform(0.2, 1.2)
        blurred = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.7, 1.5))
        pixels = cv2.addWeighted(pixels, 1 + amount, blurred, -amount, 0)
    if rng.random() < 0.4:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))]
        pixels = cv2.imdecode(cv2.imencode(".jpg", pixels, quality)[1], cv2.IMREAD_COLOR)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)


def match_colour(pixels: np.ndarray, other: np.ndarray, strength: float) -> np.ndarray:
    """Moves the pixels' mean optical density toward that of `other`, in hue and in darkness."""
    density = cv2.LUT(pixels, DENSITY)
    own, wanted = (np.add(cv2.mean(d)[:3], 0.1) for d in (density, cv2.LUT(other, DENSITY)))
    change = np.log(wanted / own)
    darkening = change.mean()
    factors = np.exp(strength * (change - darkening + np.clip(darkening, -0.4, 0.4)))
    return cv2.convertScaleAbs(cv2.exp(cv2.transform(density, np.diag(-factors))), None, 256, -1)


def orient(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns or mirrors squares of shape (..., side, side, 3) in one of eight ways."""
    turned = np.rot90(pixels, (0, 2, 1, 3)[orientation % 4], axes=(-3, -2))
    return np.flip(turned, axis=-2) if orientation % 8 >= 4 else turned
