"""Numbers as spreadsheets write them, with either decimal mark and with thousands grouped."""

import re
from collections.abc import Iterable

from mitoray.common.errors import MitorayError

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*(?P<decimals>(?!\1)[.,]\d+)?")
_UNCLEAR = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Numerals:
    """Reads the cells of one file. The clear ones settle a cell such as 1,234."""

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
