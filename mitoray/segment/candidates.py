"""From an image to the segmenter's map, and from the map's peaks to candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.common.onnx_runner import Runner
from mitoray.data.images import Image
from mitoray.data.tissue import nuclei_box
from mitoray.geometry.points import as_points, thin
from mitoray.geometry.tiling import spans
from mitoray.segment.settings import STRIDE_PX, SegmenterShape

SPACING_UM = 6.0
LOWEST_LOGIT = -9.0
EMPTY_LOGIT = -20.0
TILE_PX = 1056  # a multiple of every segmenter's grid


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
    device: str = "cpu"

    def logit_map(self, image: Image) -> np.ndarray:
        """One logit for each cell of `STRIDE_PX` pixels at the segmenter's resolution.

        Only what lies around possible nuclei is scored. A CPU runs the network on that alone; a GPU
        runs it on all, since each new shape would cost it more than the glass does.
        """
        pixels = image.at(self.shape.mpp).pixels
        height, width = pixels.shape[:2]
        grid = self.shape.grid_px
        pixels = cv2.copyMakeBorder(pixels, 0, -height % grid, 0, -width % grid, cv2.BORDER_REFLECT)
        logits = np.full(np.array(pixels.shape[:2]) // STRIDE_PX, EMPTY_LOGIT, np.float32)
        if box := nuclei_box(pixels, STRIDE_PX):
            margin, edges = self.shape.margin_px, np.array(box) * STRIDE_PX
            left, top = np.maximum(0, edges[:2] // grid * grid - margin)
            right, bottom = -(-edges[2:] // grid) * grid + margin
            cells = np.s_[
                top // STRIDE_PX : bottom // STRIDE_PX, left // STRIDE_PX : right // STRIDE_PX
            ]
            if self.device == "cpu":
                logits[cells] = self._tiled(pixels[top:bottom, left:right])
            else:
                logits[cells] = self._tiled(pixels)[cells]
        return logits[: -(-height // STRIDE_PX), : -(-width // STRIDE_PX)]

    def _tiled(self, pixels: np.ndarray) -> np.ndarray:
        logits = np.empty(np.array(pixels.shape[:2]) // STRIDE_PX, np.float32)
        for rows in spans(pixels.shape[0], TILE_PX, self.shape.margin_px):
            for columns in spans(pixels.shape[1], TILE_PX, self.shape.margin_px):
                tile = self.run(pixels[None, rows.read, columns.read])[0]
                core = tile[rows.core_in_tile(STRIDE_PX), columns.core_in_tile(STRIDE_PX)]
                logits[rows.core(STRIDE_PX), columns.core(STRIDE_PX)] = core
        return logits

    def candidates(self, image: Image, cut: float) -> Candidates:
        return self.peaks_of(self.logit_map(image), image, cut)

    def peaks_of(self, logits: np.ndarray, image: Image, cut: float) -> Candidates:
        found = peaks(logits, self.shape.cell_um, cut)
        return Candidates(np.minimum(found.points_um, image.size_um), found.logits)

    def centre_logits(self, patches: Sequence[Image]) -> np.ndarray:
        """The highest logit on the cell in the middle of each patch."""
        shape = self.shape
        logits = self.run(np.stack([patch.centre(shape.crop_px, shape.mpp) for patch in patches]))
        middle, reach = logits.shape[1] // 2, max(1, round(4 / shape.cell_um))
        centre = slice(middle - reach, middle + reach)
        return np.asarray(logits[:, centre, centre].max(axis=(1, 2)))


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
