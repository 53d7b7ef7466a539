"""Training crops: where they are drawn, how they vary, and what a network should say of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import shapely

from mitoray.data.samples import Field, LabelledCell, Patch, Sample
from mitoray.data.transforms import (
    MAX_ZOOM,
    draw_affine,
    match_colour,
    vary_appearance,
    vary_scanner,
    warp,
)
from mitoray.geometry import MATCH_RADIUS_UM, distances, nearest_distance
from mitoray.inference.candidates import find_peaks
from mitoray.io.images import Raster
from mitoray.io.labels import normalise_label
from mitoray.networks.config import STRIDE_PX, PatchSize

DISC_UM, IGNORED_UM = 3.5, 6.5
"""A marked point's target is a disc. The ring around it, up to the second radius, is ignored."""

CELL_REACH_UM = 30
"""No outline reaches this far from its cell's centre."""

NEIGHBOURS_UM = 9.0, 24.0
"""Cells this far from a patch's centre are taken for no mitoses; further ones stay unknown.

They are the only look-alikes in the colours of a set of positive patches.
"""

NEIGHBOUR_MARGIN_UM = 4.0
"""A neighbour nearer to its patch's edge is no whole cell."""

FINE_MPP = 0.33
MITOSES = "mitoses", "positive patches", "likely mitoses"
"""The sources of crops around a mitosis."""

SEAM_UM = 2.5
"""The width over which a pasted cell fades into its new background."""

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Pixels, targets, and a mask of the targets that are known."""

Centres = dict[str, np.ndarray]
"""Crop centres by their source, as rows of the sample's index, x and y."""


@dataclass(frozen=True)
class Mixing:
    """Hides where a crop comes from, when most mitoses are patches and most other cells are not.

    A network would else tell them apart by their scanner, or by the mirrored edge that only a
    patch's neighbours have nearby. So `cut_share` of all crops get such an edge, `recoloured_share`
    get another image's colour, and `pasted_share` its tissue too, beyond a radius in `kept_um`.

    Much tissue is scanned at 20x, and most mitoses at 40x. So that softness does not speak against
    a mitosis, more mitoses are softened than other cells from fine scans, and fewest of the rest.
    """

    cut_share: float = 0.9
    recoloured_share: float = 0.8
    pasted_share: float = 0.5
    kept_um: tuple[float, float] = (6.5, 11.0)
    softened_mitoses: float = 0.35
    softened_fine: float = 0.35
    softened_coarse: float = 0.35
    most_blur_um: float = 0


@dataclass(frozen=True)
class Sampling:
    """How one network's crops are drawn.

    `weights` are relative, by source of centres; a source that the data lacks drops out. A `dense`
    network has a target for each cell of its map. Another has one for the crop's centre, and one
    more for each class of its `heads`.
    """

    weights: Mapping[str, float]
    size: PatchSize
    shift_um: float
    most_shrunk: float
    stain_jitter: float
    most_enlarged: float = MAX_ZOOM
    dense: bool = True
    heads: Sequence[Sequence[str]] = ()
    mixing: Mixing | None = None


