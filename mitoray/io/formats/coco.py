"""COCO JSON, with its MIDOG dialect."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.formats.document import Document, Listing
from mitoray.io.formats.geojson import flatten
from mitoray.io.marks import Annotation, Mark, describe, name_parse_errors, read_size

WIDEST_BOX_PX = 400
_STRUCTURE = ("image_id", "category_id", "bbox", "segmentation", "keypoints", "labels")
"""MIDOG's `labels` are the single votes behind the category."""


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def read_coco(values: Any, document: Document) -> Listing:
    """Reads annotations by file name. An image that MIDOG lists but did not label gets None."""
    document.require("coco", "midog")
    path, dialect = document.path, document.settings.format
    with name_parse_errors(path, "COCO JSON"):
        corners = dialect == "midog" if dialect else _has_corners(values, path)
        labels = {kind["id"]: str(kind["name"]) for kind in values["categories"]}
        found = defaultdict[Any, list[Mark]](list)
        for item in values["annotations"]:
            properties = {name: value for name, value in item.items() if name not in _STRUCTURE}
            mark = _mark(item, labels[item["category_id"]], corners)
            found[item["image_id"]] += describe([mark], flatten(properties))
        listing: Listing = {}
        for image in values["images"]:
            own = found.pop(image["id"], [])
            name = str(image["file_name"])
            size_px = read_size(image.get("width"), image.get("height"))
            if name in listing:
                raise ValueError(f"it lists '{name}' twice")
            is_labelled = own or not corners
            listing[name] = (
                Annotation(path, tuple(own), size_px, unit=None) if is_labelled else None
            )
        if found:
            raise ValueError(f"no image has the id {next(iter(found))!r}")
    return listing


def _has_corners(values: Any, path: Path) -> bool:
    """Tells whether `bbox` holds two corners, as in MIDOG, in place of a corner and a size."""
    items = values["annotations"]
    boxes = np.array([item["bbox"] for item in items], float).reshape(len(items), 4)
    if not len(boxes) or not (boxes[:, 2:] > boxes[:, :2]).all():
        return False
    if "midog" in str(values.get("info")).lower() or boxes[:, 2:].max() > WIDEST_BOX_PX:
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
