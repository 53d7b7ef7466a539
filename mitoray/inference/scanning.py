"""One pass over an image or slide, tile by tile, in memory that does not grow with its area."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from mitoray.device import map_in_threads
from mitoray.geometry import plan_spans, suppress_non_maxima
from mitoray.inference.bundle import InferenceSettings
from mitoray.inference.candidates import RAYS, Cells, Segmenter, find_peaks, trace_outlines
from mitoray.inference.familiarity import measure_stain
from mitoray.inference.quality import (
    OVERSAMPLED_MPP,
    Condition,
    Fault,
    QualityMap,
    Survey,
    describe_exclusions,
    map_quality,
    strengthen,
    survey_windows,
)
from mitoray.io.images import Image, Raster, contradicts
from mitoray.networks.config import PatchSize
from mitoray.progress import show_progress

THUMBNAIL_PX = 1600
MOST_OVERVIEW_PIXELS = 40e6
SURVEYED_WINDOWS, SURVEYED_UM = 12, 200
FEWEST_PROBES, PROBE_UM = 256, 24
PROBED = np.array([(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)])
"""The places in a tile at which its overview can be checked, as shares of its sides."""

CellStep = Callable[[Cells], Cells]
Watcher = Callable[[Iterable[Any], int], Iterable[Any]]
"""Passes items on, of which it is told the number."""


def watch_in_terminal(label: str) -> Watcher:
    return lambda items, total: show_progress(label, total, items)


@dataclass(frozen=True)
class Thumbnail:
    """A small picture of all within `bounds_um`, with each pixel's share of usable tissue.

    `faults` holds each pixel's `Fault`.
    """

    bounds_um: np.ndarray
    picture: np.ndarray
    tissue: np.ndarray
    faults: np.ndarray

    @classmethod
    def start(cls, bounds_um: np.ndarray, overview: Image | None, finest_mpp: float) -> "Thumbnail":
        """Makes one without tissue, from the slide's overview if it has one."""
        extent_um = np.diff(bounds_um, axis=0)[0]
        mpp = max(finest_mpp, extent_um.max() / THUMBNAIL_PX)
        width, height = np.ceil(extent_um / mpp).astype(int)
        pixels = overview.pixels if overview else np.full((1, 1, 3), 255, np.uint8)
        tissue = np.zeros((height, width), np.float32)
        return cls(bounds_um, _resize(pixels, tissue.shape), tissue, tissue.astype(np.uint8))

    def in_pixels(self, points_um: np.ndarray) -> np.ndarray:
        shares = (points_um - self.bounds_um[0]) / np.diff(self.bounds_um, axis=0)
        return np.asarray(shares * self.tissue.shape[::-1])

    def window(self, corners_um: np.ndarray) -> tuple[slice, slice]:
        (left, top), (right, bottom) = np.rint(self.in_pixels(corners_um)).astype(int)
        return slice(top, bottom), slice(left, right)

    @property
    def pixel_um(self) -> np.ndarray:
        """A pixel's width and height."""
        return np.asarray(np.diff(self.bounds_um, axis=0)[0] / self.tissue.shape[::-1])

    def draw(self, corners_um: np.ndarray, tile: "_TileResult") -> None:
        window = self.window(corners_um)
        if all(size := self.tissue[window].shape):
            self.picture[window] = _resize(tile.picture, size)
            self.tissue[window] = _resize(tile.usable.astype(np.float32), size)
            self.faults[window] = _resize(tile.quality.faults, size, cv2.INTER_NEAREST)


@dataclass(frozen=True)
class Scan:
    """What a pass over an image found."""

    cells: Cells
    thumbnail: Thumbnail
    condition: Condition
    stain: np.ndarray | None
    notes: list[str]

    @property
    def mpp(self) -> float:
        return self.condition.mpp


@dataclass(frozen=True)
class _Tile:
    """Reads between the corners `read_um`, and answers for `core_um`, or for `roi` in that."""

    read_um: np.ndarray
    core_um: np.ndarray
    roi: Any = None


@dataclass(frozen=True)
class _TileResult:
    cells: Cells
    picture: np.ndarray
    usable: np.ndarray
    quality: QualityMap
    stain: np.ndarray | None


