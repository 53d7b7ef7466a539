"""LabelMe's JSON."""

import math
from collections import defaultdict
from typing import Any

from mitoray.io import marks
from mitoray.io.formats.document import Document, Listing
from mitoray.io.formats.geojson import flatten
from mitoray.io.marks import Annotation, Mark, describe, name_parse_errors, read_size

_STRUCTURE = ("label", "points", "shape_type", "group_id", "mask")


def is_labelme(values: Any) -> bool:
    return isinstance(values, dict) and isinstance(values.get("shapes"), list)


def read_labelme(values: Any, document: Document) -> Listing:
    """Reads one image's shapes. Outlines with the same label and group are parts of one object."""
    document.require("labelme")
    objects = defaultdict(list)
    with name_parse_errors(document.path, "LabelMe JSON"):
        for index, shape in enumerate(values["shapes"]):
            properties = {name: value for name, value in shape.items() if name not in _STRUCTURE}
            for mark in describe(_read_shape(shape), flatten(properties)):
                is_part = mark.is_outline and shape.get("group_id") is not None
                objects[(mark.label, shape["group_id"]) if is_part else index].append(mark)
        found = []
        for key, parts in objects.items():
            if isinstance(key, tuple):
                whole = marks.area([part.shape for part in parts], parts[0].label)
                parts = describe([whole], parts[0].properties)
            found += parts
    size_px = read_size(values.get("imageWidth"), values.get("imageHeight"))
    return document.list_one(
        Annotation(document.path, tuple(found), size_px), values.get("imagePath")
    )


def _read_shape(shape: Any) -> list[Mark]:
    label, places = str(shape["label"]), shape["points"]
    match shape.get("shape_type") or "polygon":
        case "point" | "points":
            return marks.points(places, label)
        case "polygon" | "oriented_rectangle" | "rotation":
            return [marks.polygon(places, label)]
        case "rectangle" | "mask":
            return [marks.box(places, label)]
        case "circle":
            return [marks.circle(places[0], math.dist(*places), label)]
        case "line" | "linestrip":
            return [marks.line(places, label)]
        case other:
            raise ValueError(f"it has a shape of the unknown type '{other}'")
