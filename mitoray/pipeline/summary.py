"""summary.csv, and how new results join a copy that a person has edited."""

import codecs
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

COLUMNS = (
    "image", "name", "count", "tissue_mm2", "density_per_mm2", "hotspot_count", "hotspot_mm2",
    "mitotic_score", "mpp", "model", "notes", "error",
)  # fmt: skip

Table = Mapping[str, Mapping[str, Any]]
"""Each image's row, by its id."""


def render_table(rows: Table) -> bytes:
    ordered = sorted(rows.values(), key=lambda row: (row["image"], row.get("name", "")))
    return _as_csv([COLUMNS, *map(_cells, ordered)])


def merge_table(edited: bytes, written: Table, rows: Table) -> bytes | None:
    """Applies the changes from `written` to `rows` to a table that a person has edited.

    Their columns, cells and order stay. Returns None if that cannot be done: they changed a cell
    that has a new value now, or saved the table in another shape.
    """
    changed = {image: row for image, row in rows.items() if row != written.get(image)}
    if not changed:
        return edited
    try:
        header, *lines = csv.reader(io.StringIO(edited.decode("utf-8-sig"), newline=""))
        positions = [header.index(column) for column in COLUMNS]
    except (ValueError, csv.Error):
        return None
    for line in lines:
        line += [""] * (len(header) - len(line))
    by_image = {(line[positions[0]], line[positions[1]]): line for line in lines}
    for image, row in changed.items():
        new, old = _cells(row), _cells(written.get(image, {}))
        line = by_image.get((old[0], old[1]) if image in written else (new[0], new[1]), [])
        if not line:
            old, line = _cells({}), [""] * len(header)
            lines.append(line)
        for position, before, after in zip(positions, old, new, strict=True):
            if before != after:
                if line[position] not in (before, after):
                    return None
                line[position] = after
    return codecs.BOM_UTF8 * edited.startswith(codecs.BOM_UTF8) + _as_csv([header, *lines])


def _cells(row: Mapping[str, Any]) -> list[str]:
    return [_as_text(row.get(column)) for column in COLUMNS]


def _as_text(value: Any) -> str:
    """A spreadsheet would run text that starts as a formula does."""
    is_formula = isinstance(value, str) and value.lstrip()[:1] in set("=+-@")
    return "" if value is None else "'" * is_formula + str(value)


def _as_csv(lines: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode(errors="backslashreplace")