class _Tally:
    """Adds up what the tiles of one image hold."""

    def __init__(self) -> None:
        self.tissue_mm2 = 0.0
        self.faults_mm2 = np.zeros(len(Fault))
        self.stains: list[np.ndarray] = []
        self.stain_areas: list[float] = []
        self.measures = [np.empty((0, 2))]

    def add(self, tile: _Tile, result: _TileResult) -> None:
        quality, usable = result.quality, result.usable
        cell_mm2 = float(np.diff(tile.core_um, axis=0).prod()) / 1e6 / usable.size
        area_mm2 = cell_mm2 * int(usable.sum())
        self.tissue_mm2 += area_mm2
        self.faults_mm2 += cell_mm2 * np.bincount(quality.faults.ravel(), minlength=len(Fault))
        self.measures.append(np.c_[quality.sharpness[usable], quality.thickness[usable]][::64])
        if result.stain is not None and area_mm2:
            self.stains.append(result.stain)
            self.stain_areas.append(area_mm2)

    @property
    def stain(self) -> np.ndarray | None:
        return np.average(self.stains, axis=0, weights=self.stain_areas) if self.stains else None

    def describe(self, mpp: float, survey: Survey) -> Condition:
        sharpness, thickness = np.vstack(self.measures).T
        return Condition(
            mpp=mpp,
            tissue_mm2=self.tissue_mm2,
            excluded_mm2={fault: self.faults_mm2[fault] for fault in Fault if fault},
            survey=survey,
            sharpness=np.quantile(sharpness, 0.1) if len(sharpness) else None,
            thickness=np.quantile(thickness, 0.9) if len(thickness) else None,
        )


