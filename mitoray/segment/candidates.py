"""From an image to the segmenter's map, and from the map's peaks to candidates."""

from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.common.onnx_runner import Runner
from mitoray.data.images import Image
from mitoray.geometry.points import as_points, thin
from mitoray.geometry.tiling import spans
from mitoray.segment.settings import STRIDE_PX, SegmenterShape

SPACING_UM = 6.0
LOWEST_LOGIT = -9.0
TILE_PX, MARGIN_PX = 960, 192  # multiples of every segmenter's grid


@dataclass(frozen=True)
class Candidates:
    points_um: np.ndarray
    logits: np.ndarray

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, which: np.ndarray) -> "Candidates":
        return Candidates(self.points_um[which], self.logits[which])


@dataclass(frozen=True)
class Segmenter:
    run: Runner
    shape: SegmenterShape

    def logit_map(self, image: Image) -> np.ndarray:
        """One logit for each cell of `STRIDE_PX` pixels at the segmenter's resolution."""
        pixels = image.at(self.shape.mpp).pixels
        height, width = pixels.shape[:2]
        grid = self.shape.grid_px
        pixels = cv2.copyMakeBorder(pixels, 0, -height % grid, 0, -width % grid, cv2.BORDER_REFLECT)
        logits = np.empty((len(pixels) // STRIDE_PX, pixels.shape[1] // STRIDE_PX), np.float32)
        for rows in spans(pixels.shape[0], TILE_PX, MARGIN_PX):
            for columns in spans(pixels.shape[1], TILE_PX, MARGIN_PX):
                tile = self.run(pixels[None, rows.read, columns.read])[0]
                core = tile[rows.core_in_tile(STRIDE_PX), columns.core_in_tile(STRIDE_PX)]
                logits[rows.core(STRIDE_PX), columns.core(STRIDE_PX)] = core
        return logits[: -(-height // STRIDE_PX), : -(-width // STRIDE_PX)]

    def candidates(self, image: Image, cut: float) -> Candidates:
        found = peaks(self.logit_map(image), STRIDE_PX * self.shape.mpp, cut)
        return Candidates(np.minimum(found.points_um, image.size_um), found.logits)

    def centre_logit(self, patch: Image) -> float:
        """The highest logit on the cell in the middle of a patch."""
        shape = self.shape
        square = patch.patches(patch.size_um[None] / 2, shape.crop_px, shape.mpp)
        logits = self.run(square)[0]
        middle, reach = len(logits) // 2, max(1, round(4 / (STRIDE_PX * shape.mpp)))
        return float(logits[middle - reach : middle + reach, middle - reach : middle + reach].max())


def peaks(logits: np.ndarray, cell_um: float, cut: float) -> Candidates:
    """Local maxima above `cut`, strongest first, each placed at its centre of mass."""
    logits = np.ascontiguousarray(logits)
    highest = cv2.dilate(logits, np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero((logits == highest) & (logits > cut))
    padded = np.pad(logits, 2, constant_values=-50)
    around = np.lib.stride_tricks.sliding_window_view(padded, (5, 5))[rows, columns]
    mass = sigmoid(around.astype(np.float64))
    steps = np.arange(-2, 3)
    shift = np.column_stack([mass.sum(axis=1) @ steps, mass.sum(axis=2) @ steps])
    cells = np.column_stack([columns, rows]) + 0.5 + shift / mass.sum(axis=(1, 2))[:, None]
    found = Candidates(as_points(cells * cell_um), logits[rows, columns])
    return found[thin(found.points_um, found.logits, SPACING_UM)]
