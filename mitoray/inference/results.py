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
NOTTINGHAM_PER_MM2 = (3.65, 7.3)
"""The highest densities of the mitotic scores 1 and 2, in breast cancer."""


def check_window(hotspot_mm2: float) -> None:
    if not 0.1 <= hotspot_mm2 <= 100:
        raise UsageError(f"A hotspot cannot have {hotspot_mm2:g} mm². Give 0.1 to 100; 2 is usual.")


def mitotic_score(count: int, window_mm2: float) -> int:
    return 1 + sum(count / window_mm2 > limit for limit in NOTTINGHAM_PER_MM2)


def find_hotspot(
    points_um: np.ndarray, bounds_um: np.ndarray, window_mm2: float
) -> tuple[np.ndarray, int]:
    """Returns the corners of the fullest window inside `bounds_um`, and its count.

    It is a square where one fits, and lies evenly around its points.
    """
    area_um2, extent = window_mm2 * 1e6, bounds_um[1] - bounds_um[0]
    width = min(max(area_um2**0.5, area_um2 / extent[1]), extent[0])
    size = np.array([width, area_um2 / width])
    points = points_um[np.argsort(points_um[:, 0])]
    ends = np.searchsorted(points[:, 0], points[:, 0] + size[0], "right")
    fullest = points[:0]
    # Some fullest window has a point on its left edge, and one on its top.
    for first, end in enumerate(ends):
        if end - first > len(fullest):
            strip = points[first:end][np.argsort(points[first:end, 1])]
            stops = np.searchsorted(strip[:, 1], strip[:, 1] + size[1], "right")
            top = (stops - np.arange(len(strip))).argmax()
            fullest = max(fullest, strip[top : stops[top]], key=len)
    held = fullest if len(fullest) else bounds_um
    corner = (held.min(axis=0) + held.max(axis=0) - size) / 2
    corner = np.maximum(np.minimum(corner, bounds_um[1] - size), bounds_um[0])
    return np.array([corner, corner + size]), len(fullest)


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

    outline: list[tuple[float, float]]
    atypical: float | None = None
    heads: dict[str, dict[str, float]] = {}

    @property
    def is_atypical(self) -> bool:
        return (self.atypical or 0) >= 0.5


class Hotspot(BaseModel, frozen=True):
    """A window in the image's pixels, from its top left corner."""

    x: float
    y: float
    width: float
    height: float
    area_mm2: float
    tissue_mm2: float
    count: int


class Detections(BaseModel, frozen=True):
    """An image's result. `origin` is the pixel where QuPath starts to count: a slide's bounds."""

    count: int
    atypical_count: int | None = None
    detections: list[Detection]
    tissue_mm2: float
    density_per_mm2: float | None
    hotspot: Hotspot | None
    mitotic_score: int | None
    mpp: float
    origin: tuple[int, int]
    threshold: float
    model: str
    unfamiliar: bool
    notes: list[str]


@dataclass(frozen=True)
class Findings:
    """A result with what only its files hold: the candidates below the threshold, and a picture."""

    result: Detections
    rejected: Sequence[Point] = ()
    overview: bytes | None = None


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


def list_rejected(scan: Scan, threshold: float) -> list[Point]:
    cells = scan.cells[scan.cells.probabilities < threshold]
    places = (cells.points_um / scan.mpp).round(1).tolist()
    probabilities = cells.probabilities.round(6).tolist()
    return [Point(x=x, y=y, probability=p) for (x, y), p in zip(places, probabilities, strict=True)]


def locate_hotspot(points_um: np.ndarray, scan: Scan, window_mm2: float) -> Hotspot | None:
    """Returns the hotspot in the image's pixels, if there is tissue enough for one."""
    if scan.tissue_mm2 < window_mm2:
        return None
    thumbnail = scan.thumbnail
    corners_um, count = find_hotspot(points_um, thumbnail.bounds_um, window_mm2)
    (x, y), (width, height) = (np.diff(corners_um, axis=0, prepend=0) / scan.mpp).round(1).tolist()
    tissue_mm2 = round(window_mm2 * float(thumbnail.tissue[thumbnail.window(corners_um)].mean()), 3)
    sizes = {"width": width, "height": height, "area_mm2": window_mm2, "tissue_mm2": tissue_mm2}
    return Hotspot(x=x, y=y, count=count, **sizes)


def draw_mask(candidates: Sequence[Detection], scan: Scan) -> str:
    """Returns a PNG, in base64, of the candidates with a probability of 0.5 or more."""
    mask = np.zeros(np.rint(scan.thumbnail.bounds_um[1, ::-1] / scan.mpp).astype(int), np.uint8)
    for candidate in candidates:
        if candidate.probability >= 0.5:
            cv2.fillPoly(mask, [np.array(candidate.outline, np.int32)], 255)
    return base64.b64encode(cv2.imencode(".png", mask, [cv2.IMWRITE_PNG_BILEVEL, 1])[1]).decode()
