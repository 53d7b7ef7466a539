"""A result as files, in our own and other tools' formats, and the summary table."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mitoray.inference.results import Detection, Detections, Findings, Point
from mitoray.io.file_kinds import OVERVIEW_SUFFIX
from mitoray.io.formats.geojson import collection, feature, join_polygons, polygon
from mitoray.io.labels import ATYPICAL_MITOSIS, DOUBTFUL, IGNORED

FIRST_COLUMNS = (
    "image", "name", "count", "tissue_mm2", "density_per_mm2", "hotspot_count", "hotspot_mm2",
    "mitotic_score", "mpp", "model", "notes", "error",
)  # fmt: skip
LATER_COLUMNS = ("atypical_count", "score_range", "excluded_mm2", "reviewed")
"""A table that mitoray 0.3.0 began lacks these."""

COLUMNS = FIRST_COLUMNS + LATER_COLUMNS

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
        header += [column for column in LATER_COLUMNS if column not in header]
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
            old = _cells({})
            line = [""] * len(header)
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
    """Formats a cell, and quotes text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip()[:1] in set("=+-@")
    return "" if value is None else "'" * is_formula + str(value)


def write_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Returns a table in which all text stays text."""
    return _as_csv([list(map(_as_text, row)) for row in rows])


def _as_csv(lines: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode(errors="backslashreplace")


GREEN, ORANGE, MAGENTA = (0, 200, 120), (255, 140, 0), (255, 0, 200)
YELLOW, GREY, BLUE = (240, 210, 0), (120, 120, 120), (0, 110, 255)
SUMMARY_NAME = "summary"


def file_names(name: str) -> list[str]:
    """Lists every file that an image of this name may get. Its JSON is written last."""
    plain = [f"{name}{suffix}" for suffix in (".csv", ".geojson", OVERVIEW_SUFFIX)]
    return [*plain, f"midog/{name}.json", f"{name}.json"]


def result_files(name: str, image: str, findings: Findings) -> dict[str, bytes]:
    """Returns the content of each of an image's files."""
    result = findings.result
    values = {"image": image, **result.model_dump(exclude={"detections", "exclusions"})}
    contents = (
        as_csv(result),
        json.dumps(as_geojson(result)).encode(),
        findings.overview,
        json.dumps(as_midog(result, findings.rejected)).encode(),
        json.dumps(values, indent=1).encode(),
    )
    return {
        file: content for file, content in zip(file_names(name), contents, strict=True) if content
    }


def as_csv(result: Detections) -> bytes:
    rows = [{"x": d.x, "y": d.y} | _list_measurements(d) for d in result.detections]
    usual = ["x", "y", "probability"] + ["atypical"] * (result.atypical_count is not None)
    header = list(dict.fromkeys([*usual, *(name for row in rows for name in row)]))
    return _as_csv([header, *([str(row.get(name, "")) for name in header] for row in rows)])


def _list_measurements(found: Detection) -> dict[str, float]:
    heads = {f"{head}.{c}": p for head, classes in found.heads.items() for c, p in classes.items()}
    return found.model_dump(include={"probability", "atypical"}, exclude_none=True) | heads


def as_geojson(result: Detections) -> dict[str, Any]:
    """Returns the mitoses, further deciding cells, what was left out, and the hotspot.

    Coordinates count from the origin, as QuPath's do.
    """
    features = [
        feature(
            polygon(np.subtract(found.outline, result.origin)),
            ATYPICAL_MITOSIS if found.is_atypical else "mitosis",
            MAGENTA if found.is_atypical else GREEN,
            measurements=_list_measurements(found),
        )
        for found in result.detections
    ]
    is_counted = {(found.x, found.y) for found in result.detections}
    for cell in result.deciding:
        if (cell.x, cell.y) not in is_counted:
            place = np.subtract((cell.x, cell.y), result.origin).round(1).tolist()
            point = {"type": "Point", "coordinates": place}
            told = {"probability": cell.probability}
            features.append(feature(point, DOUBTFUL, YELLOW, measurements=told))
    for exclusion in result.exclusions:
        shape = polygon(*(np.subtract(ring, result.origin) for ring in exclusion.rings))
        features.append(feature(shape, IGNORED, GREY, name=exclusion.cause))
    if spot := result.hotspot:
        parts = [polygon(np.subtract(ring, result.origin)) for ring in spot.outlines]
        counted = {"count": spot.count, "area_mm2": spot.area_mm2}
        features.append(feature(join_polygons(parts), "hotspot", ORANGE, measurements=counted))
    return collection(features, result.model)


def as_midog(result: Detections, rejected: Sequence[Point]) -> dict[str, Any]:
    """Returns MIDOG's output, in millimetres. Its average precision needs the rejected too."""
    classes: dict[str, Sequence[Point]] = {
        "mitotic figure": result.detections,
        "non-mitotic figure": rejected,
    }
    points = [
        {
            "name": name,
            "point": [round(px * result.mpp / 1000, 6) for px in (found.x, found.y)] + [0],
            "probability": found.probability,
        }
        for name, cells in classes.items()
        for found in cells
    ]
    return {"type": "Multiple points", "points": points, "version": {"major": 1, "minor": 0}}


def summary_row(result: Detections) -> dict[str, Any]:
    row = result.model_dump(include=set(COLUMNS)) | {"notes": " ".join(result.notes)}
    if spot := result.hotspot:
        row |= {"hotspot_count": spot.count, "hotspot_mm2": spot.area_mm2}
    if result.score_range:  # a spreadsheet would take "1-2" for a date
        row["score_range"] = " to ".join(map(str, dict.fromkeys(result.score_range)))
    return row
