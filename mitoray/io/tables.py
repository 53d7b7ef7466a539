"""Annotations in CSV files, with a header or as the contests write them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.io.marks import (
    Mark,
    NotAnnotationsError,
    Vocabulary,
    name_parse_errors,
    normalise_label,
)
from mitoray.storage import read_text

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*(?P<decimals>(?!\1)[.,]\d+)?")
_UNCLEAR = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Numerals:
    """Reads the numbers of one file, with either decimal mark and with thousands grouped.

    The clear cells settle how to read one such as 1,234.
    """

    def __init__(self, cells: Iterable[str], point_is_decimal: bool) -> None:
        self.shown: set[str] = set()
        for cell in cells:
            grouped = _GROUPED.fullmatch(cell)
            self.shown |= set(grouped["decimals"] or "" if grouped else cell) & set(".,")
        self.point_is_decimal = point_is_decimal

    def read(self, cell: str, place: str) -> float:
        grouped = _GROUPED.fullmatch(cell)
        if _UNCLEAR.fullmatch(cell):
            mark = cell[-4]
            if mark in self.shown or (mark == "." and self.point_is_decimal and not self.shown):
                grouped = None
            elif not self.shown:
                raise MitorayError(
                    f"{place}: '{cell}' could have decimals or thousands."
                    " Save it without a thousands separator, or with another number of decimals."
                )
        digits = cell.replace(grouped[1], "") if grouped else cell
        if not _PLAIN.fullmatch(digits):
            raise MitorayError(f"{place}: '{cell}' is not a coordinate. Write x and y as numbers.")
        return float(digits.replace(",", "."))


_COLUMNS = {
    "x": ("x", "xpx"),
    "y": ("y", "ypx"),
    "label": ("label", "labels", "class", "classification", "category", "type"),
    "image": ("image", "file", "filename", "imagename"),
    "probability": ("probability",),
}

DELIMITERS = ",;\t|"
Row = tuple[int, list[str]]


class DetectionsError(NotAnnotationsError):
    """The table is one that `detect` wrote."""


def read_table(path: Path) -> dict[str | None, list[Mark]]:
    """Reads a CSV file's marks, by the image that they name or else under None."""
    delimiter, header, rows = _find_header(path)
    columns = _columns(header)
    for role, found in columns.items():
        if len(found) > 1:
            names = " and ".join(f"'{header[index]}'" for index in found)
            raise MitorayError(f"{path}: {names} could both be the {role}. Rename one of them.")
    if "probability" in columns and "label" not in columns:
        raise DetectionsError(
            f"{path}: holds a model's detections, not annotations. Move it away or, once it is"
            " reviewed, delete its probability column."
        )
    if "label" not in columns:
        _refuse_hidden_labels(path, header, rows)
    records = []
    for line, cells in rows:
        remedy = "Write decimals with a point, or separate the cells with semicolons."
        cells = fill_row(cells, header, f"{path}, line {line}", remedy)
        records.append((line, {role: cells[found[0]] for role, found in columns.items()}))
    numerals = Numerals((row[axis] for _, row in records for axis in "xy"), delimiter == ",")
    marks: dict[str | None, list[Mark]] = {} if "image" in columns else {None: []}
    for line, row in records:
        if row.get("image") == "":
            raise MitorayError(f"{path}, line {line}: names no image. Fill in the image column.")
        of_image = marks.setdefault(row.get("image"), [])
        if row["x"] or row["y"] or "image" not in row:
            x, y = (numerals.read(row[axis], f"{path}, line {line}") for axis in "xy")
            of_image.append(Mark(x, y, row.get("label")))
    return marks


def _refuse_hidden_labels(path: Path, header: list[str], rows: list[Row]) -> None:
    """Refuses a negative label outside a label column, where it would count as a mitosis."""
    negative = Vocabulary(None, None).negative
    for _, cells in rows:
        for name, cell in zip(header, cells, strict=False):
            if normalise_label(cell) in negative:
                raise MitorayError(
                    f"{path}: the column '{name}' holds the label '{cell}'."
                    " Name it 'label', or delete it if every row is a mitosis."
                )


def normalise_heading(cell: str) -> str:
    """Drops letter case, spaces and punctuation from a column's name."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def _columns(header: list[str]) -> dict[str, list[int]]:
    names = list(map(normalise_heading, header))
    found = {
        role: [index for index, name in enumerate(names) if name in spellings]
        for role, spellings in _COLUMNS.items()
    }
    return {role: indices for role, indices in found.items() if indices}


def split_rows(path: Path, delimiters: str) -> Iterator[tuple[str, list[Row]]]:
    """Yields the file's rows with their line numbers, as each delimiter would split them."""
    text = read_text(path)
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            yield delimiter, [(reader.line_num, [c.strip() for c in cells]) for cells in reader]


def split_below(rows: list[Row], index: int) -> tuple[list[str], list[Row]]:
    """Returns the header at `index`, and the rows below that are neither empty nor its repeats."""
    header = list(rows[index][1])
    body = [row for row in rows[index + 1 :] if any(row[1]) and row[1] != header]
    while not header[-1]:
        header.pop()
    return header, body


