"""One pass over an image or slide, tile by tile, in memory that does not grow with its area."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from mitoray.device import map_in_threads
from mitoray.geometry import as_points, plan_spans, suppress_non_maxima
from mitoray.inference.candidates import (
    CELL_UM,
    FAINTEST_GLASS,
    RAYS,
    SPACING_UM,
    TILE_PX,
    Candidates,
    Cells,
    Segmenter,
    is_tissue,
    radii_um,
)
from mitoray.inference.familiarity import look_of
from mitoray.io.images import Image, Raster, contradicts
from mitoray.models.config import BackboneConfig, SegmenterConfig
from mitoray.progress import show_progress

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
    raster: Raster, shape: SegmenterConfig, reach_um: float, coarse: Image | None, roi: Any
) -> list[Tile]:
    """Each sees `reach_um` past its core. Those of bare glass, or outside `roi`, are left out."""
    corner_um, extent_um = raster.bounds_um[0], np.diff(raster.bounds_um, axis=0)[0]
    margin = max(shape.margin_px, -int(-reach_um / shape.mpp // shape.grid_px) * shape.grid_px)
    core = TILE_PX - shape.grid_px  # what rounding adds still fits in one pass
    axes = (
        plan_spans(int(np.ceil(length / shape.mpp)), core, margin) for length in extent_um[::-1]
    )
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


MAP_PX = 1600


@dataclass(frozen=True)
class Chart:
    """A small picture of all within `bounds_um`, and the share of tissue in each of its pixels."""

    bounds_um: np.ndarray
    picture: np.ndarray
    tissue: np.ndarray

    @classmethod
    def blank(cls, bounds_um: np.ndarray, coarse: Image | None) -> "Chart":
        extent_um = np.diff(bounds_um, axis=0)[0]
        width, height = np.ceil(extent_um / max(CELL_UM, extent_um.max() / MAP_PX)).astype(int)
        pixels = coarse.pixels if coarse else np.full((1, 1, 3), 255, np.uint8)
        return cls(bounds_um, _fitted(pixels, (height, width)), np.zeros((height, width), "f4"))

    def in_pixels(self, points_um: np.ndarray) -> np.ndarray:
        shares = (points_um - self.bounds_um[0]) / np.diff(self.bounds_um, axis=0)
        return np.asarray(shares * self.tissue.shape[::-1])

    def window(self, corners_um: np.ndarray) -> tuple[slice, slice]:
        (left, top), (right, bottom) = np.rint(self.in_pixels(corners_um)).astype(int)
        return slice(top, bottom), slice(left, right)

    def draw(self, corners_um: np.ndarray, picture: np.ndarray, tissue: np.ndarray) -> None:
        window = self.window(corners_um)
        if all(size := self.tissue[window].shape):
            self.picture[window] = _fitted(picture, size)
            self.tissue[window] = _fitted(tissue.astype(np.float32), size)


def _fitted(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.asarray(cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA))


SEAM_UM = 2.0
"""Two tiles may place one peak on either side of their border. Both keep it, and one is dropped."""


@dataclass(frozen=True)
class Survey:
    cells: Cells
    chart: Chart
    tissue_mm2: float
    look: np.ndarray | None
    mpp: float
    notes: list[str]


@dataclass(frozen=True)
class _Sight:
    """What one tile held."""

    cells: Cells
    picture: np.ndarray
    tissue: np.ndarray
    look: np.ndarray


@dataclass(frozen=True)
class Surveyor:
    """`then` takes each tile's cells at once, so that their patches need not be kept."""

    segmenter: Segmenter
    cut: Callable[[np.ndarray], float]  # from a tile's look
    patch: BackboneConfig
    then: Callable[[Cells], Cells] = lambda cells: cells

    def survey(self, raster: Raster, roi: Any = None, label: str | None = None) -> Survey:
        """`roi` is a shape in micrometres. With a `label`, progress is shown."""
        coarse, reach_um = coarse_view(raster), self.patch.patch_px * self.patch.mpp / 2 + SEAM_UM
        tiles = plan_tiles(raster, self.segmenter.shape, reach_um, coarse, roi)
        chart, parts, areas_mm2, looks = Chart.blank(raster.bounds_um, coarse), [], [], []
        with closing(
            map_in_threads(partial(self._see, raster), tiles, self.segmenter.device)
        ) as sights:
            shown = show_progress(label, len(tiles), sights) if label and len(tiles) > 1 else sights
            for tile, sight in zip(tiles, shown, strict=True):
                chart.draw(tile.core_um, sight.picture, sight.tissue)
                areas_mm2.append(sight.tissue.mean() * np.diff(tile.core_um, axis=0).prod() / 1e6)
                parts.append(sight.cells)
                looks.append(sight.look)
        cells, tissue_mm2 = Cells.joined(parts or [self._nothing()]), float(sum(areas_mm2))
        if len(parts) > 1:
            cells = cells[suppress_non_maxima(cells.points_um, cells.logits, SPACING_UM)]
        weights = np.multiply(areas_mm2, [look.any() for look in looks])
        look = np.average(looks, axis=0, weights=weights) if weights.any() else None
        return Survey(cells, chart, tissue_mm2, look, raster.mpp, _notes(raster, tissue_mm2))

    def _see(self, raster: Raster, tile: Tile) -> _Sight:
        shape, patch = self.segmenter.shape, self.patch
        image, origin_um = raster.region(tile.read_um, min(shape.mpp, patch.mpp))
        reduced = image.at(shape.mpp)
        low_um, high_um = tile.core_um - origin_um
        core = reduced.part(low_um, high_um)
        picture = core.at(CELL_UM).pixels
        tissue = is_tissue(picture)
        look, logits = look_of(core, tissue), self.segmenter.logit_map(reduced)
        found = self.segmenter.peaks_of(logits, image, self.cut(look))
        inside = (found.points_um >= low_um - SEAM_UM) & (found.points_um <= high_um + SEAM_UM)
        found = found[inside.all(axis=1)]
        cells_across = np.array(tissue.shape[::-1])
        cell_um = (high_um - low_um) / cells_across
        at = ((found.points_um - low_um) / cell_um).astype(int).clip(0, cells_across - 1)
        found = found[cv2.dilate(tissue.view(np.uint8), None)[at[:, 1], at[:, 0]] > 0]
        if tile.roi is not None:
            import shapely

            from mitoray.io.regions import rasterise

            tissue &= rasterise(tile.roi, tile.core_um[0], cell_um, tissue.shape)
            found = found[shapely.intersects_xy(tile.roi, *(origin_um + found.points_um).T)]
        patches = image.patches(found.points_um, patch.patch_px, patch.mpp)
        cells = Cells.of(found, radii_um(logits, shape.cell_um, found), patches)
        cells = self.then(replace(cells, points_um=origin_um + found.points_um))
        return _Sight(cells, picture, tissue, look)

    def _nothing(self) -> Cells:
        none, side = Candidates(as_points(), np.empty(0, np.float32)), self.patch.patch_px
        patches = np.empty((0, side, side, 3), np.uint8)
        return self.then(Cells.of(none, np.empty((0, len(RAYS))), patches))


def _notes(raster: Raster, tissue_mm2: float) -> list[str]:
    notes, own = [], raster.pyramid.stated
    if own and contradicts(own, raster.mpp):
        notes.append(
            f"The file states {own.mpp:g} µm per pixel; {raster.mpp:g} was used, as given."
        )
    if not tissue_mm2:
        notes.append("No stained tissue was found. Is the image blank, or saved without colour?")
    return notes
