"""Cuts a marked image into fields: the whole of it, or its annotated regions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from mitoray.data.labelling import Marked
from mitoray.errors import MitorayError
from mitoray.geometry import as_points
from mitoray.io.classing import advise
from mitoray.io.images import Raster
from mitoray.io.labels import is_left_out
from mitoray.io.marks import Mark
from mitoray.io.reading import FIELD
from mitoray.io.regions import Region, cut_regions
from mitoray.progress import log


@dataclass(frozen=True)
class MarkedPart:
    """An image, or a region of it, with its marks in its own pixels."""

    marks: list[Mark]
    region: Region | None = None


def split_into_fields(
    marked: Marked, raster: Raster, image: Path, complete: bool
) -> Iterator[MarkedPart]:
    """Yields the whole image, or each of its annotated regions."""
    areas = [mark.shape for mark in marked.regions if not is_left_out(mark.label)]
    holes = shapely.union_all([mark.shape for mark in marked.regions if is_left_out(mark.label)])
    cells = [_clamp_to_image(mark, raster) for mark in marked.cells]
    _check_inside(marked, cells, image, raster)
    is_field = FIELD.admits(raster) and not raster.pyramid.scanned_px
    if is_field and not marked.regions:
        yield MarkedPart(cells)
        return
    if not (areas or complete or is_field):
        drawn = set(marked.outlines) - {"no class"}
        listing = f" (for those that it has, {advise('regions', drawn)} in dataset.yaml)"
        raise MitorayError(
            f"{marked.source}: does not say which part of the slide {image.name} was annotated."
            f" Outline each such part, with the class 'region'{listing * bool(drawn)}; or, if every"
            " mitosis on the slide is marked, write 'complete: true' in dataset.yaml."
        )
    whole = shapely.union_all(areas) if areas else shapely.box(*raster.bounds_px)
    regions = list(cut_regions(whole - holes if holes.area else whole, raster))
    if not regions:
        raise MitorayError(
            f"{marked.source}: its regions cover no part of {image.name}."
            " Draw them on that image, as rectangles or polygons."
        )
    xs, ys = as_points([(cell.x_px, cell.y_px) for cell in cells]).T
    free = np.ones(len(cells), bool)
    for region in regions:
        inside = free & shapely.intersects_xy(region.shape, xs, ys)
        free &= ~inside
        offset = np.negative(region.box_px[:2])
        yield MarkedPart([cells[index].move(1, offset) for index in np.flatnonzero(inside)], region)
    if free.any():
        log.warning(f"{marked.source}: left out {free.sum()} marks that lie in no region.")


def _clamp_to_image(mark: Mark, raster: Raster) -> Mark:
    """Moves the centre of a box that overhangs the edge, as two of MIDOG++'s do, into the image."""
    width, height = raster.size_px
    x, y = min(max(mark.x_px, 0), width), min(max(mark.y_px, 0), height)
    outside = (x, y) != (mark.x_px, mark.y_px)
    return (
        replace(mark, x_px=x, y_px=y)
        if outside and shapely.intersects_xy(mark.shape, x, y)
        else mark
    )


def _check_inside(marked: Marked, cells: list[Mark], image: Path, raster: Raster) -> None:
    width, height = raster.size_px
    for mark in cells:
        if not (0 <= mark.x_px <= width and 0 <= mark.y_px <= height):
            raise MitorayError(
                f"{marked.source}: the point ({mark.x_px:g}, {mark.y_px:g}) lies outside"
                f" {image.name} ({width} x {height} px). Give x and y in that image's pixels, or"
                " their 'unit' in dataset.yaml."
            )
