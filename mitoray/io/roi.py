"""A region of interest: the outlines in a file whose classes count, less those cut out of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from mitoray.errors import MitorayError, UsageError
from mitoray.io.classing import Classer
from mitoray.io.folder_settings import FolderSettings
from mitoray.io.formats.registry import read_single
from mitoray.io.images import Raster
from mitoray.io.labels import REGION, UNCLASSIFIED, Vocabulary, is_left_out, normalise_label
from mitoray.io.marks import Mark
from mitoray.io.placing import check_units, is_area, place_marks
from mitoray.io.regions import list_polygons

_TUMOUR = {"tumor", "tumour", "metastases", "0", "1"}
_CUT_OUT = {"normal", "2"}
"""In CAMELYON's files, the groups _0, _1 and metastases are tumour, and these lie inside it."""

_NO_TUMOUR = {"necrosis", "stroma", "normal", "fat", "immunecells", "artefact", "artifact", "other"}


def read_roi(path: Path, raster: Raster, classes: Sequence[str] = ()) -> Any:
    """Reads the areas of the given classes, or of the only one, as a shape in micrometres."""
    if not path.is_file():
        raise MitorayError(f"{path}: no such file. Check the path of the region.")
    areas = _read_areas(path, raster)
    left_out = [area.shape for area in areas if is_left_out(area.label)]
    areas = [area for area in areas if not is_left_out(area.label)]
    whole = shapely.box(*raster.bounds_px)
    wanted = _choose_classes(areas, classes, path)
    shape = whole if left_out and not areas else shapely.Polygon()
    for area in sorted(areas, key=lambda own: -own.shape.area):  # the inner shape decides
        shape = shape | area.shape if _name(area) in wanted else shape - area.shape
    parts = list_polygons(shapely.difference(shape & whole, shapely.union_all(left_out)))
    if not parts:
        raise MitorayError(
            f"{path}: outlines no part of the image ({raster.size_px[0]} x {raster.size_px[1]} px)."
            " Draw a polygon or a rectangle on that image, in QuPath or ASAP."
        )
    return shapely.transform(shapely.multipolygons(parts), lambda points: points * raster.mpp)


def _read_areas(path: Path, raster: Raster) -> list[Mark]:
    """Returns a file's outlines with their classes, but for those of cells."""
    annotation = place_marks(read_single(path, FolderSettings()), raster, "the image")
    check_units([replace(annotation, marks=annotation.marks[:1], may_be_um=False)])
    vocabulary = Vocabulary()
    outlines = tuple(mark for mark in annotation.marks if mark.shape and mark.shape.area)
    classer = Classer(vocabulary, [replace(annotation, marks=outlines)])

    def is_cell(mark: Mark) -> bool:
        is_detected = mark.properties.get("objectType") in ("detection", "cell")
        is_marked = normalise_label(mark.label or "") in vocabulary.positive | vocabulary.negative
        return (is_detected or is_marked) and not is_area(mark, raster.mpp)

    return [mark for mark in map(classer.label, outlines) if not is_cell(mark)]


def _name(area: Mark) -> str:
    return normalise_label(area.label or UNCLASSIFIED)


def _choose_classes(areas: Sequence[Mark], classes: Sequence[str], path: Path) -> set[str]:
    labels = {_name(area): area.label or UNCLASSIFIED for area in areas}
    listed = ", ".join(f"'{label}'" for label in labels.values())
    if classes:
        wanted = set(map(normalise_label, classes))
        if areas and wanted.isdisjoint(labels):
            raise UsageError(
                f"{path}: has no outline of the class '{classes[0]}', only of {listed}. Give one of"
                " those as --roi-class."
            )
        return wanted
    is_camelyon = path.suffix.lower() == ".xml" and labels.keys() <= _TUMOUR | _CUT_OUT
    if (
        is_camelyon
        and not all(label.isdecimal() for label in labels.values())
        and labels.keys() & _TUMOUR
    ):
        return _TUMOUR
    kinds = {name.replace("tumour", "tumor") for name in labels}
    are_regions = kinds <= set(map(normalise_label, REGION)) - {"hotspot"}
    if (len(kinds) > 1 and not are_regions) or kinds & (_NO_TUMOUR | {"2"}):
        raise UsageError(
            f"{path}: has outlines of {listed}. Name each class that counts with --roi-class"
            " (in Python, roi_classes); outlines of other classes are cut out of those."
        )
    return set(labels)
