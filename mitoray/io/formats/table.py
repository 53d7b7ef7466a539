"""Points and boxes in CSV, TSV and Excel tables with a header."""

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from mitoray.errors import MitorayError, TooLargeError
from mitoray.io import marks
from mitoray.io.file_kinds import has_image_suffix
from mitoray.io.folder_settings import UNIT_WORDS, Unit, parse_unit
from mitoray.io.formats.coco import WIDEST_BOX_PX
from mitoray.io.formats.columns import Columns, find_columns
from mitoray.io.formats.contests import MITOS14_NAME, read_headerless, tell_contest_label
from mitoray.io.formats.document import Document, Listing
from mitoray.io.labels import UNCLASSIFIED
from mitoray.io.marks import (
    Annotation,
    Mark,
    NotAnnotationsError,
    describe,
    name_parse_errors,
    read_size,
)
from mitoray.io.properties import Kind, tell_kind
from mitoray.io.tables import (
    DELIMITERS,
    Numerals,
    Row,
    fill_row,
    normalise_heading,
    split_below,
    split_rows,
)

MOST_CELLS = 20_000_000
_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|mean|average|sd|min|max):?")
"""Starts a row that sums up the others, as spreadsheets and ImageJ add them."""


@dataclass(frozen=True)
class _Table:
    """A table of marks. `title` is the text above it, and `sheet` its name among several."""

    header: list[str]
    rows: list[Row]
    columns: Columns
    title: str
    point_is_decimal: bool
    sheet: str | None = None


def read_table(document: Document) -> Listing:
    """Reads a table's marks, by the image that they name or else under None."""
    listing: dict[str | None, Annotation] = {}
    for table in (tables := list(_find_tables(document))):
        for name, own in _read_rows(table, document).items():
            earlier = listing.setdefault(name, replace(own, marks=()))
            if earlier.unit != own.unit:
                raise MitorayError(f"{document.path}: its sheets differ in unit. Use one for all.")
            listing[name] = replace(own, marks=earlier.marks + own.marks)
    label = tell_contest_label(document)
    if not tables:
        if document.suffix != ".csv" or not (document.has_image or label):
            raise NotAnnotationsError(
                f"{document.path}: has no header that names the columns x and y. Start it with"
                " 'x,y' or 'x,y,label'; the header alone marks an image as free of mitoses."
            )
        listing = {None: Annotation(document.path, tuple(read_headerless(document)), unit=None)}
    if label and (own_marks := listing.get(None)):
        found = (replace(mark, label=mark.label or label) for mark in own_marks.marks)
        image = MITOS14_NAME.split(document.path.stem)[1]
        return {image: replace(own_marks, marks=tuple(found))}
    return {**listing} or {None: Annotation(document.path, ())}


def _find_tables(document: Document) -> Iterator[_Table]:
    if document.suffix == ".xlsx":
        sheets = _read_sheets(document).items()
        found = {name: own for name, rows in sheets if (own := _find_table(rows, document, True))}
        yield from (
            replace(own, sheet=name if len(found) > 1 else None) for name, own in found.items()
        )
        return
    for delimiter, rows in split_rows(document.text, DELIMITERS):
        if table := _find_table(
            rows,
            document,
            point_is_decimal=delimiter == "," or (document.suffix != ".csv" and delimiter == "\t"),
        ):
            yield table
            return


def _find_table(rows: list[Row], document: Document, point_is_decimal: bool) -> _Table | None:
    for index, (_, cells) in enumerate(rows):
        is_text = sum(not cell[:1].isdecimal() for cell in cells) > 1
        if is_text and (columns := find_columns(cells, document.path)):
            title = " ".join(cell for _, above in rows[:index] for cell in above)
            return _Table(*split_below(rows, index), columns, title, point_is_decimal)
    return None


def _read_sheets(document: Document) -> dict[str, list[Row]]:
    import openpyxl

    sheets: dict[str, list[Row]] = {}
    cells_read = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # on styles that it does not know
            book = openpyxl.load_workbook(
                io.BytesIO(document.content), read_only=True, data_only=True
            )
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers state a size that cuts rows off
                rows = sheets[sheet.title] = []
                for line, values in enumerate(sheet.values, start=1):
                    if (cells_read := cells_read + len(values) + 1) > MOST_CELLS:
                        raise TooLargeError(f"{document.path}: has too many cells. Save it as CSV.")
                    rows.append((line, ["" if own is None else str(own).strip() for own in values]))
    except MitorayError:
        raise
    except Exception as error:  # its parts' parsers share no error type
        raise MitorayError(
            f"{document.path}: is no Excel workbook ({error}). Save it again, as .xlsx or CSV."
        ) from None
    return sheets


