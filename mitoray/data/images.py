"""Pixels of known resolution, in memory."""

from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.common.errors import MitorayError

MAX_PATCH_UM = 140


@dataclass(frozen=True)
class Image:
    """RGB pixels, uint8 of shape (height, width, 3), at `mpp` micrometres per pixel."""

    pixels: np.ndarray
    mpp: float

    @property
    def size_um(self) -> np.ndarray:
        return np.array(self.pixels.shape[1::-1]) * self.mpp

    def at(self, mpp: float) -> "Image":
        """Resampled by exactly the ratio of the resolutions, so that no coordinate drifts."""
        scale = self.mpp / mpp
        if scale == 1:
            return self
        if min(self.pixels.shape[:2]) * scale < 1:
            return Image(self.pixels[:1, :1], mpp)
        step = max(scale, 0.5)  # OpenCV halves four times as fast as it takes any other share
        pixels = cv2.resize(self.pixels, None, fx=step, fy=step, interpolation=_filter(step))
        if step != scale:
            return Image(pixels, 2 * self.mpp).at(mpp)
        return Image(pixels, mpp)

    def part(self, low_um: np.ndarray, high_um: np.ndarray) -> "Image":
        """Between two corners, and never empty."""
        left, top = np.clip(low_um / self.mpp, 0, np.array(self.pixels.shape[1::-1]) - 1).astype(
            int
        )
        right, bottom = np.maximum(np.rint(high_um / self.mpp).astype(int), (left + 1, top + 1))
        return Image(self.pixels[top:bottom, left:right], self.mpp)

    def centre(self, side_px: int, mpp: float) -> np.ndarray:
        return np.asarray(self.patches(self.size_um[None] / 2, side_px, mpp)[0])

    def patches(self, centres_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        """Squares around the centres, shape (n, side, side, 3), mirrored past the image's edge."""
        native_px = max(1, round(side_px * mpp / self.mpp))
        corners = np.rint(centres_um / self.mpp - native_px / 2).astype(int)
        method = _filter(side_px / native_px)
        patches = np.empty((len(corners), side_px, side_px, 3), np.uint8)
        for patch, (x, y) in zip(patches, corners, strict=True):
            rows = _mirrored(y, native_px, self.pixels.shape[0])
            columns = _mirrored(x, native_px, self.pixels.shape[1])
            window = self.pixels[rows][:, columns]
            patch[:] = cv2.resize(window, (side_px, side_px), interpolation=method)
        return patches


def _filter(scale: float) -> int:
    return cv2.INTER_AREA if scale < 0.75 else cv2.INTER_CUBIC


def _mirrored(start: int, count: int, length: int) -> slice | np.ndarray:
    if start >= 0 and start + count <= length:
        return slice(start, start + count)
    folded = np.arange(start, start + count) % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)


def check_patch_size(size_um: np.ndarray, name: object) -> None:
    if size_um.max() > MAX_PATCH_UM:
        raise MitorayError(
            f"{name}: at {size_um.max():.0f} µm it is a field, not a patch around one cell (at most"
            f" {MAX_PATCH_UM} µm). Check the resolution, or treat it as a field."
        )
