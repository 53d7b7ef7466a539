"""ICPR 2012 and MiDeSeC: no header, and a row `x,y,x,y,...` of points for each mitosis."""

from pathlib import Path

import numpy as np

from mitoray.common.errors import MitorayError
from mitoray.data.numerals import Numerals
from mitoray.data.records import Mark
from mitoray.data.table import split_rows

FEWEST_POINTS = 5
"""Shorter rows could be boxes, or points with their attributes."""

WIDEST_PX = 400


def read_outlines(path: Path) -> list[Mark] | None:
    """The centre of each row's points; None if the file has another shape."""
    for delimiter, all_rows in split_rows(path, ";\t|,"):
        rows = [(line, _trimmed(cells)) for line, cells in all_rows if any(cells)]
        while rows and not rows[0][1][0][0].isdigit():  # a title
            rows.pop(0)
        if rows and len(rows[0][1]) >= 2 * FEWEST_POINTS:
            numerals = Numerals((cell for _, cells in rows for cell in cells), delimiter == ",")
            return [_centre(cells, numerals, f"{path}, line {line}") for line, cells in rows]
    return None


def _trimmed(cells: list[str]) -> list[str]:
    """Without padding. A gap inside stays, since closing it could swap x and y."""
    filled = np.flatnonzero(cells)
    return cells[filled[0] : filled[-1] + 1]


def _centre(cells: list[str], numerals: Numerals, place: str) -> Mark:
    numbers = np.array([numerals.read(cell, place) for cell in cells])
    if len(numbers) % 2 or np.ptp(numbers.reshape(-1, 2), axis=0).max() > WIDEST_PX:
        raise MitorayError(
            f"{place}: is not the outline of one cell. Write its points as x,y,x,y and so on, or"
            " start the file with a header that names the columns x and y."
        )
    x, y = numbers.reshape(-1, 2).mean(axis=0).tolist()
    return Mark(x, y, None)
