"""From pixels to candidates: the tissue mask, the segmenter's map, its peaks and their outlines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from mitoray.geometry import as_points, plan_spans, suppress_non_maxima
from mitoray.io.images import Image
from mitoray.models.config import STRIDE_PX, SegmenterConfig
from mitoray.models.engines import Runner
from mitoray.numerics import sigmoid

CELL_UM = 8.0
GLASS, FAINTEST_GLASS = 215, 232
NUCLEUS_RED = 205
"""Haematoxylin absorbs red. Nothing with more red than this, over 2 µm, is chromatin."""


def is_tissue(pixels: np.ndarray, glass: int = GLASS) -> np.ndarray:
    """For pixels of several micrometres. Both stains absorb green most."""
    red, green, blue = cv2.split(pixels)
    return np.asarray((green < glass) & (cv2.subtract(cv2.max(red, blue), green) > 4))


def tissue_of(image: Image) -> np.ndarray:
    return is_tissue(image.at(CELL_UM).pixels)


def nuclei_box(pixels: np.ndarray, step: int) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom of all that could be a nucleus, in cells of `step` pixels."""
    size = pixels.shape[1] // step, pixels.shape[0] // step
    red = cv2.resize(cv2.extractChannel(pixels, 0), size, interpolation=cv2.INTER_AREA)
    x, y, width, height = cv2.boundingRect(cv2.inRange(red, 0, NUCLEUS_RED))
    return (x, y, x + width, y + height) if width else None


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
    shape: SegmenterConfig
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
        for rows in plan_spans(pixels.shape[0], TILE_PX, self.shape.margin_px):
            for columns in plan_spans(pixels.shape[1], TILE_PX, self.shape.margin_px):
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
    return found[suppress_non_maxima(found.points_um, found.logits, SPACING_UM)]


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


@dataclass(frozen=True)
class Cells:
    """A row for each. The classifier trades `patches` for `chances` and `offsets`."""

    points_um: np.ndarray
    logits: np.ndarray
    radii_um: np.ndarray
    patches: np.ndarray
    chances: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, found: Candidates, radii_um: np.ndarray, patches: np.ndarray) -> "Cells":
        unknown = np.full(len(found), np.nan)
        return cls(found.points_um, found.logits, radii_um, patches, unknown, unknown)

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, which: np.ndarray | slice) -> "Cells":
        return Cells(*(column[which] for column in vars(self).values()))

    @property
    def candidates(self) -> Candidates:
        return Candidates(self.points_um, self.logits)

    def judged(self, chances: np.ndarray, offsets: np.ndarray) -> "Cells":
        return replace(self, patches=np.empty((len(self), 0)), chances=chances, offsets=offsets)
