"""Tables without a header, as the contests write them."""

import re
from pathlib import Path

import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.io.formats.document import Document
from mitoray.io.marks import Mark, NotAnnotationsError, name_parse_errors
from mitoray.io.tables import Numerals, split_rows

FEWEST_POINTS = 5
"""Shorter rows could be boxes, or points with their attributes."""

WIDEST_PX = 400
MITOS14_NAME = re.compile(r"(.+?)_(not_mitosis|mitosis)", re.IGNORECASE)

Rows = list[tuple[str, list[float]]]


def read_headerless(document: Document) -> list[Mark]:
    """Reads a table without a header, as its name or dataset.yaml says that it is laid out."""
    if label := tell_contest_label(document):
        return _read_mitos14(document, label)
    if document.settings.format in ("xy", "tupac"):
        return _read_pairs(document, rows_first=document.settings.format == "tupac")
    return _read_outlines(document)


def tell_contest_label(document: Document) -> str | None:
    """Returns the class that the name of a file of MITOS-ATYPIA-14 states."""
    named = MITOS14_NAME.fullmatch(document.path.stem)
    return named[2] if named and not document.has_image else None


def _numbers(document: Document, fewest: int) -> Rows | None:
    """Returns each row's place and numbers, or None unless the first has `fewest` cells."""
    for delimiter, all_rows in split_rows(document.text, ";\t|,"):
        rows = [(line, _trim(cells)) for line, cells in all_rows if any(cells)]
        titles = []
        while rows and _is_title(rows[0][1], fewest):
            titles.append(rows.pop(0))
        if not rows and not titles:
            return []
        if rows and len(rows[0][1]) >= fewest:
            numerals = Numerals((cell for _, cells in rows for cell in cells), delimiter == ",")
            places = ((f"{document.path}, line {line}", cells) for line, cells in rows)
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


def _read_columns(document: Document, widths: tuple[int, ...], columns: str) -> list[list[float]]:
    rows = _numbers(document, 2)
    for place, numbers in [(str(document.path), [])] if rows is None else rows:
        if len(numbers) not in widths:
            raise MitorayError(f"{place}: is not {columns}. Write one such row for each cell.")
    return [numbers for _, numbers in rows or ()]


def _read_mitos14(document: Document, label: str) -> list[Mark]:
    return [Mark(x, y, label) for x, y, *_ in _read_columns(document, (2, 3), "x,y,confidence")]


def _read_pairs(document: Document, rows_first: bool) -> list[Mark]:
    """Reads two columns without a header. TUPAC16 puts the row before the column."""
    pairs = _read_columns(document, (2,), "row,column" if rows_first else "x,y")
    return [Mark(b, a, None) if rows_first else Mark(a, b, None) for a, b in pairs]


def _read_outlines(document: Document) -> list[Mark]:
    """Reads ICPR 2012's and MiDeSeC's rows `x,y,x,y,...`, each a mitosis's pixels or outline."""
    path = document.path
    if rows := _numbers(document, 2 * FEWEST_POINTS):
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
