"""One pass over an image or slide, tile by tile, in memory that does not grow with its area."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from mitoray.common.progress import bar
from mitoray.common.threads import in_threads
from mitoray.data.look import look_of
from mitoray.data.rasters import Raster
from mitoray.data.resolution import contradicts
from mitoray.data.tissue import CELL_UM, is_tissue
from mitoray.features.settings import BackboneShape
from mitoray.geometry.points import as_points, thin
from mitoray.pipeline.cells import Cells
from mitoray.pipeline.chart import Chart
from mitoray.pipeline.tiles import Tile, coarse_view, plan_tiles
from mitoray.segment.candidates import SPACING_UM, Candidates, Segmenter
from mitoray.segment.outlines import RAYS, radii_um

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
    patch: BackboneShape
    then: Callable[[Cells], Cells] = lambda cells: cells

    def survey(self, raster: Raster, roi: Any = None, label: str | None = None) -> Survey:
        """`roi` is a shape in micrometres. With a `label`, progress is shown."""
        coarse, reach_um = coarse_view(raster), self.patch.patch_px * self.patch.mpp / 2 + SEAM_UM
        tiles = plan_tiles(raster, self.segmenter.shape, reach_um, coarse, roi)
        chart, parts, areas_mm2, looks = Chart.blank(raster.bounds_um, coarse), [], [], []
        with closing(
            in_threads(partial(self._see, raster), tiles, self.segmenter.device)
        ) as sights:
            shown = bar(label, len(tiles), sights) if label and len(tiles) > 1 else sights
            for tile, sight in zip(tiles, shown, strict=True):
                chart.draw(tile.core_um, sight.picture, sight.tissue)
                areas_mm2.append(sight.tissue.mean() * np.diff(tile.core_um, axis=0).prod() / 1e6)
                parts.append(sight.cells)
                looks.append(sight.look)
        cells, tissue_mm2 = Cells.joined(parts or [self._nothing()]), float(sum(areas_mm2))
        if len(parts) > 1:
            cells = cells[thin(cells.points_um, cells.logits, SPACING_UM)]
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

            from mitoray.data.regions import covered

            tissue &= covered(tile.roi, tile.core_um[0], cell_um, tissue.shape)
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
