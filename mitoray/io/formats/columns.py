"""Finds the columns of a table that place its marks, and their unit."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mitoray.errors import MitorayError
from mitoray.io.folder_settings import UNIT_WORDS, Unit
from mitoray.io.tables import normalise_heading

_AXES = {
    ("x", "y"): "{a} {a}pos pos{a} {a}position position{a} {a}coord coord{a} {a}coordinate"
    " coordinate{a} location{a} marker{a} point{a} axis{n}",
    ("centre x", "centre y"): "c{a} {a}c {a}center {a}centre center{a} centre{a} centroid{a}"
    " {a}centroid locationcenter{a} centroid{n}",
    ("left", "top"): "{a}min min{a} {a}0 {a}1 b{a} {a}tl bbox{a} box{a} topleft{a} {low} {a}{low}",
    ("right", "bottom"): "{a}max max{a} {a}2 {a}br {high} {a}{high}",
    ("width", "height"): "{side} {s} bbox{side} bbox{s} box{side} box{s}",
    ("image width", "image height"): "image{side} img{side}",
}
_WORDS = (
    {"a": "x", "n": 1, "low": "left", "high": "right", "side": "width", "s": "w"},
    {"a": "y", "n": 0, "low": "top", "high": "bottom", "side": "height", "s": "h"},
)
_IMAGE = "image img file filename filepath path imagename imagefile imagepath imageid"
_ROLES = {
    spelling: role
    for roles, spellings in _AXES.items()
    for role, words in zip(roles, _WORDS, strict=True)
    for spelling in spellings.format(**words).split()
} | dict.fromkeys(_IMAGE.split(), "image")
_ROLES |= {"col": "x", "column": "x", "row": "y", "unit": "unit", "units": "unit"}

CORNERS = "left", "top", "right", "bottom"
CORNER_AND_SIZE = "left", "top", "width", "height"
_LAYOUTS = (
    CORNERS,
    ("x", "y", "right", "bottom"),
    CORNER_AND_SIZE,
    ("centre x", "centre y", "width", "height"),
    ("centre x", "centre y"),
    ("x", "y", "width", "height"),
    ("x", "y"),
)
"""The sets of columns that place a mark, the most telling first."""


@cache
def _read_heading(cell: str) -> tuple[str | None, Unit | None]:
    """Returns a column's role, and any unit in its heading."""
    heading = normalise_heading(cell.replace("%", "percent"))
    if heading in _ROLES:
        return _ROLES[heading], None
    for unit, words in UNIT_WORDS.items():
        for bare in re.sub(f"(in)?({words})$", "", heading), re.sub(f"^({words})", "", heading):
            if bare in _ROLES:
                return _ROLES[bare], unit
    return None, None


@dataclass(frozen=True)
class Columns:
    """A table's `layout`, the place of the column for each role, and the places of all others."""

    layout: tuple[str, ...]
    places: dict[str, int]
    others: list[int]
    unit: Unit | None


def find_columns(header: list[str], path: Path) -> Columns | None:
    """Returns what a row says of the columns below, or None if it is no header of marks."""
    names = list(map(normalise_heading, header))
    if "x3" in names:  # the corners of a polygon
        return None
    read = list(map(_read_heading, header))
    found = defaultdict(list)
    for index, (role, _) in enumerate(read):
        is_far_corner = names[index] in ("x1", "y1") and "x0" in names
        if names[index] == "row" and not {"col", "column"} & set(names):  # it numbers the rows
            continue
        found[_ROLES[f"{names[index][0]}2"] if is_far_corner else role].append(index)
    for role, indices in found.items():  # of x in pixels and in micrometres, the pixels
        found[role] = [at for at in indices if read[at][1] in (None, "px")] or indices

    def list_units(layout: tuple[str, ...]) -> set[Unit | None]:
        return {read[found[role][0]][1] for role in layout} - {None}

    layouts = (own for own in _LAYOUTS if set(own) <= found.keys() and len(list_units(own)) < 2)
    if (layout := next(layouts, None)) is None:
        return None
    for role in layout:
        if len(found[role]) > 1:
            both = " and ".join(f"'{header[index]}'" for index in found[role])
            raise MitorayError(f"{path}: {both} could both be the {role}. Rename one of them.")
    places = {role: indices[0] for role, indices in found.items() if role}
    if "image" in found:  # an image's id serves only for want of its name
        places["image"] = min(found["image"], key=lambda at: names[at] == "imageid")
    last = max(index for index, cell in enumerate(header) if cell)
    others = [index for index in found.get(None, []) if index < last or header[index]]
    return Columns(layout, places, others, next(iter(list_units(layout)), None))
