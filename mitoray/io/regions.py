"""Parts of a slide: the region of interest, and the regions that were annotated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.io.annotations import read_json
from mitoray.io.images import Box, Image, Raster
from mitoray.io.json_formats import read_geojson
from mitoray.io.marks import is_left_out
from mitoray.io.other_formats import read_xml

LONGEST_FIELD_UM = 2000


@dataclass(frozen=True)
class Region:
    """A field within a slide: its box, and in WKT the annotated part, in the slide's pixels."""

    box_px: Box
    outline: str

    @property
    def shape(self) -> Any:
        return shapely.from_wkt(self.outline)

    def read(self, raster: Raster) -> Image:
        """Reads the region's box, and blanks what lies outside the annotated outline."""
        image = raster.cut(self.box_px)
        shape = self.shape
        if shape.area > 0.9999 * shape.envelope.area:
            return image
        inside = rasterise(shape, np.array(self.box_px[:2]), 1, image.pixels.shape[:2])
        return Image(np.where(inside[..., None], image.pixels, np.uint8(255)), image.mpp)


def rasterise(shape: Any, origin: np.ndarray, cell: Any, cells: tuple[int, ...]) -> np.ndarray:
    """Returns a mask of the cells of a grid that lie in `shape`."""
    mask = np.zeros(cells, np.uint8)
    for part in list_polygons(shape):
        rings = (
            (shapely.get_coordinates(r) - origin) / cell - 0.5 for r in shapely.get_rings(part)
        )
        cv2.fillPoly(mask, [np.rint(ring * 16).astype(np.int32) for ring in rings], 1, shift=4)
    return mask.view(bool)


def list_polygons(shape: Any) -> list[Any]:
    return [part for part in shapely.get_parts(shapely.get_parts(shape)) if part.area > 0]


def cut_regions(shape: Any, raster: Raster) -> Iterator[Region]:
    """Cuts annotated areas, given in pixels, into fields that fit in memory."""
    for part in list_polygons(shape & shapely.box(*raster.bounds_px)):
        left, top, right, bottom = part.bounds
        xs, ys = (
            np.linspace(low, high, 1 + math.ceil((high - low) * raster.mpp / LONGEST_FIELD_UM))
            for low, high in ((left, right), (top, bottom))
        )
        for x0, x1 in zip(xs.round(), xs[1:].round(), strict=False):
            for y0, y1 in zip(ys.round(), ys[1:].round(), strict=False):
                piece = shapely.multipolygons(list_polygons(part & shapely.box(x0, y0, x1, y1)))
                if piece is not None and piece.area >= 1:
                    yield Region((int(x0), int(y0), int(x1), int(y1)), piece.wkt)


ROI_SUFFIXES = (".geojson", ".json", ".xml")


def read_roi(path: Path, raster: Raster) -> Any:
    """Reads a file's areas, less those classed as left out, as one shape in micrometres."""
    if not path.is_file():
        raise MitorayError(f"{path}: no such file. Check the path of the region.")
    read = read_xml(path) if path.suffix.lower() == ".xml" else read_geojson(read_json(path), path)
    marks = read.in_pixels(raster.size_px, raster.bounds_px[:2]).marks
    wanted, unwanted = (
        shapely.union_all([m.shape for m in marks if is_left_out(m.label) == out])
        for out in (False, True)
    )
    whole = shapely.box(*raster.bounds_px)
    if wanted.area == 0 and unwanted.area > 0:
        wanted = whole
    parts = list_polygons(shapely.difference(wanted & whole, unwanted))
    if not parts:
        raise MitorayError(
            f"{path}: outlines no part of the image ({raster.size_px[0]} x {raster.size_px[1]} px)."
            " Draw a polygon or a rectangle on that image, in QuPath or ASAP."
        )
    return shapely.transform(shapely.multipolygons(parts), lambda points: points * raster.mpp)