def fill_row(cells: list[str], header: list[str], place: str, remedy: str) -> list[str]:
    """Pads a row to the header's length. One that is longer was split in the wrong places."""
    if any(cells[len(header) :]):
        raise MitorayError(f"{place}: has more cells than the header. {remedy}")
    return cells + [""] * (len(header) - len(cells))


def _find_header(path: Path) -> tuple[str, list[str], list[Row]]:
    for delimiter, rows in split_rows(path, DELIMITERS):
        for index, (_, header) in enumerate(rows):
            if {"x", "y"} <= _columns(header).keys():
                return delimiter, *split_below(rows, index)
    raise NotAnnotationsError(
        f"{path}: has no header that names the columns x and y. Start it with 'x,y' or"
        " 'x,y,label'; the header alone marks an image as free of mitoses."
    )


FEWEST_POINTS = 5
"""Shorter rows could be boxes, or points with their attributes."""

WIDEST_PX = 400
MITOS14_NAME = re.compile(r"(.+?)_(not_mitosis|mitosis)", re.IGNORECASE)

Rows = list[tuple[str, list[float]]]


def _numbers(path: Path, fewest: int) -> Rows | None:
    """Returns each row's place and numbers, or None unless the first has `fewest` cells."""
    for delimiter, all_rows in split_rows(path, ";\t|,"):
        rows = [(line, _trim(cells)) for line, cells in all_rows if any(cells)]
        titles = []
        while rows and _is_title(rows[0][1], fewest):
            titles.append(rows.pop(0))
        if not rows and not titles:
            return []
        if rows and len(rows[0][1]) >= fewest:
            numerals = Numerals((cell for _, cells in rows for cell in cells), delimiter == ",")
            places = ((f"{path}, line {line}", cells) for line, cells in rows)
            return [(at, [numerals.read(cell, at) for cell in cells]) for at, cells in places]
    return None


def _is_title(cells: list[str], fewest: int) -> bool:
    """Tells a title from data. A first row with one spoilt cell is data, and gets its error."""
    numbers = [bool(re.fullmatch(r"[+-]?\d[\d.,\s']*([eE][+-]?\d+)?", cell)) for cell in cells]
    return not numbers[0] and (len(cells) < fewest or 2 * sum(numbers) < len(cells))


def _trim(cells: list[str]) -> list[str]:
    """Drops empty cells at both ends. A gap inside stays, since closing it could swap x and y."""
    filled = [index for index, cell in enumerate(cells) if cell]
    return cells[filled[0] : filled[-1] + 1]


def _read_columns(path: Path, widths: tuple[int, ...], columns: str) -> list[list[float]]:
    rows = _numbers(path, 2)
    for place, numbers in [(str(path), [])] if rows is None else rows:
        if len(numbers) not in widths:
            raise MitorayError(f"{place}: is not {columns}. Write one such row for each cell.")
    return [numbers for _, numbers in rows or ()]


def read_mitos14(path: Path, label: str) -> list[Mark]:
    return [Mark(x, y, label) for x, y, *_ in _read_columns(path, (2, 3), "x,y,confidence")]


def read_pairs(path: Path, rows_first: bool) -> list[Mark]:
    """Reads two columns without a header. TUPAC16 puts the row before the column."""
    pairs = _read_columns(path, (2,), "row,column" if rows_first else "x,y")
    return [Mark(b, a, None) if rows_first else Mark(a, b, None) for a, b in pairs]


def read_outlines(path: Path) -> list[Mark]:
    """Reads ICPR 2012's and MiDeSeC's rows `x,y,x,y,...`, each a mitosis's pixels or outline."""
    if rows := _numbers(path, 2 * FEWEST_POINTS):
        return [_outline(numbers, place, path) for place, numbers in rows]
    raise NotAnnotationsError(
        f"{path}: has no header that names the columns x and y. Start it with 'x,y' or"
        " 'x,y,label'; the header alone marks an image as free of mitoses. For files of two"
        " columns, write 'format: xy' in dataset.yaml, or 'format: tupac' for row then column."
    )


def _outline(numbers: list[float], place: str, path: Path) -> Mark:
    if len(numbers) % 2 or np.ptp(np.reshape(numbers, (-1, 2)), axis=0).max() > WIDEST_PX:
        raise MitorayError(
            f"{place}: is not the outline of one cell. Write its points as x,y,x,y and so on, or"
            " start the file with a header that names the columns x and y."
        )
    points = np.reshape(numbers, (-1, 2))
    x, y = points.mean(axis=0).tolist()
    with name_parse_errors(path, "as outlines"):
        shape = shapely.Polygon(points) if len(points) > 2 else None
        if shape is None or not shape.is_valid:  # every pixel, in no order round the cell
            shape = shapely.concave_hull(shapely.multipoints(points), ratio=0.3)
    return Mark(x, y, None, shape)
