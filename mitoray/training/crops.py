"""Training crops: where they are drawn, how they vary, and what a network should say of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import shapely

from mitoray.data.samples import Field, LabelledCell, Patch, Sample, count_positives
from mitoray.data.transforms import draw_affine, restain, vary_appearance, warp
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.candidates import find_peaks
from mitoray.inference.scanning import Scanner
from mitoray.io.images import Box, Level, Pyramid, Raster
from mitoray.networks.config import STRIDE_PX, PatchSize

DISC_UM, IGNORED_UM = 3.5, 6.5
"""A marked point's target is a disc. The ring around it, up to the second radius, is ignored."""

CELL_REACH_UM = 30
"""No outline reaches this far from its cell's centre."""

NEIGHBOURS_UM = 9.0, 24.0
"""Cells this far from a patch's centre are taken for no mitoses; further ones stay unknown.

They are the only look-alikes in the colours of a set of positive patches.
"""

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Pixels, targets, and a mask of the targets that are known."""

Centres = dict[str, np.ndarray]
"""Crop centres by their source, as rows of the sample's index, x and y."""


@dataclass(frozen=True)
class Sampling:
    """How one network's crops are drawn.

    `weights` are relative, by source of centres; a source that the data lacks drops out. A `dense`
    network has a target for each cell of its map, and another has one for the crop's centre.
    """

    weights: Mapping[str, float]
    size: PatchSize
    shift_um: float
    most_shrunk: float
    stain_jitter: float
    mined_per_mitosis: float
    mining_logit: float = -3.0
    dense: bool = True


@dataclass(frozen=True)
class Recipe:
    """How a torch network, whose outputs are logits, is trained on crops.

    False alarms are mined before each step in `mine_at`. A second round at one step sees restained
    images.
    """

    network: Any
    sampling: Sampling
    steps: int
    batch_size: int
    learning_rate: float
    optimiser: str
    mine_at: Sequence[int]