@dataclass(frozen=True)
class Scanner:
    """Proposes candidates, each with a patch of every size that a later network needs."""

    segmenter: Segmenter
    patch_sizes: Sequence[PatchSize] = ()

    @property
    def settings(self) -> InferenceSettings:
        return self.segmenter.settings

    def scan(
        self,
        raster: Raster,
        then: CellStep = lambda cells: cells,
        roi: Any = None,
        watch: Watcher | None = None,
    ) -> Scan:
        """Scans an image. `then` takes each tile's cells at once, so that no patch need be kept.

        `roi` is a shape in micrometres. `watch` follows the tiles as they are done.
        """
        cell_um = self.settings.tissue_cell_um
        overview = _read_overview(raster, cell_um)
        survey, tiles = self._plan(raster, overview, roi)
        if overview and self._misses_tissue(raster, tiles, roi):
            overview = None
            survey, tiles = self._plan(raster, overview, roi)
        thumbnail = Thumbnail.start(raster.bounds_um, overview, cell_um)
        parts, tally = [], _Tally()
        scan_tile = partial(self._scan_tile, raster, survey, then)
        with closing(map_in_threads(scan_tile, tiles, self.segmenter.device)) as results:
            shown = watch(results, len(tiles)) if watch and tiles[1:] else results
            for tile, result in zip(tiles, shown, strict=True):
                thumbnail.draw(tile.core_um, result)
                tally.add(tile, result)
                parts.append(result.cells)
        cells = Cells.join(parts or [then(self._make_no_cells())])
        if len(parts) > 1:  # two tiles may have found one peak, on either side of their border
            logits = cells.logits["segmenter"]
            cells = cells[suppress_non_maxima(cells.points_um, logits, self.settings.spacing_um)]
        condition = tally.describe(raster.mpp, survey)
        return Scan(cells, thumbnail, condition, tally.stain, _list_notes(raster, condition))

    def _plan(self, raster: Raster, overview: Image | None, roi: Any) -> tuple[Survey, list[_Tile]]:
        survey = self._survey(raster, overview)
        overview = overview and strengthen(overview, survey, self.settings.quality)
        return survey, self.plan_tiles(raster, overview, roi)

    def _misses_tissue(self, raster: Raster, tiles: list[_Tile], roi: Any) -> bool:
        """Tells whether the scan itself shows tissue where its overview has none.

        A few probes for each planned tile are spread over the others.
        """
        planned = {tile.core_um.tobytes() for tile in tiles}
        cores_um = (tile.core_um for tile in self.plan_tiles(raster, None, roi))
        skipped_um = [core_um for core_um in cores_um if core_um.tobytes() not in planned]
        places_um = [low + (high - low) * at for low, high in skipped_um for at in PROBED]
        count = min(len(places_um), max(FEWEST_PROBES, len(PROBED) * len(tiles)))

        def is_tissue(index: int) -> bool:
            corners_um = places_um[index] + np.array([[-PROBE_UM], [PROBE_UM]]) / 2
            picture = raster.region(corners_um, raster.mpp)[0].at(self.settings.tissue_cell_um)
            stained = find_tissue(picture.pixels, self.settings, self.settings.glass)
            return bool(stained.mean() > 0.5)

        chosen = np.random.default_rng(0).permutation(len(places_um))[:count].tolist()
        with closing(map_in_threads(is_tissue, chosen)) as answers:
            return not tiles or any(answers)

    def _survey(self, raster: Raster, overview: Image | None) -> Survey:
        """Measures a few windows, spread over the tissue that the overview shows or over all."""
        settings = self.settings
        extent_um = np.diff(raster.bounds_um, axis=0)[0]
        is_stained = np.ones(np.ceil(extent_um[::-1] / SURVEYED_UM).astype(int), np.float32)
        if overview:
            stained = find_tissue(overview.pixels, settings, settings.faintest_glass)
            is_stained = _resize(stained.astype(np.float32), is_stained.shape)
        places = np.argwhere(is_stained > is_stained.max() / 2)[:, ::-1]
        count = min(SURVEYED_WINDOWS, len(places))
        chosen = np.random.default_rng(0).choice(places, count, replace=False)
        side_um = extent_um / is_stained.shape[::-1]

        def read(place: np.ndarray) -> tuple[Image, np.ndarray]:
            corners_um = raster.bounds_um[0] + side_um * np.array([place, place + 1])
            image = raster.region(corners_um, raster.mpp if raster.mpp < OVERSAMPLED_MPP else 1)[0]
            picture = image.at(settings.tissue_cell_um).pixels
            return image, find_tissue(picture, settings, settings.faintest_glass)

        return survey_windows(list(map(read, chosen)))

    def plan_tiles(
        self, raster: Raster, overview: Image | None = None, roi: Any = None
    ) -> list[_Tile]:
        """Covers the image with tiles, but for those of bare glass or outside `roi`."""
        config, settings = self.segmenter.config, self.settings
        corner_um, extent_um = raster.bounds_um[0], np.diff(raster.bounds_um, axis=0)[0]
        reach_um = max((px * mpp for px, mpp in self.patch_sizes), default=0) / 2 + settings.seam_um
        reach_px = int(np.ceil(reach_um / config.mpp / config.grid_px)) * config.grid_px
        core_px = settings.tile_px - config.grid_px  # what rounding adds still fits in one pass
        lengths_px = np.ceil(extent_um[::-1] / config.mpp).astype(int).tolist()
        axes = (plan_spans(px, core_px, max(config.margin_px, reach_px)) for px in lengths_px)
        stained = np.ones((1, 1), bool)
        if overview:
            stained = find_tissue(overview.pixels, settings, settings.faintest_glass)
        tiles = []
        for rows, columns in itertools.product(*axes):
            read_px = (columns.start, rows.start), (columns.stop, rows.stop)
            own_px = (columns.core_start, rows.core_start), (columns.core_stop, rows.core_stop)
            read_um, core_um = np.minimum(np.array([read_px, own_px]) * config.mpp, extent_um)
            (left, top), (right, bottom) = (read_um / extent_um * stained.shape[::-1]).astype(int)
            if not stained[top : bottom + 1, left : right + 1].any():
                continue
            tile = _Tile(corner_um + read_um, corner_um + core_um)
            if roi is not None:
                import shapely

                tile = replace(tile, roi=roi & shapely.box(*tile.read_um.ravel()))
            if roi is None or tile.roi.area:
                tiles.append(tile)
        return tiles

    def _scan_tile(
        self, raster: Raster, survey: Survey, then: CellStep, tile: _Tile
    ) -> _TileResult:
        config, settings = self.segmenter.config, self.settings
        finest_mpp = min([config.mpp, *(mpp for _, mpp in self.patch_sizes)])
        image, origin_um = raster.region(tile.read_um, finest_mpp)
        image = strengthen(image, survey, settings.quality)
        reduced = image.at(config.mpp)
        low_um, high_um = tile.core_um - origin_um
        core = reduced.part(low_um, high_um)
        picture = core.at(settings.tissue_cell_um).pixels
        tissue = find_tissue(picture, settings, settings.glass)
        quality = map_quality(core, picture, tissue, settings.quality)
        tissue &= quality.faults == Fault.NONE
        stain = measure_stain(core, tissue)

        logits = self.segmenter.map_logits(reduced)
        points_um, heights = find_peaks(
            logits, config.cell_um, settings.candidate_logit, settings.spacing_um
        )
        points_um = np.minimum(points_um, image.size_um)
        seam_um = settings.seam_um
        kept = ((points_um >= low_um - seam_um) & (points_um <= high_um + seam_um)).all(axis=1)
        cells_across = np.array(tissue.shape[::-1])
        cell_um = (high_um - low_um) / cells_across
        columns, rows = ((points_um - low_um) / cell_um).astype(int).clip(0, cells_across - 1).T
        kept &= cv2.dilate(tissue.view(np.uint8), None)[rows, columns] > 0
        kept &= quality.faults[rows, columns] == Fault.NONE
        if tile.roi is not None:
            import shapely

            from mitoray.io.regions import rasterise

            is_inside = rasterise(tile.roi, tile.core_um[0], cell_um, tissue.shape)
            tissue &= is_inside
            quality.faults[~is_inside] = Fault.NONE
            kept &= shapely.intersects_xy(tile.roi, *(origin_um + points_um).T)

        points_um, heights = points_um[kept], heights[kept]
        cells = Cells(
            points_um=origin_um + points_um,
            logits={"segmenter": heights},
            outlines_um=origin_um + trace_outlines(logits, config.cell_um, points_um, heights),
            patches={size: image.patches(points_um, *size) for size in self.patch_sizes},
        )
        return _TileResult(then(cells), picture, tissue, quality, stain)

    def _make_no_cells(self) -> Cells:
        patches = {size: np.empty((0, size[0], size[0], 3), np.uint8) for size in self.patch_sizes}
        logits = {"segmenter": np.empty(0, np.float32)}
        return Cells(np.empty((0, 2)), logits, np.empty((0, len(RAYS), 2)), patches)


