"""A result as files, in our own and other tools' formats."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mitoray.data.formats.geojson import collection, feature, polygon
from mitoray.data.listing import OVERVIEW_SUFFIX
from mitoray.pipeline.results import Detections, Findings, Point
from mitoray.pipeline.summary import COLUMNS

GREEN, ORANGE = (0, 200, 120), (255, 140, 0)
SUMMARY_NAME = "summary"


def file_names(name: str) -> list[str]:
    """Every file that an image of this name may get. Its JSON is written last."""
    plain = [f"{name}{suffix}" for suffix in (".csv", ".geojson", OVERVIEW_SUFFIX)]
    return [*plain, f"midog/{name}.json", f"{name}.json"]


def result_files(name: str, image: str, findings: Findings) -> dict[str, bytes]:
    """Returns the content of each of an image's files."""
    result = findings.result
    values = {"image": image, **result.model_dump(exclude={"detections"})}
    contents = (
        as_csv(result).encode(),
        json.dumps(as_geojson(result)).encode(),
        findings.overview,
        json.dumps(as_midog(result, findings.rejected)).encode(),
        json.dumps(values, indent=1).encode(),
    )
    return {
        file: content for file, content in zip(file_names(name), contents, strict=True) if content
    }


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


def as_midog(result: Detections, rejected: Sequence[Point]) -> dict[str, Any]:
    """In millimetres. The challenges' average precision needs the rejected candidates too."""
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
    return row