class CropSampler:
    """Draws batches from cached images. A crop depends only on the seed, its step and its row."""

    def __init__(
        self, samples: Sequence[Sample], rasters: Sequence[Raster], sampling: Sampling, seed: int
    ) -> None:
        self.samples = samples
        self.rasters = rasters
        self.sampling = sampling
        self.seed = seed
        self.mined: Centres = {}
        fields = {i: sample for i, sample in enumerate(samples) if isinstance(sample, Field)}
        patches = {i: sample for i, sample in enumerate(samples) if isinstance(sample, Patch)}
        self.fixed: Centres = {
            "mitoses": _stack({i: field.positives_um for i, field in fields.items()}),
            "look-alikes": _stack({i: field.negatives_um for i, field in fields.items()}),
            "dark nuclei": _stack({i: _find_dark_nuclei(rasters[i]) for i in fields}),
            "anywhere": _stack({i: self._scatter_points(i) for i in fields}),
            "positive patches": _stack({i: patch.positives_um for i, patch in patches.items()}),
            "negative patches": _stack({i: patch.negatives_um for i, patch in patches.items()}),
        }
        side_px = sampling.size[0]
        cells = (np.arange(side_px // STRIDE_PX) + 0.5) * STRIDE_PX - side_px / 2
        self._cells_px = np.stack(np.meshgrid(cells, cells), axis=-1).reshape(-1, 2)

    def draw_batch(self, step: int, rows: range) -> Batch:
        """Draws some rows of a step's batch. Workers that train together each take their own."""
        sources = {name: own for name, own in (self.fixed | self.mined).items() if len(own)}
        edges = np.cumsum([self.sampling.weights.get(name, 0) for name in sources])
        crops = []
        for row in rows:
            rng = np.random.default_rng([self.seed, step, row])
            centres = list(sources.values())[edges.searchsorted(rng.random() * edges[-1], "right")]
            index, *point_um = centres[rng.integers(len(centres))]
            crops.append(self._draw_crop(int(index), np.array(point_um), rng))
        pixels, targets, known = map(np.stack, zip(*crops, strict=True))
        return pixels, targets, known

    def find_false_alarms(self, scanner: Scanner, index: int, restained: bool) -> np.ndarray:
        """Returns a sample's candidates that are no mitosis, as rows of index, x, y and logit."""
        sample, raster = self.samples[index], self.rasters[index]
        settings = scanner.settings.with_candidate_logit(self.sampling.mining_logit)
        scanner = Scanner(replace(scanner.segmenter, settings=settings))
        cells = scanner.scan(_restain(raster, [self.seed, index]) if restained else raster).cells
        if isinstance(sample, Field):
            cells = cells[nearest_distance(cells.points_um, sample.positives_um) > MATCH_RADIUS_UM]
        else:
            gaps_um = nearest_distance(cells.points_um, sample.points_um)
            cells = cells[(gaps_um > NEIGHBOURS_UM[0]) & (gaps_um < NEIGHBOURS_UM[1])]
        return np.c_[np.full(len(cells), index), cells.points_um, cells.logits["segmenter"]]

    def add_false_alarms(self, rows: np.ndarray) -> None:
        """Draws from then on around the fields' worst false alarms, and all of the patches'."""
        rows = rows[np.lexsort((rows[:, 0], -rows[:, 3])), :3]
        is_field = np.array([isinstance(sample, Field) for sample in self.samples])
        in_field = is_field[rows[:, 0].astype(int)]
        fields = [sample for sample in self.samples if isinstance(sample, Field)]
        count = round(self.sampling.mined_per_mitosis * count_positives(fields))
        for name, new in ("false alarms", rows[in_field][:count]), ("neighbours", rows[~in_field]):
            self.mined[name] = np.vstack([self.mined.get(name, new[:0]), new])

    def _scatter_points(self, index: int) -> np.ndarray:
        count = 1 + int(500 * self.samples[index].area_mm2)
        shares = np.random.default_rng([self.seed, index]).random((count, 2))
        return np.asarray(shares * self.rasters[index].bounds_um[1])

    def _draw_crop(self, index: int, point_um: np.ndarray, rng: np.random.Generator) -> Batch:
        sample, raster, sampling = self.samples[index], self.rasters[index], self.sampling
        side_px, mpp = sampling.size
        centre_um = point_um + rng.uniform(-sampling.shift_um, sampling.shift_um, 2)
        affine_um = draw_affine(rng, sampling.most_shrunk) * mpp
        reach_um = np.abs(affine_um).sum(axis=1) * side_px / 2 + 3 * raster.mpp
        window, origin_um = raster.region(centre_um + np.array([-reach_um, reach_um]), mpp)
        centre_px = (centre_um - origin_um) / raster.mpp
        pixels = warp(window.pixels, centre_px, affine_um / raster.mpp, side_px)
        pixels = vary_appearance(pixels, rng, sampling.stain_jitter)
        if not sampling.dense:
            is_positive = nearest_distance(point_um[None], sample.positives_um) <= MATCH_RADIUS_UM
            return pixels, is_positive, np.ones(1, bool)

        cells_um = centre_um + self._cells_px @ affine_um.T
        gaps_um = _measure_gaps(cells_um, sample)
        known = (gaps_um <= DISC_UM) | (gaps_um > IGNORED_UM)
        known &= ((cells_um >= 0) & (cells_um <= raster.bounds_um[1])).all(axis=1)
        if isinstance(sample, Patch):
            known &= nearest_distance(cells_um, sample.points_um) <= NEIGHBOURS_UM[1]
        shape = (side_px // STRIDE_PX,) * 2
        return pixels, (gaps_um <= DISC_UM).reshape(shape), known.reshape(shape)


def _measure_gaps(cells_um: np.ndarray, sample: Sample) -> np.ndarray:
    """Returns each cell's distance to a mitosis, where that is short.

    An outline lies where a disc's edge would.
    """
    gaps_um = np.full(len(cells_um), math.inf)
    low_um, high_um = cells_um.min(axis=0) - CELL_REACH_UM, cells_um.max(axis=0) + CELL_REACH_UM
    is_near = ((sample.points_um > low_um) & (sample.points_um < high_um)).all(axis=1)
    for index in np.flatnonzero(is_near):
        if (cell := sample.cells[index]).positive:
            own_um = np.hypot(cells_um[:, 0] - cell.x_um, cells_um[:, 1] - cell.y_um)
            if cell.outlines_um:
                drawn, reach_um = _build_outline(cell)
                # Its centre stays a target, so that no outline slips between the cells.
                close = (own_um >= 1.5) & (own_um <= reach_um + IGNORED_UM)
                own_um[close] = DISC_UM + shapely.distance(drawn, shapely.points(cells_um[close]))
            gaps_um = np.minimum(gaps_um, own_um)
    return gaps_um


@lru_cache(4096)
def _build_outline(cell: LabelledCell) -> tuple[Any, float]:
    """Returns a cell's drawn shape, and how far that reaches from its centre."""
    offsets_um = np.vstack(cell.outlines_um) - (cell.x_um, cell.y_um)
    drawn = shapely.multipolygons(list(map(shapely.Polygon, cell.outlines_um)))
    return drawn, float(np.hypot(*offsets_um.T).max())


def _find_dark_nuclei(raster: Raster) -> np.ndarray:
    coarse = raster.cut(raster.bounds_px).at(2.0)
    darkness = 1 - cv2.GaussianBlur(coarse.pixels[..., 0] / np.float32(255), (0, 0), 1)
    return find_peaks(darkness, coarse.mpp, float(np.quantile(darkness, 0.97)), spacing_um=6)[0]


def _restain(raster: Raster, seed: Sequence[int]) -> Raster:
    def read(box: Box) -> np.ndarray:
        return restain(raster.cut(box).pixels, np.random.default_rng(seed))

    return Raster(Pyramid([Level(raster.size_px, read)]), raster.mpp)


def _stack(points_um: dict[int, np.ndarray]) -> np.ndarray:
    rows = [np.insert(points, 0, index, axis=1) for index, points in points_um.items()]
    return np.vstack([np.empty((0, 3)), *rows])
