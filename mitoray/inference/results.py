"""What a model answers, alike in Python, in files and over HTTP."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.inference.candidates import Cells, rings_um
from mitoray.inference.scanning import Survey
from mitoray.numerics import sigmoid

WINDOW_MM2 = 2.0
NOTTINGHAM_PER_MM2 = (3.65, 7.3)
"""The highest densities of the mitotic scores 1 and 2, in breast cancer."""


def mitotic_score(count: int, window_mm2: float) -> int:
    return 1 + sum(count / window_mm2 > limit for limit in NOTTINGHAM_PER_MM2)


def find_hotspot(
    points_um: np.ndarray, bounds_um: np.ndarray, window_mm2: float
) -> tuple[np.ndarray, int]:
    """The corners of the fullest window inside `bounds_um`, and its count.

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
    """In the image's own pixels, from its top left corner."""

    x: float
    y: float
    probability: float


class Detection(Point, frozen=True):
    outline: list[tuple[float, float]]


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
    """`origin` is the pixel at which QuPath starts to count: a slide's bounds, or else 0, 0."""

    count: int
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
    """`mask` is a PNG of the image's size, in base64: 255 within each candidate from 0.5 up."""

    candidates: list[Detection]
    mask: str
    mpp: float
    model: str


class Classification(BaseModel, frozen=True):
    """`probability` is that of the model's positive class."""

    label: str
    positive: bool
    probability: float
    model: str


def listed(cells: Cells, chances: np.ndarray, mpp: float) -> list[Detection]:
    """The likeliest first."""
    order = np.argsort(-chances, kind="stable")
    places = (cells.points_um[order] / mpp).round(1).tolist()
    rings = (rings_um(cells.points_um[order], cells.radii_um[order]) / mpp).round(1).tolist()
    return [
        Detection(x=x, y=y, probability=round(chance, 4), outline=ring)
        for (x, y), chance, ring in zip(places, chances[order].tolist(), rings, strict=True)
    ]


def list_rejected(survey: Survey, threshold: float) -> list[Point]:
    cells = survey.cells[survey.cells.chances < threshold]
    places = (cells.points_um / survey.mpp).round(1).tolist()
    chances = cells.chances.round(6).tolist()
    return [Point(x=x, y=y, probability=p) for (x, y), p in zip(places, chances, strict=True)]


def count(
    survey: Survey, threshold: float, window_mm2: float, model: str, doubts: list[str]
) -> Detections:
    """`doubts` say how the image lies outside what the model has seen."""
    cells, mpp, hotspot = survey.cells[survey.cells.chances >= threshold], survey.mpp, None
    if survey.tissue_mm2 >= window_mm2:
        corners_um, held = find_hotspot(cells.points_um, survey.chart.bounds_um, window_mm2)
        (x, y), (width, height) = (np.diff(corners_um, axis=0, prepend=0) / mpp).round(1).tolist()
        share = float(survey.chart.tissue[survey.chart.window(corners_um)].mean())
        sizes = {"area_mm2": window_mm2, "tissue_mm2": round(share * window_mm2, 3)}
        hotspot = Hotspot(x=x, y=y, width=width, height=height, count=held, **sizes)
    return Detections(
        count=len(cells),
        detections=listed(cells, cells.chances, mpp),
        tissue_mm2=round(survey.tissue_mm2, 5),
        density_per_mm2=round(len(cells) / survey.tissue_mm2, 3) if survey.tissue_mm2 else None,
        hotspot=hotspot,
        mitotic_score=mitotic_score(hotspot.count, window_mm2) if hotspot else None,
        mpp=mpp,
        origin=np.rint(survey.chart.bounds_um[0] / mpp).tolist(),
        threshold=threshold,
        model=model,
        unfamiliar=bool(doubts),
        notes=survey.notes + doubts,
    )


def segmentation(survey: Survey, model: str) -> Segmentation:
    found = listed(survey.cells, sigmoid(survey.cells.logits), survey.mpp)
    mask = np.zeros(np.rint(survey.chart.bounds_um[1, ::-1] / survey.mpp).astype(int), np.uint8)
    for candidate in found:
        if candidate.probability >= 0.5:
            cv2.fillPoly(mask, [np.array(candidate.outline, np.int32)], 255)
    png = base64.b64encode(cv2.imencode(".png", mask, [cv2.IMWRITE_PNG_BILEVEL, 1])[1]).decode()
    return Segmentation(candidates=found, mask=png, mpp=survey.mpp, model=model)