def _read_rows(table: _Table, document: Document) -> dict[str | None, Annotation]:
    path, header, columns = document.path, table.header, table.columns
    _refuse_detections(table, document)
    remedy = "Write decimals with a point, or separate the cells with semicolons."
    rows = {
        (place := f"{path}, line {line}"): fill_row(cells, header, place, remedy)
        for line, cells in table.rows
        if not any(map(_SUMMARY.fullmatch, cells))
    }
    placing = [columns.places[role] for role in columns.layout]
    numerals = Numerals(
        (own[at] for own in rows.values() for at in placing), table.point_is_decimal
    )
    image_at = columns.places.get("image", _find_image_names(table, list(rows.values())))
    others = {_name_column(header, at): at for at in columns.others if at != image_at}
    classes = list(filter(_holds_classes, others))
    only_image = None if document.has_image else table.sheet
    found: dict[str | None, list[Mark]] = {only_image: []} if image_at is None else {}
    sizes_px = {}
    for place, cells in rows.items():
        image, properties = only_image, {name: cells[at] for name, at in others.items()}
        properties |= {name: UNCLASSIFIED for name in classes if not properties[name]}
        if image_at is not None:
            image, properties["ROI name"] = _split_imagej_label(cells[image_at])
            if not image:
                raise MitorayError(f"{place}: names no image. Fill in the image column.")
        of_image = found.setdefault(image, [])
        if image_at is None or any(cells[at] for at in placing):
            numbers = [numerals.read(cells[at], place) for at in placing]
            with name_parse_errors(path, "as a table of marks"):
                mark = _make_mark(numbers, columns.layout, document)
            of_image += describe(
                [mark], properties | {"sheet": None if only_image else table.sheet}
            )
            sizes_px[image] = _read_image_size(cells, columns)
    if document.has_image and len(found) == 1:  # whatever the image was called when it was marked
        found, sizes_px = (
            {None: next(iter(found.values()))},
            {None: next(iter(sizes_px.values()), None)},
        )
    whole = Annotation(
        path,
        (),
        unit=columns.unit or _read_unit(table, list(rows.values()), document),
        may_be_um=_may_be_um(table),
        origin="bounds" if _is_from_qupath(table, document) else "corner",
    )
    return {
        image: replace(whole, marks=tuple(own), size_px=sizes_px.get(image))
        for image, own in found.items()
    }


def _name_column(header: list[str], at: int) -> str:
    """Returns a heading. A first column without one numbers the rows, as in ImageJ and pandas."""
    if not header[at]:
        return f"column {at + 1}" if at else "index"
    return header[at] + f" {at + 1}" * (header[at] in header[:at])


def _holds_classes(heading: str) -> bool:
    return tell_kind(heading) in (Kind.CLASS, Kind.FLAG, Kind.DENIAL)


def _refuse_detections(table: _Table, document: Document) -> None:
    has_classes = any(map(_holds_classes, table.header))
    if "probability" in map(normalise_heading, table.header) and not has_classes:
        raise NotAnnotationsError(
            f"{document.path}: holds a model's detections, not annotations. Move it away or, once"
            " it is reviewed, delete its probability column."
        )


def _split_imagej_label(cell: str) -> tuple[str, str]:
    """Splits a cell such as `a.tif:mitosis` into the image's name and the ROI's."""
    image, _, rest = cell.partition(":")
    return (image, rest) if has_image_suffix(PurePath(image)) else (cell, "")


def _find_image_names(table: _Table, rows: list[list[str]]) -> int | None:
    """Returns the place of a column that holds names of image files, whatever its heading."""
    for at in table.columns.others if rows else ():
        if all(has_image_suffix(PurePath(_split_imagej_label(own[at])[0])) for own in rows):
            return at
    return None


def _make_mark(numbers: list[float], layout: tuple[str, ...], document: Document) -> Mark:
    if len(numbers) == 2:
        return marks.points(numbers)[0]
    if "right" in layout:
        return marks.box(numbers)
    start, size = np.reshape(numbers, (2, 2))
    anchor = {"left": "corner", "centre x": "centre"}.get(layout[0], document.settings.anchor)
    if layout[0] == "x" and (size.min() > WIDEST_BOX_PX or not size.any()):  # the image's, or none
        return marks.points(start)[0]
    if anchor is None:
        raise MitorayError(
            f"{document.path}: x and y could be each box's top left corner, or its centre."
            " Write 'anchor: corner' or 'anchor: centre' in dataset.yaml."
        )
    corner = start - size / 2 * (anchor == "centre")
    return marks.box([corner, corner + size])


def _read_image_size(cells: list[str], columns: Columns) -> tuple[int, int] | None:
    """Returns the size that a row states of its image. Roboflow calls it width and height."""
    places = columns.places
    if {"image width", "image height"} <= places.keys():
        return read_size(cells[places["image width"]], cells[places["image height"]])
    if "right" in columns.layout and {"width", "height"} <= places.keys():
        size_px = read_size(cells[places["width"]], cells[places["height"]])
        return size_px if size_px and min(size_px) > WIDEST_BOX_PX else None
    return None


def _read_unit(table: _Table, rows: list[list[str]], document: Document) -> Unit | None:
    if "unit" not in table.columns.places:
        return None
    words = {own[table.columns.places["unit"]] for own in rows} - {""}
    units = set(map(parse_unit, words))
    if None in units or len(units) > 1:
        raise MitorayError(
            f"{document.path}: its column of units holds {', '.join(sorted(words))}. Give all marks"
            " in one of px, um, mm, nm or fraction."
        )
    return next(iter(units), None)


def _may_be_um(table: _Table) -> bool:
    """Tells whether the title speaks of micrometres, or ImageJ measured in the image's own unit."""
    is_numbered = not table.header[0] and all(cells[0] for _, cells in table.rows)
    is_imagej = {"X", "Y"} <= set(table.header) and (
        is_numbered or not {"Area", "Mean", "Slice", "Counter"}.isdisjoint(table.header)
    )
    return is_imagej or bool(re.search(rf"(?i)\b({UNIT_WORDS['um']})\b(?! ?(/|per))", table.title))


def _is_from_qupath(table: _Table, document: Document) -> bool:
    is_points = document.suffix == ".tsv" and table.header[:2] == ["x", "y"]
    return is_points or any(cell.startswith("Centroid X ") for cell in table.header)