class CropSampler:
    """Draws batches from cached images. A crop depends only on the seed, its step and its row.

    `mined` holds the sources that mining adds or replaces. Nothing is known of its "suspects".
    """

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
        surrounded = [i for i, patch in patches.items() if sampling.mixing and not patch.is_lone]
        large = [i for i in range(len(samples)) if i not in patches]
        self.fixed: Centres = {
            "mitoses": _stack({i: field.positives_um for i, field in fields.items()}),
            "look-alikes": _stack({i: field.negatives_um for i, field in fields.items()}),
            "dark nuclei": _stack({i: _find_dark_nuclei(rasters[i], 0.03) for i in large}),
            "anywhere": _stack({i: self._scatter_points(i) for i in large}),
            "positive patches": _stack({i: patch.positives_um for i, patch in patches.items()}),
            "negative patches": _stack({i: patch.negatives_um for i, patch in patches.items()}),
            "neighbours": _stack({i: self._find_neighbours(i) for i in surrounded}),
        }
        side_px = sampling.size[0]
        self._cells_px = _make_grid(side_px, STRIDE_PX).reshape(-1, 2)
        self._pixels_px = _make_grid(side_px, 1).astype(np.float32) @ np.complex64([1, 1j])

    def draw_batch(self, step: int, rows: range) -> Batch:
        """Draws some rows of a step's batch. Workers that train together each take their own."""
        sources = {name: own for name, own in (self.fixed | self.mined).items() if len(own)}
        names = list(sources)
        edges = np.cumsum([self.sampling.weights.get(name, 0) for name in names])
        crops = []
        for row in rows:
            rng = np.random.default_rng([self.seed, step, row])
            source = names[edges.searchsorted(rng.random() * edges[-1], "right")]
            crops.append(self._draw_crop(source, *_pick(sources[source], rng), rng))
        pixels, targets, known = map(np.stack, zip(*crops, strict=True))
        return pixels, targets, known

    def cut_plain(self, centres: np.ndarray) -> np.ndarray:
        """Returns the pixels around some centres, as detection would cut them."""
        size = self.sampling.size
        return np.stack([self.rasters[int(row[0])].patch(row[1:3], *size) for row in centres])

    def _scatter_points(self, index: int) -> np.ndarray:
        count = 1 + int(500 * self.samples[index].area_mm2)
        shares = np.random.default_rng([self.seed, index]).random((count, 2))
        return np.asarray(shares * self.rasters[index].bounds_um[1])

    def _find_neighbours(self, index: int) -> np.ndarray:
        points_um = _find_dark_nuclei(self.rasters[index], 0.5)
        gaps_um = nearest_distance(points_um, self.samples[index].points_um)
        margins_um = np.minimum(points_um, self.rasters[index].bounds_um[1] - points_um).min(axis=1)
        is_near = (gaps_um > NEIGHBOURS_UM[0]) & (gaps_um < NEIGHBOURS_UM[1])
        return np.asarray(points_um[is_near & (margins_um > NEIGHBOUR_MARGIN_UM)])

    def _draw_crop(
        self, source: str, index: int, point_um: np.ndarray, rng: np.random.Generator
    ) -> Batch:
        sampling, mixing = self.sampling, self.sampling.mixing
        bounds_um = self.rasters[index].bounds_um
        if mixing and source != "neighbours" and rng.random() < mixing.cut_share:
            bounds_um = self._draw_edges(bounds_um, point_um, rng)
        shift_um = rng.uniform(-sampling.shift_um, sampling.shift_um, 2)
        affine_um = draw_affine(rng, sampling.most_enlarged, sampling.most_shrunk)
        affine_um *= sampling.size[1]
        crop = self._cut(index, point_um + shift_um, affine_um, bounds_um)
        if not sampling.dense:
            crop = crop[0], *self._label_centre(source, index, point_um)
        if mixing:
            crop = self._mix(crop, -shift_um, affine_um, mixing, rng)
        pixels = vary_appearance(crop[0], rng, sampling.stain_jitter)
        if mixing:
            share = mixing.softened_mitoses if source in MITOSES else mixing.softened_fine
            if self.samples[index].mpp > FINE_MPP:
                share = mixing.softened_coarse
            pixels = vary_scanner(pixels, sampling.size[1], rng, share, mixing.most_blur_um)
        return pixels, *crop[1:]

    def _draw_edges(
        self, bounds_um: np.ndarray, point_um: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Narrows an image's bounds, to lie around a point as a patch's do around a neighbour."""
        if not len(self.fixed["neighbours"]):
            return bounds_um
        index, neighbour_um = _pick(self.fixed["neighbours"], rng)
        return np.asarray(
            (self.rasters[index].bounds_um - neighbour_um + point_um).clip(*bounds_um)
        )

    def _cut(
        self, index: int, centre_um: np.ndarray, affine_um: np.ndarray, bounds_um: np.ndarray
    ) -> Batch:
        """Cuts a crop that is mirrored beyond `bounds_um`, with a dense network's targets."""
        sample, raster = self.samples[index], self.rasters[index]
        side_px, mpp = self.sampling.size
        reach_um = np.abs(affine_um).sum(axis=1) * side_px / 2 + 3 * raster.mpp
        corners_um = (centre_um + np.array([-reach_um, reach_um])).clip(*bounds_um)
        window, origin_um = raster.region(corners_um, mpp)
        centre_px = (centre_um - origin_um) / raster.mpp
        pixels = warp(window.pixels, centre_px, affine_um / raster.mpp, side_px)
        if not self.sampling.dense:
            return pixels, np.empty(0), np.empty(0)

        cells_um = centre_um + self._cells_px @ affine_um.T
        gaps_um = _measure_gaps(cells_um, sample)
        known = (gaps_um <= DISC_UM) | (gaps_um > IGNORED_UM)
        known &= ((cells_um >= bounds_um[0]) & (cells_um <= bounds_um[1])).all(axis=1)
        if isinstance(sample, Patch):
            reach_um = IGNORED_UM if sample.is_lone else NEIGHBOURS_UM[1]
            known &= nearest_distance(cells_um, sample.points_um) <= reach_um
        if len(suspects_um := self._list_suspects(index)):
            known &= nearest_distance(cells_um, suspects_um) > IGNORED_UM
        shape = (side_px // STRIDE_PX,) * 2
        return pixels, (gaps_um <= DISC_UM).reshape(shape), known.reshape(shape)

    def _list_suspects(self, index: int) -> np.ndarray:
        rows = self.mined.get("suspects", np.empty((0, 3)))
        return np.asarray(rows[rows[:, 0] == index, 1:])

    def _label_centre(
        self, source: str, index: int, point_um: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the targets for the cell at a point, and which of them are known."""
        sample = self.samples[index]
        gaps_um = distances(point_um[None], sample.points_um)[0]
        cells = [sample.cells[near] for near in np.flatnonzero(gaps_um <= MATCH_RADIUS_UM)]
        labels = {normalise_label(cell.label) for cell in cells}
        targets = [source == "likely mitoses" or any(cell.positive for cell in cells)]
        known = [True]
        for classes in self.sampling.heads:
            own = [name in labels for name in classes]
            targets += own
            known += [any(own)] * len(own)
        return np.array(targets), np.array(known)

    def _mix(
        self,
        crop: Batch,
        cell_um: np.ndarray,
        affine_um: np.ndarray,
        mixing: Mixing,
        rng: np.random.Generator,
    ) -> Batch:
        """Gives the cell at `cell_um` from a crop's centre another image's colour and setting."""
        draw = rng.random()
        if draw >= mixing.recoloured_share:
            return crop
        source = "neighbours" if rng.random() < 0.3 else "dark nuclei"
        if not len(self.fixed[source]):
            return crop
        index, point_um = _pick(self.fixed[source], rng)
        if source == "dark nuclei":
            point_um = point_um + rng.uniform(-12, 12, 2)
        other = self._cut(index, point_um, affine_um, self.rasters[index].bounds_um)
        pixels = match_colour(crop[0], other[0], rng.uniform(0.6, 1))
        if draw >= mixing.pasted_share or source == "neighbours":
            return pixels, *crop[1:]

        um_per_px = float(np.hypot(*affine_um[0]))
        cell_px = complex(*(cell_um @ affine_um / um_per_px**2))
        beyond_um = np.abs(self._pixels_px - cell_px) * um_per_px - rng.uniform(*mixing.kept_um)
        own = (0.5 - beyond_um / SEAM_UM).clip(0, 1)
        pixels = cv2.blendLinear(pixels, other[0], own, 1 - own)
        if not self.sampling.dense:
            return pixels, *crop[1:]
        is_own = own[STRIDE_PX // 2 :: STRIDE_PX, STRIDE_PX // 2 :: STRIDE_PX] > 0.5
        return pixels, np.where(is_own, crop[1], other[1]), np.where(is_own, crop[2], other[2])


def _pick(centres: np.ndarray, rng: np.random.Generator) -> tuple[int, np.ndarray]:
    row = centres[rng.integers(len(centres))]
    return int(row[0]), row[1:]


def _make_grid(side_px: int, step_px: int) -> np.ndarray:
    """Returns the centres of a square's cells, from its middle, in shape (rows, columns, 2)."""
    along = (np.arange(side_px // step_px) + 0.5) * step_px - side_px / 2
    return np.stack(np.meshgrid(along, along), axis=-1)


def _measure_gaps(cells_um: np.ndarray, sample: Sample) -> np.ndarray:
    """Returns each cell's distance to a mitosis, where that is short.

    An outline lies where a disc's edge would.
    """
    gaps_um = np.full(len(cells_um), math.inf)
    if not sample.cells:
        return gaps_um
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


def _find_dark_nuclei(raster: Raster, darkest_share: float) -> np.ndarray:
    coarse = raster.cut(raster.bounds_px).at(2.0)
    darkness = 1 - cv2.GaussianBlur(coarse.pixels[..., 0] / np.float32(255), (0, 0), 1)
    least = float(np.quantile(darkness, 1 - darkest_share))
    return find_peaks(darkness, coarse.mpp, least, spacing_um=6)[0]


def _stack(points_um: dict[int, np.ndarray]) -> np.ndarray:
    rows = [np.insert(points, 0, index, axis=1) for index, points in points_um.items()]
    return np.vstack([np.empty((0, 3)), *rows])
