"""Training crops for the segmenter: where they are drawn, how they vary, what they should give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from mitoray.data.samples import Sample, View
from mitoray.data.transforms import draw_affine, restain, vary_appearance, warp
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.candidates import Candidates, Segmenter, peaks
from mitoray.io.images import Image
from mitoray.models.config import STRIDE_PX, SecondStageConfig, TrainingSettings
from mitoray.progress import show_progress

DISC_UM, IGNORED_UM = 3.5, 6.5
NEIGHBOURS_UM = 9.0, 24.0
"""Cells this far from a patch's centre are taken for no mitoses; further ones stay unknown.

They are the only look-alikes in the colours of a set of positive patches.
"""

MINING_MM2, MINING_PATCHES, MINING_CUT = 40, 5000, -3.0


@dataclass(frozen=True)
class Diet:
    """`shares` are relative weights of the kinds of place; one that the data lacks drops out."""

    shares: Mapping[str, float]
    most_shrunk: float
    mined_per_mitosis: int


SEGMENTER_DIET = Diet(
    {
        "mitoses": 0.40,
        "false alarms": 0.38,
        "look-alikes": 0.10,
        "dark nuclei": 0.16,
        "anywhere": 0.06,
        "patches": 0.20,
        "neighbours": 0.08,
    },
    most_shrunk=1.5,  # other labs' mitoses are missed more for being small than for their colour
    mined_per_mitosis=4,
)
DIET_WITH_PATCHES = replace(SEGMENTER_DIET, most_shrunk=1.3)
REFEREE_DIET = Diet(
    {
        "mitoses": 0.25,
        "false alarms": 0.40,
        "look-alikes": 0.05,
        "dark nuclei": 0.03,
        "anywhere": 0.01,
        "patches": 0.25,
        "neighbours": 0.12,
    },
    most_shrunk=1.2,
    mined_per_mitosis=10,
)


class CropSource:
    def __init__(
        self, samples: Sequence[Sample], settings: TrainingSettings, rng: np.random.Generator
    ) -> None:
        self.samples, self.settings, self.rng = samples, settings, rng
        self.images = [
            View(s).read().at(settings.mpp) for s in show_progress("Loading images", items=samples)
        ]
        self.fields = [index for index, sample in enumerate(samples) if not sample.is_patch]
        self.patches = [index for index, sample in enumerate(samples) if sample.is_patch]
        self.diet = DIET_WITH_PATCHES if self.patches else SEGMENTER_DIET
        if isinstance(settings, SecondStageConfig):
            self.diet = REFEREE_DIET
        self.places = {
            "mitoses": _places({i: samples[i].mitoses_um for i in self.fields}),
            "look-alikes": _places({i: samples[i].lookalikes_um for i in self.fields}),
            "dark nuclei": _places({i: self._dark_nuclei(i) for i in self.fields}),
            "anywhere": _places({i: self._anywhere(i) for i in self.fields}),
            "patches": _places({i: samples[i].centre_um for i in self.patches}),
            "neighbours": _places({}),
            "false alarms": _places({}),
        }
        cells = (np.arange(settings.crop_px // STRIDE_PX) + 0.5) * STRIDE_PX - settings.crop_px / 2
        self.cells_px = np.stack(np.meshgrid(cells, cells), axis=-1).reshape(-1, 2)

    def batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pixels, targets, and a mask of the cells whose target is known."""
        kinds = [kind for kind, places in self.places.items() if len(places)]
        shares = np.array([self.diet.shares[kind] for kind in kinds])
        drawn = self.rng.choice(kinds, self.settings.crops_per_step, p=shares / shares.sum())
        crops = [self._crop(self.rng.choice(self.places[kind])) for kind in drawn]
        pixels, targets, known = map(np.stack, zip(*crops, strict=True))
        return pixels, targets, known

    def mine(self, segmenter: Segmenter, restained: bool = False) -> None:
        """Adds the places where `segmenter` is most wrong to those that crops are drawn from."""
        order = self.rng.permutation(self.fields)
        area_before = np.cumsum([0] + [self.samples[i].area_mm2 for i in order[:-1]])
        points, logits, neighbours = {}, [], {}

        def seen(index: int) -> Candidates:
            image = self.images[index]
            if restained:
                image = Image(restain(image.pixels, self.rng), image.mpp)
            return segmenter.candidates(image, MINING_CUT)

        for index in show_progress("Mining false alarms", items=order[area_before < MINING_MM2]):
            found = seen(index)
            gaps = nearest_distance(found.points_um, self.samples[index].mitoses_um)
            wrong = found[gaps > MATCH_RADIUS_UM]
            points[index] = wrong.points_um
            logits.append(wrong.logits)
        for index in self.rng.permutation(self.patches)[:MINING_PATCHES]:
            own_um = seen(index).points_um
            gaps = nearest_distance(own_um, self.samples[index].centre_um)
            neighbours[index] = own_um[(gaps > NEIGHBOURS_UM[0]) & (gaps < NEIGHBOURS_UM[1])]
        self.places["neighbours"] = np.vstack([self.places["neighbours"], _places(neighbours)])
        count = self.diet.mined_per_mitosis * len(self.places["mitoses"])
        worst = _places(points)[np.argsort(-np.concatenate(logits))[:count]]
        self.places["false alarms"] = np.vstack([self.places["false alarms"], worst])

    def _anywhere(self, index: int) -> np.ndarray:
        count = 1 + int(500 * self.samples[index].area_mm2)
        return self.rng.random((count, 2)) * self.images[index].size_um

    def _dark_nuclei(self, index: int) -> np.ndarray:
        coarse = self.images[index].at(2.0)
        darkness = 255 - cv2.GaussianBlur(coarse.pixels[..., 0].astype(np.float32), (0, 0), 1)
        return peaks(darkness / 255, coarse.mpp, float(np.quantile(darkness, 0.97)) / 255).points_um

    def _crop(self, place: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sample, image = self.samples[int(place[0])], self.images[int(place[0])]
        side_px = self.settings.crop_px
        centre_um = place[1:] + self.rng.uniform(-0.3, 0.3, 2) * side_px * image.mpp
        turn = draw_affine(self.rng, self.diet.most_shrunk)
        pixels = warp(image.pixels, centre_um / image.mpp, turn, side_px)
        cells_um = centre_um + self.cells_px @ turn.T * image.mpp
        gaps = _gaps_um(cells_um, sample, centre_um, side_px * image.mpp)
        known = (gaps <= DISC_UM) | (gaps > IGNORED_UM)
        known &= ((cells_um >= 0) & (cells_um <= image.size_um)).all(axis=1)
        if sample.is_patch:
            known &= nearest_distance(cells_um, sample.centre_um) <= NEIGHBOURS_UM[1]
        shape = (side_px // STRIDE_PX,) * 2
        pixels = vary_appearance(pixels, self.rng, self.settings.stain_jitter)
        return pixels, (gaps <= DISC_UM).reshape(shape), known.reshape(shape)


def _gaps_um(
    cells_um: np.ndarray, sample: Sample, near_um: np.ndarray, reach_um: float
) -> np.ndarray:
    """From each cell to a mitosis, such that a drawn outline lies where a disc's edge would."""
    centres = sample.mitoses_um[nearest_distance(sample.mitoses_um, near_um[None]) < 2 * reach_um]
    rings = [ring for ring in sample.outlines_um if np.hypot(*(ring[0] - near_um)) < 2 * reach_um]
    gaps = np.full(len(cells_um), np.inf)
    if rings:
        import shapely

        drawn = shapely.multipolygons([shapely.Polygon(ring) for ring in rings])
        # Its centre stays a target, so that no outline slips between the cells.
        inside = shapely.intersects_xy(drawn, *cells_um.T) | (
            nearest_distance(cells_um, centres) < 1.5
        )
        gaps = np.where(inside, 0, DISC_UM + shapely.distance(drawn, shapely.points(cells_um)))
        centres = centres[~shapely.intersects_xy(shapely.buffer(drawn, DISC_UM), *centres.T)]
    return np.minimum(gaps, nearest_distance(cells_um, centres))


def _places(points_um: dict[int, np.ndarray]) -> np.ndarray:
    """Rows of (image, x, y)."""
    rows = [np.insert(points, 0, index, axis=1) for index, points in points_um.items()]
    return np.vstack([np.empty((0, 3)), *rows])
