"""What annotation readers return, and what its labels mean."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.geometry import as_points

DEFAULT_POSITIVE = ("mitosis", "mitoses", "mitose", "mitotic", "mitotic figure", "mitotic figures")
ATYPICAL_MITOSIS = "mitosis: atypical"
"""To QuPath, a subclass of mitosis."""

DOUBTFUL = "doubtful"
"""The class of a cell on which a person is to decide. Training refuses it."""

IGNORED = "Ignore*"
LEFT_OUT = ("ignore", "exclude", "excluded", "exclusion")
"""Labels of an area that does not count."""

_LOOKALIKES = ("look-alike", "look-alikes", "hard negative", "negative", "imposter", "impostor")
DEFAULT_NEGATIVE = (
    *_LOOKALIKES,
    *(f"{prefix} {word}" for prefix in ("non", "not", "no") for word in DEFAULT_POSITIVE),
)
REGION = ("region", "regions", "roi", "annotated region", "hotspot")
"""Labels of an area in which every mitosis is marked."""


def normalise_label(label: str) -> str:
    """Drops letter case, spaces, hyphens, underscores and QuPath's star from a label."""
    return re.sub(r"[\s_*\-\u2010-\u2015]+", "", label.casefold())


def is_left_out(label: str | None) -> bool:
    return normalise_label(label or "") in LEFT_OUT


class Vocabulary:
    """Says which labels are positive, negative or regions.

    A listed label overrules its default meaning, and a list replaces that side's defaults.
    """

    def __init__(self, positive: Iterable[str] | None, negative: Iterable[str] | None) -> None:
        listed_positive = frozenset(map(normalise_label, positive or ()))
        listed_negative = frozenset(map(normalise_label, negative or ()))
        self.contradictions = sorted(listed_positive & listed_negative)
        self.positive, self.negative = listed_positive, listed_negative
        if positive is None:
            usual = frozenset(map(normalise_label, (*DEFAULT_POSITIVE, ATYPICAL_MITOSIS)))
            self.positive = usual - listed_negative
        if negative is None:
            self.negative = frozenset(map(normalise_label, DEFAULT_NEGATIVE)) - listed_positive
        areas = frozenset(map(normalise_label, (*REGION, *LEFT_OUT)))
        self.regions = areas - listed_positive - listed_negative

    def knows(self, label: str | None) -> bool:
        return (
            label is None or normalise_label(label) in self.positive | self.negative | self.regions
        )

    def is_region(self, label: str | None) -> bool:
        """Tells whether a label is that of an area, be it annotated or left out."""
        return label is not None and normalise_label(label) in self.regions

    def is_positive(self, label: str | None) -> bool:
        """Tells whether a label is positive. A mark from a file without labels is."""
        return label is None or normalise_label(label) in self.positive


def canonicalise_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns labels in a form to compare, in which every spelling of mitosis is one label."""
    usual = set(map(normalise_label, DEFAULT_POSITIVE))
    words = {"mitosis" if word in usual else word for word in map(normalise_label, labels)}
    if "mitosis" in words:
        words.discard(normalise_label(ATYPICAL_MITOSIS))
    return tuple(sorted(words))


FARTHEST_PX = 1e9


class NotAnnotationsError(MitorayError):
    """The file holds something else. That matters only if an image is left without marks."""


@dataclass(frozen=True)
class Mark:
    """One annotation: its centre and, unless it is a point, its box or its outline."""

    x_px: float
    y_px: float
    label: str | None
    shape: Any = None

    @property
    def is_outline(self) -> bool:
        return self.shape is not None and 0 < self.shape.area < 0.999 * self.shape.envelope.area

    def move(self, scale: Any, offset: Any) -> "Mark":
        x, y = (np.multiply((self.x_px, self.y_px), scale) + offset).tolist()
        shape = shapely.transform(self.shape, lambda points: points * scale + offset)
        return Mark(x, y, self.label, shape)


@dataclass(frozen=True)
class Annotation:
    """All the marks of one image, with the image's size where the file states it.

    `fractions` are of that size. `from_bounds` counts from a slide's bounds, as QuPath does.
    """

    source: Path
    marks: tuple[Mark, ...]
    size_px: tuple[int, int] | None = None
    fractions: bool = False
    from_bounds: bool = False

    def in_pixels(self, size_px: tuple[int, int], corner_px: tuple[int, int]) -> "Annotation":
        scale, offset = size_px if self.fractions else 1, corner_px if self.from_bounds else 0
        if scale == 1 and not np.any(offset):
            return self
        marks = tuple(mark.move(scale, offset) for mark in self.marks)
        return replace(self, marks=marks, fractions=False, from_bounds=False)


def _check_points(values: Any) -> np.ndarray:
    points = as_points(values)
    if not len(points) or not (np.abs(points) < FARTHEST_PX).all():
        raise ValueError("a mark has no valid coordinates")
    return points


def points(values: Any, label: str | None) -> list[Mark]:
    return [Mark(x, y, label) for x, y in _check_points(values).tolist()]


def box(corners: Any, label: str | None) -> Mark:
    low, high = np.sort(_check_points(corners), axis=0)[[0, -1]]
    x, y = ((low + high) / 2).tolist()
    return Mark(x, y, label, shapely.box(*low, *high))


def polygon(ring: Any, label: str | None, holes: Any = ()) -> Mark:
    corners = _check_points(ring)
    if len(corners) < 3:
        return box(corners, label)
    return area([shapely.Polygon(corners, list(map(_check_points, holes)))], label)


def area(parts: list[Any], label: str | None) -> Mark:
    """Makes one mark of several pieces, and mends an outline that crosses itself."""
    shape = shapely.union_all(shapely.make_valid(parts))
    return Mark(shape.centroid.x, shape.centroid.y, label, shape)


@contextmanager
def name_parse_errors(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a malformed document raises into a message."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        shapely.errors.ShapelyError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise MitorayError(f"{path}: is not valid {kind} ({cause}). Export it again.") from None
