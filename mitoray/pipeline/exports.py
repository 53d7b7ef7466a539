"""A result in other tools' formats."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mitoray.data.formats.geojson import collection, feature, polygon
from mitoray.pipeline.results import Detections

GREEN, ORANGE = (0, 200, 120), (255, 140, 0)
SUMMARY_COLUMNS = (
    "image", "name", "count", "tissue_mm2", "density_per_mm2", "hotspot_count", "hotspot_mm2",
    "mitotic_score", "mpp", "model", "notes", "error",
)  # fmt: skip


def as_csv(result: Detections) -> str:
    return "x,y,probability\n" + "".join(
        f"{d.x},{d.y},{d.probability}\n" for d in result.detections
    )


def as_geojson(result: Detections) -> dict[str, Any]:
    """Counted from the origin, as QuPath counts."""
    features = [
        feature(
            polygon(np.subtract(found.outline, result.origin)),
            "mitosis",
            GREEN,
            measurements={"probability": found.probability},
        )
        for found in result.detections
    ]
    if spot := result.hotspot:
        steps = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (spot.width, spot.height)
        corners = steps + np.subtract((spot.x, spot.y), result.origin)
        counted = {"count": spot.count, "area_mm2": spot.area_mm2}
        features.append(feature(polygon(corners), "hotspot", ORANGE, measurements=counted))
    return collection(features, result.model)


def as_midog(result: Detections) -> dict[str, Any]:
    """In millimetres."""
    points = [
        {
            "name": "mitotic figure",
            "point": [round(px * result.mpp / 1000, 6) for px in (found.x, found.y)] + [0],
            "probability": found.probability,
        }
        for found in result.detections
    ]
    return {"type": "Multiple points", "points": points, "version": {"major": 1, "minor": 0}}


def summary_row(result: Detections) -> dict[str, Any]:
    row = result.model_dump(include=set(SUMMARY_COLUMNS)) | {"notes": " ".join(result.notes)}
    if spot := result.hotspot:
        row |= {"hotspot_count": spot.count, "hotspot_mm2": spot.area_mm2}
    return row


def as_table(rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    table = csv.DictWriter(text, SUMMARY_COLUMNS, lineterminator="\n")
    table.writeheader()
    table.writerows({name: _inert(cell) for name, cell in row.items()} for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in set("=+-@") else cell
