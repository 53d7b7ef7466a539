"""GeoJSON as QuPath writes and reads it, and COCO JSON with its MIDOG dialect."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.marks import Annotation, Mark, NotAnnotationsError, Vocabulary, name_parse_errors


def read_geojson(document: Any, path: Path) -> Annotation:
    """Reads a person's marks. A model's detections are refused."""
    features = _list_features(document, path)
    with name_parse_errors(path, "GeoJSON"):
        is_models = "mitoray" in document or any(map(_is_unreviewed, features))
    if is_models:
        raise NotAnnotationsError(
            f"{path}: holds a model's detections, not annotations. Correct them in QuPath,"
            " and export them from there."
        )
    return Annotation(path, tuple(read_features(document, path)), from_bounds=True)


def read_features(document: Any, path: Path) -> list[Mark]:
    """Reads the marks of a FeatureCollection, a bare array or one Feature."""
    features = _list_features(document, path)
    with name_parse_errors(path, "GeoJSON"):
        return [mark for one in features for mark in _marks(one["geometry"], _label(one))]


def _list_features(document: Any, path: Path) -> list[dict[str, Any]]:
    features = document.get("features", [document]) if isinstance(document, dict) else document
    if not isinstance(features, list) or not all(
        isinstance(feature, dict) and "geometry" in feature for feature in features
    ):
        raise NotAnnotationsError(
            f"{path}: is neither GeoJSON nor COCO. In QuPath, export the objects as GeoJSON."
        )
    return features


def _is_unreviewed(feature: dict[str, Any]) -> bool:
    """Tells whether a detection never passed through QuPath, which gives each object an id."""
    measurements = (feature.get("properties") or {}).get("measurements") or ()
    return "id" not in feature and "probability" in measurements


def _label(feature: dict[str, Any]) -> str | None:
    """Returns a feature's class, or else its name if that is a usual word for a class."""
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
        return marks.points(_drop_height(parts), label) if parts else []
    if kind in ("Polygon", "MultiPolygon"):
        pieces = (
            marks.polygon(_drop_height(ring), label, map(_drop_height, holes))
            for ring, *holes in parts
        )
        return [marks.area([piece.shape for piece in pieces], label)]
    if kind == "LineString" and label is None:  # a ruler
        return []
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


WIDEST_BOX_PX = 400


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def read_coco(document: Any, path: Path, dialect: str | None) -> dict[str, Annotation | None]:
    """Reads annotations by file name. An image that MIDOG lists but did not label gets None."""
    with name_parse_errors(path, "COCO JSON"):
        items = document["annotations"]
        corners = dialect == "midog" if dialect else _has_corners(document, path)
        labels = {kind["id"]: str(kind["name"]) for kind in document["categories"]}
        found = defaultdict(list)
        for item in items:
            found[item["image_id"]].append(_mark(item, labels[item["category_id"]], corners))
        annotations: dict[str, Annotation | None] = {}
        for image in document["images"]:
            own = found.pop(image["id"], [])
            name = str(image["file_name"])
            size_px = int(image.get("width") or 0), int(image.get("height") or 0)
            annotation = Annotation(path, tuple(own), size_px if all(size_px) else None)
            if name in annotations:
                raise ValueError(f"it lists '{name}' twice")
            annotations[name] = annotation if own or not corners else None
        if found:
            raise ValueError(f"no image has the id {next(iter(found))!r}")
    return annotations


def _has_corners(document: Any, path: Path) -> bool:
    """Tells whether `bbox` holds two corners, as in MIDOG, in place of a corner and a size."""
    items = document["annotations"]
    boxes = np.array([item["bbox"] for item in items], float).reshape(len(items), 4)
    if not len(boxes) or not (boxes[:, 2:] > boxes[:, :2]).all():
        return False
    if "midog" in str(document.get("info")).lower() or boxes[:, 2:].max() > WIDEST_BOX_PX:
        return True
    if np.allclose([item.get("area", 0) for item in items], boxes[:, 2:].prod(axis=1), 0.02):
        return False
    raise MitorayError(
        f"{path}: its boxes could be x, y, width and height, or two corners."
        " Write 'format: coco' or 'format: midog' in dataset.yaml."
    )


def _mark(item: Any, label: str, corners: bool) -> Mark:
    rings = item.get("segmentation")
    if isinstance(rings, list) and rings and all(rings):
        return marks.area([marks.polygon(ring, label).shape for ring in rings], label)
    x, y, third, fourth = map(float, item["bbox"])
    return marks.box([x, y, third, fourth] if corners else [x, y, x + third, y + fourth], label)
