"""COCO JSON, and the MIDOG challenges' dialect of it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.common.errors import MitorayError
from mitoray.data.formats import marks
from mitoray.data.formats.marks import Annotation, Mark, parsing

WIDEST_BOX_PX = 400


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def read_coco(document: Any, path: Path, dialect: str | None) -> dict[str, Annotation | None]:
    """By file name. None is for an image that MIDOG lists but did not label."""
    with parsing(path, "COCO JSON"):
        items = document["annotations"]
        corners = dialect == "midog" if dialect else _has_corners(document, path)
        labels = {kind["id"]: str(kind["name"]) for kind in document["categories"]}
        found = defaultdict(list)
        for item in items:
            found[item["image_id"]].append(_mark(item, labels[item["category_id"]], corners))
        annotations: dict[str, Annotation | None] = {}
        for image in document["images"]:
            own, name = found.pop(image["id"], []), str(image["file_name"])
            size_px = int(image.get("width") or 0), int(image.get("height") or 0)
            annotation = Annotation(path, tuple(own), size_px if all(size_px) else None)
            if name in annotations:
                raise ValueError(f"it lists '{name}' twice")
            annotations[name] = annotation if own or not corners else None
        for stray in found:
            raise ValueError(f"no image has the id {stray!r}")
    return annotations


def _has_corners(document: Any, path: Path) -> bool:
    """Whether `bbox` holds two corners, as in MIDOG, in place of a corner and a size."""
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
