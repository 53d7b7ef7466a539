"""From pixels to candidates: the segmenter's map, its peaks and their outlines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from mitoray.geometry import as_points, suppress_non_maxima
from mitoray.inference.bundle import InferenceSettings
from mitoray.io.images import Image
from mitoray.networks.config import STRIDE_PX, PatchSize, SegmenterConfig
from mitoray.networks.engines import Runner
from mitoray.numerics import sigmoid

EMPTY_LOGIT = -20.0
"""Stands in the map where the segmenter was not run."""

RAYS = np.exp(2j * np.pi * np.arange(16) / 16)
STEPS_UM = np.arange(1.5, 10.1, 0.5)
_UNSET: Any = None


@dataclass(frozen=True)
class Cells:
    """Candidates on their way through the pipeline. Every array has a row for each.

    Proposing them sets `outlines_um`, `patches` and the segmenter's `logits`. Embedding trades the
    patches for `features` and the second stage's logits. Scoring trades the features for
    `probabilities`, those of the further `heads`, and `offsets` from the training data.
    """

    points_um: np.ndarray
    logits: dict[str, np.ndarray] = field(default_factory=dict)
    outlines_um: np.ndarray = _UNSET
    patches: dict[PatchSize, np.ndarray] = field(default_factory=dict)
    features: np.ndarray = _UNSET
    probabilities: np.ndarray = _UNSET
    heads: dict[str, np.ndarray] = field(default_factory=dict)
    offsets: np.ndarray = _UNSET

    def __len__(self) -> int:
        return len(self.points_um)

    def __getitem__(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(**_combine([vars(self)], lambda arrays: arrays[0][rows]))

    @classmethod
    def join(cls, parts: Sequence["Cells"]) -> "Cells":
        filled = [part for part in parts if len(part)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(**_combine(list(map(vars, filled)), np.concatenate))

    def split(self, sizes: Sequence[int]) -> list["Cells"]:
        """Undoes `join`, for parts of these sizes."""
        return [self[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _combine(values: Sequence[Any], function: Callable[[Any], np.ndarray]) -> Any:
    """Applies `function` to the arrays that lie at the same place in nested dictionaries."""
    if isinstance(values[0], dict):
        return {key: _combine([value[key] for value in values], function) for key in values[0]}
    return None if values[0] is None else function(values)


@dataclass(frozen=True)
class Segmenter:
    """A segmenter's network, applied to a tile or to patches."""

    run: Runner
    config: SegmenterConfig
    settings: InferenceSettings = field(default_factory=InferenceSettings)
    device: str = "cpu"

    def map_logits(self, image: Image) -> np.ndarray:
        """Returns one logit for each cell of `STRIDE_PX` pixels at the segmenter's resolution.

        Only what lies around possible nuclei is scored. A CPU runs the network on that alone; a GPU
        runs it on all, since each new shape would cost it more than the glass does.
        """
        pixels = image.at(self.config.mpp).pixels
        height, width = pixels.shape[:2]
        grid, margin = self.config.grid_px, self.config.margin_px
        pixels = cv2.copyMakeBorder(pixels, 0, -height % grid, 0, -width % grid, cv2.BORDER_REFLECT)
        logits = np.full(np.array(pixels.shape[:2]) // STRIDE_PX, EMPTY_LOGIT, np.float32)
        red = cv2.extractChannel(pixels, 0)
        red = cv2.resize(red, logits.shape[::-1], interpolation=cv2.INTER_AREA)
        nuclei = cv2.boundingRect(cv2.inRange(red, 0, self.settings.nucleus_red))
        corner, size = np.reshape(nuclei, (2, 2)) * STRIDE_PX
        if size.any():
            left, top = np.maximum(0, corner // grid * grid - margin)
            right, bottom = -(-(corner + size) // grid) * grid + margin
            rows = slice(top // STRIDE_PX, bottom // STRIDE_PX)
            columns = slice(left // STRIDE_PX, right // STRIDE_PX)
            if self.device == "cpu":
                logits[rows, columns] = self.run(pixels[None, top:bottom, left:right])[0]
            else:
                logits[rows, columns] = self.run(pixels[None])[0, rows, columns]
        return logits[: -(-height // STRIDE_PX), : -(-width // STRIDE_PX)]

    def score_centres(self, patches: Sequence[Image]) -> np.ndarray:
        """Returns the highest logit on the cell in the middle of each patch."""
        logits = self.run(np.stack([patch.centre(*self.config.patch_size) for patch in patches]))
        reach = max(1, round(self.settings.centre_reach_um / self.config.cell_um))
        return read_centres(logits, reach)


def read_centres(maps: np.ndarray, reach: int) -> np.ndarray:
    """Returns the highest logit within `reach` cells of the middle of each map."""
    centre = slice(maps.shape[1] // 2 - reach, maps.shape[1] // 2 + reach)
    return np.asarray(maps[:, centre, centre].max(axis=(1, 2)))


def find_peaks(
    logits: np.ndarray, cell_um: float, threshold: float, spacing_um: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centres of mass and the heights of the local maxima above `threshold`."""
    logits = np.ascontiguousarray(logits)
    highest = cv2.dilate(logits, np.ones((3, 3), np.uint8))
    rows, columns = np.nonzero((logits == highest) & (logits > threshold))
    padded = np.pad(logits, 2, constant_values=-50)
    around = np.lib.stride_tricks.sliding_window_view(padded, (5, 5))[rows, columns]
    mass = sigmoid(around.astype(np.float64))
    steps = np.arange(-2, 3)
    shift = np.column_stack([mass.sum(axis=1) @ steps, mass.sum(axis=2) @ steps])
    cells = np.column_stack([columns, rows]) + 0.5 + shift / mass.sum(axis=(1, 2))[:, None]
    points_um = as_points(cells * cell_um)
    heights = logits[rows, columns]
    kept = suppress_non_maxima(points_um, heights, spacing_um)
    return points_um[kept], heights[kept]


def trace_outlines(
    logits: np.ndarray, cell_um: float, points_um: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    """Returns where each peak's probability falls to half on each ray, shape (n, rays, 2)."""
    if not len(points_um):
        return np.empty((0, len(RAYS), 2))
    centres = points_um @ np.array([1, 1j])
    cells = (centres[:, None] + np.outer(RAYS, STEPS_UM).ravel()) / cell_um - (0.5 + 0.5j)
    places = cells.real.astype(np.float32), cells.imag.astype(np.float32)
    along = cv2.remap(logits, *places, cv2.INTER_LINEAR, borderValue=-50)
    outside = sigmoid(along) < sigmoid(heights)[:, None] / 2
    outside = outside.reshape(len(points_um), len(RAYS), len(STEPS_UM))
    outside[..., -1] = True
    radii_um = STEPS_UM[outside.argmax(axis=2)]
    return np.asarray(points_um[:, None] + radii_um[..., None] * np.c_[RAYS.real, RAYS.imag])
