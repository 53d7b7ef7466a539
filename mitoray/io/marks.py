"""What annotation readers return."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.geometry import as_points
from mitoray.io.folder_settings import Unit

FARTHEST_PX = 1e12
_CIRCLE = shapely.get_coordinates(shapely.Point(0, 0).buffer(1, quad_segs=16))


class NotAnnotationsError(MitorayError):
    """The file holds something else. That matters only if an image is left without marks."""


@dataclass(frozen=True)
class Mark:
    """One annotation: its centre and, unless it is a point, its box, outline or line.

    `properties` are whatever else the file says of it. `label_from` names the one that gave the
    label, where the format has no place for a class.
    """

    x_px: float
    y_px: float
    label: str | None = None
    shape: Any = None
    properties: Mapping[str, str] = field(default_factory=dict, compare=False)
    label_from: str | None = field(default=None, compare=False)

    @property
    def is_outline(self) -> bool:
        return self.shape is not None and 0 < self.shape.area < 0.999 * self.shape.envelope.area

    @property
    def is_line(self) -> bool:
        return isinstance(self.shape, shapely.LineString | shapely.MultiLineString)

    @property
    def width_px(self) -> float:
        """The longer side of its largest piece."""
        if self.shape is None:
            return 0
        bounds = shapely.bounds(shapely.get_parts(self.shape))
        return float((bounds[:, 2:] - bounds[:, :2]).max(initial=0))

    def move(self, scale: Any, offset: Any) -> "Mark":
        x, y = (np.multiply((self.x_px, self.y_px), scale) + offset).tolist()
        shape = shapely.transform(self.shape, lambda points: points * scale + offset)
        return replace(self, x_px=x, y_px=y, shape=shape)


@dataclass(frozen=True)
class Annotation:
    """All the marks of one image, with that image's size and resolution where the file states them.

    `unit` is None where neither the format nor the file says it, and `may_be_um` is a sign of
    micrometres. `origin` is where coordinates start: QuPath counts from a slide's bounds, and
    NDP.view from the centre of the glass.
    """

    source: Path
    marks: tuple[Mark, ...]
    size_px: tuple[int, int] | None = None
    mpp: float | None = None
    unit: Unit | None = "px"
    may_be_um: bool = False
    origin: Literal["corner", "bounds", "centre"] = "corner"


def describe(found: Iterable[Mark], properties: Mapping[str, object]) -> list[Mark]:
    """Gives marks their properties, as text, without the empty ones."""
    texts = {name: _as_text(value) for name, value in properties.items()}
    filled = {name: text for name, text in texts.items() if text.casefold() not in _EMPTY}
    return [replace(mark, properties=filled) for mark in found]


_EMPTY = ("", "none", "null", "nan", "[]", "{}")


def _as_text(value: object) -> str:
    text = " ".join(str(value).split())
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text


def read_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Returns an image's stated size. Tools that do not know it write nothing, or zeros."""
    sides = [str(side).strip().removesuffix(".0") for side in (width, height)]
    is_stated = all(side.isdecimal() and 0 < len(side.lstrip("0")) < 10 for side in sides)
    return (int(sides[0]), int(sides[1])) if is_stated else None


def _check_points(values: Any) -> np.ndarray:
    points = as_points(values)
    if not len(points) or not (np.abs(points) < FARTHEST_PX).all():
        raise ValueError("a mark has no valid coordinates")
    return points


def points(values: Any, label: str | None = None) -> list[Mark]:
    return [Mark(x, y, label) for x, y in _check_points(values).tolist()]


def box(corners: Any, label: str | None = None) -> Mark:
    low, high = np.sort(_check_points(corners), axis=0)[[0, -1]]
    x, y = ((low + high) / 2).tolist()
    return Mark(x, y, label, shapely.box(*low, *high))


def polygon(ring: Any, label: str | None = None, holes: Any = ()) -> Mark:
    corners = _check_points(ring)
    if len(corners) < 3 or not np.ptp(corners, axis=0).all():
        return box(corners, label)
    return area([shapely.Polygon(corners, list(map(_check_points, holes)))], label)


def ellipse(corners: Any, label: str | None = None) -> Mark:
    """Makes a mark of the ellipse that fills a box."""
    low, high = np.sort(_check_points(corners), axis=0)[[0, -1]]
    return polygon(_CIRCLE * (high - low) / 2 + (low + high) / 2, label)


def circle(centre: Any, radius: float, label: str | None = None) -> Mark:
    return ellipse([np.subtract(centre, radius), np.add(centre, radius)], label)


def line(places: Any, label: str | None = None) -> Mark:
    """Makes a mark of a line or an arrow. One that ends where it began is an outline."""
    corners = _check_points(places)
    if (corners[0] == corners[-1]).all():
        return polygon(corners, label)
    x, y = corners.mean(axis=0).tolist()
    return Mark(x, y, label, shapely.LineString(corners))


def area(parts: list[Any], label: str | None = None) -> Mark:
    """Makes one mark of several pieces, and mends an outline that crosses itself."""
    shape = shapely.union_all(shapely.make_valid(parts))
    if not shape.area:
        return box(shapely.get_coordinates(parts), label)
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
