"""Tables as people save them: their rows, headings and numbers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from mitoray.errors import MitorayError

DELIMITERS = ",;\t|"
Row = tuple[int, list[str]]
"""A line's number and its cells."""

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
        if not _PLAIN.fullmatch(digits) or abs(float(digits.replace(",", "."))) > 1e12:
            raise MitorayError(f"{place}: '{cell}' is not a coordinate. Write x and y as numbers.")
        return float(digits.replace(",", "."))


def normalise_heading(cell: str) -> str:
    """Drops letter case, spaces and punctuation from a column's name."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def split_rows(text: str, delimiters: str) -> Iterator[tuple[str, list[Row]]]:
    """Yields the rows with their line numbers, as each delimiter would split them."""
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
