"""GeoJSON, as QuPath writes and reads it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.data.formats import marks
from mitoray.data.formats.marks import Annotation, Mark, NotAnnotationsError, parsing
from mitoray.data.labels import Vocabulary


def read_geojson(document: Any, path: Path) -> Annotation:
    """`document` is a FeatureCollection, a bare array or one Feature."""
    features = document.get("features", [document]) if isinstance(document, dict) else document
    if not isinstance(features, list) or not all(
        isinstance(feature, dict) and "geometry" in feature for feature in features
    ):
        raise NotAnnotationsError(
            f"{path}: is neither GeoJSON nor COCO. In QuPath, export the objects as GeoJSON."
        )
    with parsing(path, "GeoJSON"):
        if "mitoray" in document or any(map(_is_unreviewed, features)):
            raise NotAnnotationsError(
                f"{path}: holds a model's detections, not annotations. Correct them in QuPath,"
                " and export them from there."
            )
        found = [mark for one in features for mark in _marks(one["geometry"], _label(one))]
    return Annotation(path, tuple(found), from_bounds=True)


def _is_unreviewed(feature: dict[str, Any]) -> bool:
    """QuPath gives every object that it exports an id."""
    measurements = (feature.get("properties") or {}).get("measurements") or ()
    return "id" not in feature and "probability" in measurements


def _label(feature: dict[str, Any]) -> str | None:
    """The class; or else the object's name, if that is a usual word for a class."""
    properties = feature.get("properties") or {}
    if kind := properties.get("classification"):
        return kind if isinstance(kind, str) else str(kind.get("name") or ": ".join(kind["names"]))
    name = str(properties.get("name"))
    return name if Vocabulary(None, None).knows(name) else None


def _marks(geometry: Any, label: str | None) -> list[Mark]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [mark for part in geometry["geometries"] for mark in _marks(part, label)]
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    if kind in ("Point", "MultiPoint"):
        return marks.points(_planar(parts), label) if parts else []
    if kind in ("Polygon", "MultiPolygon"):
        pieces = (
            marks.polygon(_planar(ring), label, map(_planar, holes)) for ring, *holes in parts
        )
        return [marks.area([piece.shape for piece in pieces], label)]
    if kind == "LineString" and label is None:  # a ruler
        return []
    raise ValueError(f"a {kind} is neither a point nor an outline")


def _planar(positions: Any) -> list[tuple[float, float]]:
    return [(float(x), float(y)) for x, y, *_ in positions]


def polygon(corners: np.ndarray) -> dict[str, Any]:
    ring = np.round(corners, 1).tolist()
    return {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}


def feature(
    geometry: Mapping[str, Any], label: str, colour: tuple[int, int, int], **properties: object
) -> dict[str, Any]:
    kind = {"objectType": "annotation", "classification": {"name": label, "color": colour}}
    return {"type": "Feature", "geometry": geometry, "properties": kind | properties}


def collection(features: Iterable[Mapping[str, Any]], model: str) -> dict[str, Any]:
    """The extra member, which QuPath does not export again, marks the file as not yet reviewed."""
    return {"type": "FeatureCollection", "features": list(features), "mitoray": {"model": model}}
