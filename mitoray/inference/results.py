"""What a model answers, alike in Python, in files and over HTTP."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.errors import UsageError
from mitoray.inference.bundle import ATYPICAL, Manifest
from mitoray.inference.candidates import Cells
from mitoray.inference.scanning import Scan

WINDOW_MM2 = 2.0


def check_window(hotspot_mm2: float) -> None:
    if not 0.1 <= hotspot_mm2 <= 100:
        raise UsageError(f"A hotspot cannot have {hotspot_mm2:g} mm². Give 0.1 to 100; 2 is usual.")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"A threshold cannot be {threshold:g}. Give a probability, 0 to 1.")


Ring = list[tuple[float, float]]


class Point(BaseModel, frozen=True):
    """A cell's place, in the image's own pixels from its top left corner."""

    x: float
    y: float
    probability: float


class Detection(Point, frozen=True):
    """A cell with its outline.

    `atypical` is the probability that it is an atypical mitosis, were those as common as normal
    ones. `heads` has the probability of each class of each other head.
    """

    outline: Ring
    atypical: float | None = None
    heads: dict[str, dict[str, float]] = {}

    @property
    def is_atypical(self) -> bool:
        return (self.atypical or 0) >= 0.5


class Hotspot(BaseModel, frozen=True):
    """The outlines of the hotspot's tissue, and the box around them, in the image's pixels."""

    x: float
    y: float
    width: float
    height: float
    area_mm2: float
    tissue_mm2: float
    count: int
    outlines: list[Ring] = []


class Exclusion(BaseModel, frozen=True):
    """Tissue that was left out: why, and its outline and those of its holes."""

    cause: str
    rings: list[Ring]


class Detections(BaseModel, frozen=True):
    """An image's result. `origin` is the pixel where QuPath starts to count: a slide's bounds.

    `score_range` has the lowest and the highest score that the model's errors allow. Where they
    differ, `deciding` lists the doubtful cells whose review would settle it.
    """

    count: int
    atypical_count: int | None = None
    detections: list[Detection]
    tissue_mm2: float
    excluded_mm2: float = 0
    exclusions: list[Exclusion] = []
    density_per_mm2: float | None
    hotspot: Hotspot | None
    mitotic_score: int | None
    score_range: tuple[int, int] | None = None
    deciding: list[Point] = []
    reviewed: bool = False
    mpp: float
    origin: tuple[int, int]
    threshold: float
    model: str
    unfamiliar: bool
    notes: list[str]


@dataclass(frozen=True)
class Findings:
    """A result with what only its files hold.

    Those are the candidates below the threshold, a picture, and the packed `Basis` of a recount.
    """

    result: Detections
    rejected: Sequence[Point] = ()
    overview: bytes | None = None
    basis: bytes | None = None


class Segmentation(BaseModel, frozen=True):
    """The segmenter's candidates, and their mask as a PNG of the image's size, in base64."""

    candidates: list[Detection]
    mask: str
    mpp: float
    model: str


class Classification(BaseModel, frozen=True):
    """A patch's result. `probability` is that of the model's positive class."""

    label: str
    positive: bool
    probability: float
    atypical: float | None = None
    heads: dict[str, dict[str, float]] = {}
    model: str


def list_heads(cells: Cells, manifest: Manifest) -> list[dict[str, Any]]:
    """Returns each cell's `atypical` and `heads`. One that a head passed over lacks that head."""
    rows: list[dict[str, Any]] = [{"heads": {}} for _ in range(len(cells))]
    for name, probabilities in cells.heads.items():
        for row, own in zip(rows, probabilities.round(4), strict=True):
            if np.isfinite(own).all():
                by_class = dict(zip(manifest.heads[name].classes, own.tolist(), strict=True))
                if name == ATYPICAL and manifest.tells_atypical:
                    row[ATYPICAL] = by_class[ATYPICAL]
                else:
                    row["heads"][name] = by_class
    return rows


def count_atypical(detections: Sequence[Detection]) -> int:
    return sum(found.is_atypical for found in detections)


def list_detections(cells: Cells, mpp: float, manifest: Manifest) -> list[Detection]:
    """Returns the cells in the image's pixels, the likeliest first."""
    cells = cells[np.argsort(-cells.probabilities, kind="stable")]
    places = (cells.points_um / mpp).round(1).tolist()
    outlines = (cells.outlines_um / mpp).round(1).tolist()
    columns = places, cells.probabilities.tolist(), outlines, list_heads(cells, manifest)
    return [
        Detection(x=x, y=y, probability=round(probability, 4), outline=outline, **heads)
        for (x, y), probability, outline, heads in zip(*columns, strict=True)
    ]


def list_points(cells: Cells, mpp: float) -> list[Point]:
    places = (cells.points_um / mpp).round(1).tolist()
    probabilities = cells.probabilities.round(6).tolist()
    return [Point(x=x, y=y, probability=p) for (x, y), p in zip(places, probabilities, strict=True)]


def list_rejected(scan: Scan, threshold: float) -> list[Point]:
    return list_points(scan.cells[scan.cells.probabilities < threshold], scan.mpp)


def draw_mask(candidates: Sequence[Detection], scan: Scan) -> str:
    """Returns a PNG, in base64, of the candidates with a probability of 0.5 or more."""
    mask = np.zeros(np.rint(scan.thumbnail.bounds_um[1, ::-1] / scan.mpp).astype(int), np.uint8)
    for candidate in candidates:
        if candidate.probability >= 0.5:
            cv2.fillPoly(mask, [np.array(candidate.outline, np.int32)], 255)
    return base64.b64encode(cv2.imencode(".png", mask, [cv2.IMWRITE_PNG_BILEVEL, 1])[1]).decode()