def find_tissue(pixels: np.ndarray, settings: InferenceSettings, glass: int) -> np.ndarray:
    """Tells stained tissue from glass, black padding, dust and green ink, in coarse pixels.

    Both stains absorb green most.
    """
    red, green, blue = cv2.split(pixels)
    is_stained = cv2.subtract(cv2.max(red, blue), green) > settings.stain_margin
    return np.asarray((green < glass) & is_stained)


def _read_overview(raster: Raster, finest_mpp: float) -> Image | None:
    """Reads the whole slide from a high level of its pyramid, if it has one."""
    for level in raster.level_for(finest_mpp), raster.pyramid.levels[-1]:
        mpp = float(raster.pixel_um(level).mean())
        if mpp > 3 * raster.mpp and raster.area_mm2 * 1e6 / mpp**2 <= MOST_OVERVIEW_PIXELS:
            return raster.region(raster.bounds_um, mpp)[0].at(max(mpp, finest_mpp))
    return None


def _resize(pixels: np.ndarray, size: tuple[int, ...], method: int = cv2.INTER_AREA) -> np.ndarray:
    return np.asarray(cv2.resize(pixels, size[::-1], interpolation=method))


def _list_notes(raster: Raster, condition: Condition) -> list[str]:
    notes = list(raster.pyramid.notes)
    if (own := raster.pyramid.stated) and contradicts(own, raster.mpp):
        notes.append(
            f"The file states {own.mpp:g} µm per pixel; {raster.mpp:g} was used, as given."
        )
    if not condition.tissue_mm2 and not any(condition.excluded_mm2.values()):
        notes.append("No stained tissue was found. Is the image blank, or saved without colour?")
    return notes + describe_exclusions(condition)
