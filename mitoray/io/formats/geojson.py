"""GeoJSON as QuPath writes and reads it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mitoray.io import marks
from mitoray.io.formats.document import Document, Listing
from mitoray.io.marks import Annotation, Mark, NotAnnotationsError, describe, name_parse_errors

_STRUCTURE = ("type", "id", "geometry", "nucleusGeometry", "bbox", "properties", "childObjects")


def read_geojson(values: Any, document: Document) -> Listing:
    """Reads a person's marks. A model's detections are refused."""
    document.require("geojson")
    annotation = read_features(values, document)
    with name_parse_errors(document.path, "GeoJSON"):
        is_models = "mitoray" in values or any(map(_is_unreviewed, _list_features(values)))
    if is_models:
        raise NotAnnotationsError(
            f"{document.path}: holds a model's detections, not annotations. Correct them in QuPath,"
            " and export them from there."
        )
    return {None: annotation}


def read_features(values: Any, document: Document) -> Annotation:
    """Reads a FeatureCollection, a bare array or one Feature, with all objects nested in them."""
    found = []
    with name_parse_errors(document.path, "GeoJSON"):
        for one in _list_features(values):
            if not isinstance(one, dict) or "geometry" not in one:
                raise NotAnnotationsError(
                    f"{document.path}: is not GeoJSON, COCO or LabelMe. Export the marks as one of"
                    " those, or as CSV."
                )
            if one["geometry"] is not None:
                found += _read_feature(one)
    return Annotation(document.path, tuple(found), unit=None, origin="bounds")


def _list_features(values: Any) -> Iterator[Any]:
    if isinstance(values, list):
        for value in values:
            yield from _list_features(value)
    elif isinstance(values, dict) and "features" in values:
        yield from _list_features(values["features"])
    else:
        yield values
        for holder in (values, values.get("properties") or {}) if isinstance(values, dict) else ():
            yield from _list_features(holder.get("childObjects") or [])


def _is_unreviewed(feature: dict[str, Any]) -> bool:
    """Tells whether a detection never passed through QuPath, which gives each object an id."""
    measurements = (feature.get("properties") or {}).get("measurements") or ()
    return "id" not in feature and "probability" in measurements


def _read_feature(one: dict[str, Any]) -> list[Mark]:
    foreign = {name: value for name, value in one.items() if name not in _STRUCTURE}
    properties = foreign | (one.get("properties") or {})
    label = _read_class(properties.pop("classification", None))
    measurements = properties.pop("measurements", None)
    if isinstance(measurements, dict):
        properties |= {name: n for name, n in measurements.items() if "mito" in name.casefold()}
    properties.pop("childObjects", None)
    return describe(_read_geometry(one["geometry"], label), flatten(properties))


def _read_class(kind: Any) -> str | None:
    if isinstance(kind, str) and kind.lstrip().startswith("{"):  # as GeoPandas saves it again
        kind = json.loads(kind.replace("'", '"') if '"' not in kind else kind)
    if isinstance(kind, dict):
        kind = kind.get("name") or kind["names"]
    if isinstance(kind, list):
        return ": ".join(kind) or None
    return None if kind in (None, "") else str(kind)


def flatten(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Lifts the values of nested objects to the top: `a: {b: 1}` becomes `a.b: 1`."""
    flat: dict[str, Any] = {}
    for name, value in properties.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": own for inner, own in flatten(value).items()}
        else:
            flat[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return flat


def _read_geometry(geometry: Any, label: str | None) -> list[Mark]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return [mark for part in geometry["geometries"] for mark in _read_geometry(part, label)]
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    if kind in ("Point", "MultiPoint"):
        return marks.points(_drop_height(parts), label) if parts else []
    if kind in ("Polygon", "MultiPolygon"):
        pieces = (
            marks.polygon(_drop_height(ring), label, map(_drop_height, holes))
            for ring, *holes in parts
        )
        return [marks.area([piece.shape for piece in pieces], label)]
    if kind in ("LineString", "MultiLineString"):
        return [marks.line(_drop_height(part), label) for part in parts]
    raise ValueError(f"a {kind} is neither a point nor an outline")


def _drop_height(positions: Any) -> list[tuple[float, float]]:
    return [(float(x), float(y)) for x, y, *_ in positions]


def polygon(*rings: np.ndarray) -> dict[str, Any]:
    """Returns the geometry of an outline, and of any holes in it."""
    corners = (np.round(ring, 1).tolist() for ring in rings)
    return {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in corners]}


def join_polygons(polygons: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    if len(polygons) == 1:
        return polygons[0]
    return {"type": "MultiPolygon", "coordinates": [own["coordinates"] for own in polygons]}


def feature(
    geometry: Mapping[str, Any], label: str, colour: tuple[int, int, int], **properties: object
) -> dict[str, Any]:
    kind = {"objectType": "annotation", "classification": {"name": label, "color": colour}}
    return {"type": "Feature", "geometry": geometry, "properties": kind | properties}


def collection(features: Iterable[Mapping[str, Any]], model: str) -> dict[str, Any]:
    """Wraps features, with a member that marks them as unreviewed until QuPath drops it."""
    return {"type": "FeatureCollection", "features": list(features), "mitoray": {"model": model}}
