"""Plain CSV: a header with x and y, and optionally a label and an image."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mitoray.common.errors import MitorayError
from mitoray.common.files import read_text
from mitoray.data.formats.marks import Mark, NotAnnotationsError
from mitoray.data.formats.numerals import Numerals
from mitoray.data.labels import Vocabulary, plain

_COLUMNS = {
    "x": ("x", "xpx"),
    "y": ("y", "ypx"),
    "label": ("label", "labels", "class", "classification", "category", "type"),
    "image": ("image", "file", "filename", "imagename"),
    "probability": ("probability",),
}

Row = tuple[int, list[str]]


class DetectionsError(NotAnnotationsError):
    """The table is one that `detect` wrote."""


def read_table(path: Path) -> dict[str | None, list[Mark]]:
    """Marks by the image that they name; under None in a file without an image column."""
    delimiter, header, rows = _find_header(path)
    while not header[-1]:
        header.pop()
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
        if any(cells[len(header) :]):
            raise MitorayError(
                f"{path}, line {line}: has more cells than the header."
                " Write decimals with a point, or separate the cells with semicolons."
            )
        cells += [""] * (len(header) - len(cells))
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
    """Without a label column every mark is a mitosis, which would take in the look-alikes."""
    negative = Vocabulary(None, None).negative
    for _, cells in rows:
        for name, cell in zip(header, cells, strict=False):
            if plain(cell) in negative:
                raise MitorayError(
                    f"{path}: the column '{name}' holds the label '{cell}'."
                    " Name it 'label', or delete it if every row is a mitosis."
                )


def _columns(header: list[str]) -> dict[str, list[int]]:
    names = [re.sub(r"[\W_]+", "", cell.casefold()) for cell in header]
    found = {
        role: [index for index, name in enumerate(names) if name in spellings]
        for role, spellings in _COLUMNS.items()
    }
    return {role: indices for role, indices in found.items() if indices}


def split_rows(path: Path, delimiters: str) -> Iterator[tuple[str, list[Row]]]:
    """The file's rows with their line numbers, as each delimiter would split them."""
    text = read_text(path)
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            yield delimiter, [(reader.line_num, [c.strip() for c in cells]) for cells in reader]


def _find_header(path: Path) -> tuple[str, list[str], list[Row]]:
    for delimiter, rows in split_rows(path, ",;\t|"):
        for index, (_, header) in enumerate(rows):
            if {"x", "y"} <= _columns(header).keys():
                body = [row for row in rows[index + 1 :] if any(row[1]) and row[1] != header]
                return delimiter, header, body
    raise NotAnnotationsError(
        f"{path}: has no header that names the columns x and y. Start it with 'x,y' or"
        " 'x,y,label'; the header alone marks an image as free of mitoses."
    )
