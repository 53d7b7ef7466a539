"""The annotated regions of a slide, and shapes as masks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely

from mitoray.io.images import Box, Image, Raster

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
