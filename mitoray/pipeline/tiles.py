"""Which tiles of an image or slide are worth reading."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from mitoray.data.images import Image
from mitoray.data.rasters import Raster
from mitoray.data.tissue import CELL_UM, FAINTEST_GLASS, is_tissue
from mitoray.geometry.tiling import spans
from mitoray.segment.candidates import TILE_PX
from mitoray.segment.settings import SegmenterShape

MOST_COARSE_PIXELS = 40e6


@dataclass(frozen=True)
class Tile:
    """It reads between the corners `read_um`, and answers for `core_um`, or for `roi` in that."""

    read_um: np.ndarray
    core_um: np.ndarray
    roi: Any = None


def coarse_view(raster: Raster) -> Image | None:
    """The whole slide from a high level of its pyramid, if it has one."""
    for level in raster.level_for(CELL_UM), raster.pyramid.levels[-1]:
        mpp = float(raster.pixel_um(level).mean())
        if mpp > 3 * raster.mpp and raster.area_mm2 * 1e6 / mpp**2 <= MOST_COARSE_PIXELS:
            return raster.region(raster.bounds_um, mpp)[0].at(max(mpp, CELL_UM))
    return None


def plan_tiles(
    raster: Raster, shape: SegmenterShape, reach_um: float, coarse: Image | None, roi: Any
) -> list[Tile]:
    """Each sees `reach_um` past its core. Those of bare glass, or outside `roi`, are left out."""
    corner_um, extent_um = raster.bounds_um[0], np.diff(raster.bounds_um, axis=0)[0]
    margin = max(shape.margin_px, -int(-reach_um / shape.mpp // shape.grid_px) * shape.grid_px)
    core = TILE_PX - shape.grid_px  # what rounding adds still fits in one pass
    axes = (spans(int(np.ceil(length / shape.mpp)), core, margin) for length in extent_um[::-1])
    stained = None if coarse is None else is_tissue(coarse.pixels, FAINTEST_GLASS)
    tiles = []
    for rows, columns in itertools.product(*axes):
        read_um, core_um = (
            np.minimum(np.array(corners) * shape.mpp, extent_um)
            for corners in (
                [(columns.start, rows.start), (columns.stop, rows.stop)],
                [(columns.core_start, rows.core_start), (columns.core_stop, rows.core_stop)],
            )
        )
        if stained is not None:
            (left, top), (right, bottom) = (read_um / extent_um * stained.shape[::-1]).astype(int)
            if not stained[top : bottom + 1, left : right + 1].any():
                continue
        tile = Tile(corner_um + read_um, corner_um + core_um)
        if roi is not None:
            import shapely

            tile = Tile(tile.read_um, tile.core_um, roi & shapely.box(*tile.read_um.ravel()))
        if roi is None or tile.roi.area:
            tiles.append(tile)
    return tiles
