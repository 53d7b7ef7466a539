"""ImageJ's ROIs: one in a .roi file, or the ROI Manager's set in a .zip."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.formats.document import Document, Listing
from mitoray.io.marks import Annotation, Mark, NotAnnotationsError, describe, name_parse_errors

LARGEST_ROI_BYTES = 2**24


def read_rois(document: Document) -> Listing:
    from roifile import ImagejRoi

    path = document.path
    document.require("imagej")
    try:
        with name_parse_errors(path, "as ImageJ's ROIs"):
            rois = [ImagejRoi.frombytes(content) for content in _list_contents(document)]
            found = [mark for roi in rois for mark in _read_roi(roi)]
    except (EOFError, OSError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise MitorayError(f"{path}: cannot be unpacked ({error}). Save it again.") from None
    if not rois:
        raise NotAnnotationsError(f"{path}: holds no ROI of ImageJ. Unpack it, or remove it.")
    return {None: Annotation(path, tuple(found))}


def _list_contents(document: Document) -> Iterator[bytes]:
    if document.suffix == ".roi":
        yield document.content
        return
    archive = zipfile.ZipFile(io.BytesIO(document.content))
    for entry in archive.infolist():
        if entry.filename.lower().endswith(".roi") and not entry.filename.startswith("__MACOSX"):
            yield archive.open(entry).read(LARGEST_ROI_BYTES)


def _read_roi(roi: Any) -> list[Mark]:
    if roi.subtype.name in ("TEXT", "IMAGE"):
        return []
    properties = {
        "name": roi.name,
        "group": roi.group,
        "color": (roi.stroke_color or b"").hex(),
        "slice": roi.position or roi.z_position,
    }
    if roi.roitype.name != "POINT":
        return describe([_read_shape(roi)], properties)
    points = marks.points(roi.coordinates())
    counters = np.zeros(len(points), int) if roi.counters is None else roi.counters
    pairs = zip(points, counters, strict=True)
    return [describe([point], properties | {"counter": counter})[0] for point, counter in pairs]


def _read_shape(roi: Any) -> Mark:
    if roi.roitype.name in ("LINE", "FREELINE", "POLYLINE", "ANGLE"):
        return marks.line(roi.coordinates())
    if roi.roitype.name == "OVAL":
        return marks.ellipse([roi.left, roi.top, roi.right, roi.bottom])
    first, *others = (marks.polygon(ring).shape for ring in roi.coordinates(multi=True))
    return marks.area([reduce(lambda shape, ring: shape ^ ring, others, first)])
