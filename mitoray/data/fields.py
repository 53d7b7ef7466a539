"""From an image and its marks to fields: the whole image, or each of its annotated regions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mitoray.common.errors import MitorayError
from mitoray.common.progress import notice
from mitoray.data.formats.marks import Annotation, Mark
from mitoray.data.images import MAX_PATCH_UM
from mitoray.data.labels import Vocabulary
from mitoray.data.rasters import Raster
from mitoray.data.reading import FIELD
from mitoray.data.regions import Region, fields_of, polygons_of
from mitoray.geometry.points import as_points

SIZE_SLACK_PX = 2  # converters state sizes that are a pixel off
UNCLASSIFIED = "unclassified"


@dataclass(frozen=True)
class Field:
    """Its marks are in its own pixels."""

    marks: list[Mark]
    region: Region | None = None

    def places_um(self, mpp: float, vocabulary: Vocabulary) -> dict[str, Any]:
        """As a sample holds them."""
        points_um = as_points([(mark.x_px, mark.y_px) for mark in self.marks]) * mpp
        positive = np.array([vocabulary.is_positive(mark.label) for mark in self.marks], bool)
        drawn = (m for m, wanted in zip(self.marks, positive, strict=True) if wanted)
        parts = (part for mark in drawn if mark.is_outline for part in polygons_of(mark.shape))
        rings = (shapely.get_coordinates(part.exterior.simplify(0.25 / mpp)) for part in parts)
        return {
            "mitoses_um": points_um[positive],
            "lookalikes_um": points_um[~positive],
            "outlines_um": tuple(ring * mpp for ring in rings),
        }


def settled_labels(annotation: Annotation, vocabulary: Vocabulary) -> Annotation:
    """Marks without a label are mitoses, unless other cells of their image have one."""
    labels = {mark.label for mark in annotation.marks if not vocabulary.is_region(mark.label)}
    if None not in labels or len(labels) == 1:
        return annotation
    marks = (replace(mark, label=mark.label or UNCLASSIFIED) for mark in annotation.marks)
    return replace(annotation, marks=tuple(marks))


def annotated_fields(
    annotation: Annotation, raster: Raster, image: Path, vocabulary: Vocabulary, complete: bool
) -> Iterator[Field]:
    annotation = annotation.in_pixels(raster.size_px, raster.bounds_px[:2])
    marks = list(dict.fromkeys(annotation.marks))
    areas = [mark.shape for mark in marks if vocabulary.is_region(mark.label)]
    cells = [_drawn_in(mark, raster) for mark in marks if not vocabulary.is_region(mark.label)]
    _check_fit(annotation, cells, image, raster)
    if not areas and FIELD.admits(raster) and not raster.pyramid.scanned_px:
        yield Field(cells)
        return
    if not areas and not complete:
        raise MitorayError(
            f"{annotation.source}: does not say which part of the slide {image.name} was annotated."
            " Outline each such part, with the class 'region'; or, if every mitosis on the slide"
            " is marked, write 'complete: true' in dataset.yaml."
        )
    whole = shapely.union_all(areas) if areas else shapely.box(*raster.bounds_px)
    regions = list(fields_of(whole, raster))
    if not regions:
        raise MitorayError(
            f"{annotation.source}: its regions cover no part of {image.name}."
            " Draw them on that image, as rectangles or polygons."
        )
    xs, ys = as_points([(cell.x_px, cell.y_px) for cell in cells]).T
    free = np.ones(len(cells), bool)
    for region in regions:
        inside = free & shapely.intersects_xy(region.shape, xs, ys)
        free &= ~inside
        offset = np.negative(region.box_px[:2])
        yield Field([cells[index].moved(1, offset) for index in np.flatnonzero(inside)], region)
    if free.any():
        notice(f"{annotation.source}: left out {free.sum()} marks that lie in no region.")


def _drawn_in(mark: Mark, raster: Raster) -> Mark:
    """A box around a cell on the edge may have its centre outside, as two of MIDOG++'s do."""
    width, height = raster.size_px
    x, y = min(max(mark.x_px, 0), width), min(max(mark.y_px, 0), height)
    outside = (x, y) != (mark.x_px, mark.y_px)
    return (
        replace(mark, x_px=x, y_px=y)
        if outside and shapely.intersects_xy(mark.shape, x, y)
        else mark
    )


def _check_fit(annotation: Annotation, cells: list[Mark], image: Path, raster: Raster) -> None:
    width, height = size_px = raster.size_px
    if annotation.marks and raster.pyramid.rotated:
        raise MitorayError(
            f"{image}: has an EXIF rotation, which some annotation tools apply and others ignore."
            " Save it without one, the way round that it was annotated."
        )
    if np.abs(np.subtract(annotation.size_px or size_px, size_px)).max() > SIZE_SLACK_PX:
        raise MitorayError(
            f"{annotation.source}: was drawn on an image of {annotation.size_px} px, but"
            f" {image.name} has {size_px}. Use the image that was annotated."
        )
    for mark in cells:
        place = f"({mark.x_px:g}, {mark.y_px:g})"
        if not (0 <= mark.x_px <= width and 0 <= mark.y_px <= height):
            raise MitorayError(
                f"{annotation.source}: the point {place} lies outside {image.name}"
                f" ({width} x {height} px). Give x and y in that image's pixels."
            )
        left, top, right, bottom = mark.shape.bounds if mark.shape else (0, 0, 0, 0)
        if (side_um := max(right - left, bottom - top) * raster.mpp) > MAX_PATCH_UM:
            raise MitorayError(
                f"{annotation.source}: the shape at {place} is {side_um:.0f} µm wide, so is not one"
                " cell. If all the mitoses in it are marked, class it as 'region'; else delete it."
            )
