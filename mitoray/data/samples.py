"""Labelled fields and patches, unlabelled tissue, and data sets of them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Discriminator

from mitoray.data.transforms import MAX_ZOOM, restain
from mitoray.errors import MitorayError
from mitoray.geometry import as_points
from mitoray.io.images import Image
from mitoray.io.reading import open_raster
from mitoray.io.regions import Region
from mitoray.storage import StoredPath, compute_key, digest_file, fingerprint_file

Ring = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class LabelledCell:
    """A marked cell, with its label as the file gave it and any outlines that were drawn."""

    x_um: float
    y_um: float
    label: str
    positive: bool
    outlines_um: tuple[Ring, ...] = ()


@dataclass(frozen=True, eq=False)
class _SampleImage:
    """What all samples share. With a `region`, it is a part of a slide."""

    path: StoredPath
    digest: str
    case: str
    mpp: float
    size_px: tuple[int, int]
    cells: tuple[LabelledCell, ...]
    region: Region | None = None

    def read(self) -> Image:
        with open_raster(self.path, self.mpp) as raster:
            return self.region.read(raster) if self.region else raster.cut((0, 0, *self.size_px))

    @cached_property
    def points_um(self) -> np.ndarray:
        return as_points([(cell.x_um, cell.y_um) for cell in self.cells])

    @cached_property
    def positives_um(self) -> np.ndarray:
        """The cells that a model should find: usually the mitoses."""
        return self.points_um[[cell.positive for cell in self.cells]]

    @property
    def negatives_um(self) -> np.ndarray:
        return self.points_um[[not cell.positive for cell in self.cells]]

    @cached_property
    def outlines_um(self) -> list[np.ndarray]:
        """The outlines of those positive cells that have any."""
        rings = (ring for cell in self.cells if cell.positive for ring in cell.outlines_um)
        return list(map(as_points, rings))

    @property
    def corner_px(self) -> np.ndarray:
        """Where it starts in its file."""
        return np.array(self.region.box_px[:2] if self.region else (0, 0))

    @property
    def area_mm2(self) -> float:
        pixels = self.region.shape.area if self.region else self.size_px[0] * self.size_px[1]
        return pixels * self.mpp**2 / 1e6

    @property
    def is_own_case(self) -> bool:
        return self.case == name_own_case(self.path, self.digest) and not self.region

    @cached_property
    def key(self) -> str:
        """A hash of the pixels, the resolution, the marks, and which of those are positive."""
        marks = [self.positives_um, self.negatives_um, *self.outlines_um]
        return compute_key(type(self).__name__, self.digest, self.mpp, [m.tolist() for m in marks])


@dataclass(frozen=True, eq=False)
class Field(_SampleImage):
    """An image in which every positive cell is marked, so that all else is background."""

    kind: Literal["field"] = "field"


@dataclass(frozen=True, eq=False)
class Patch(_SampleImage):
    """An image of one labelled cell, in its centre. Nothing is known of the cells around it."""

    kind: Literal["patch"] = "patch"

    @property
    def is_lone(self) -> bool:
        """Whether it is a reviewed cell of a slide, whose neighbours may well be mitoses."""
        return self.region is not None


@dataclass(frozen=True, eq=False)
class Tissue(_SampleImage):
    """An image without marks. Nearly all of its cells are no mitoses, but a few may be."""

    kind: Literal["tissue"] = "tissue"


Sample = Annotated[Field | Patch | Tissue, Discriminator("kind")]


@dataclass(frozen=True)
class Dataset:
    """Samples, and the labels that count as positive."""

    samples: tuple[Sample, ...]
    positive: tuple[str, ...]

    @property
    def fields(self) -> list[Field]:
        return [sample for sample in self.samples if isinstance(sample, Field)]

    @property
    def patches(self) -> list[Patch]:
        return [sample for sample in self.samples if isinstance(sample, Patch)]

    @property
    def tissue(self) -> list[Tissue]:
        return [sample for sample in self.samples if isinstance(sample, Tissue)]

    @property
    def scored(self) -> Sequence[Sample]:
        """What a model is judged on: the fields, or all else when there are no fields."""
        return self.fields or self.samples

    @property
    def trains_detector(self) -> bool:
        """Whether there is background to learn from. Patches alone train a model for patches."""
        return bool(self.fields or self.tissue)

    @property
    def has_truth(self) -> bool:
        """Whether a model can be scored on it. Tissue leaves that open, unless there are fields."""
        return bool(self.fields or not self.tissue)

    @property
    def cases(self) -> list[str]:
        return sorted({sample.case for sample in self.samples})

    @property
    def identity(self) -> object:
        """What a result on this data depends on: each image's content, marks and case."""
        return [(sample.key, sample.case) for sample in self.samples]

    def with_samples(self, samples: Sequence[Sample]) -> "Dataset":
        return dataclasses.replace(self, samples=tuple(samples))


@dataclass(frozen=True)
class View:
    """A sample as it is (copy 0), or restained, transposed and slightly zoomed."""

    sample: Sample
    copy: int = 0
    seed: int = 0

    @property
    def identity(self) -> object:
        """What the pixels depend on. Labels are no part of it."""
        variation = (self.copy, self.seed) if self.copy else None
        return self.sample.digest, self.sample.mpp, self.sample.kind, variation

    def read(self) -> Image:
        """Reads the pixels, after checking that they are still those that the run read."""
        path = self.sample.path
        if not path.exists() or digest_image(path, self.sample.region) != self.sample.digest:
            raise ImageGoneError(
                f"{path}: has moved or changed since the run read it, or this node cannot see it."
                " Repeat 'mitoray train'."
            )
        image = self.sample.read()
        if not self.copy:
            return image
        pixels = restain(image.pixels, self._rng(1))
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1)) if self.copy % 2 else pixels
        return Image(pixels, image.mpp * self.zoom)

    def to_sample(self, points_um: np.ndarray) -> np.ndarray:
        """Maps points of this view to where they lie in the sample."""
        return (points_um[:, ::-1] if self.copy % 2 else points_um) / self.zoom

    @property
    def zoom(self) -> float:
        return float(MAX_ZOOM ** self._rng(0).uniform(-0.5, 0.5)) if self.copy else 1.0

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([int(self.sample.digest, 16), self.copy, self.seed, stream])


class ImageGoneError(MitorayError):
    """A run's image is no longer where, or what, it was."""


def count_positives(samples: Sequence[Sample]) -> int:
    return sum(len(sample.positives_um) for sample in samples)


def digest_image(path: Path, region: Region | None) -> str:
    """Hashes an image's content. The regions of one slide get hashes that start alike."""
    if region is None:
        return digest_file(path)
    slide = fingerprint_file(path)
    return slide[:8] + compute_key(slide, vars(region))[:12]


def name_own_case(path: Path, digest: str) -> str:
    """Names the case of an image that has none, with its content: two labs' 1.png differ."""
    return f"{path.stem}#{digest[:6]}"


def name_distinctly(samples: Sequence[Sample]) -> list[str]:
    """Returns the samples' file names, with their content's hash where those repeat."""
    counts = Counter(sample.path.stem.casefold() for sample in samples)
    return [s.path.stem + f"-{s.digest}" * (counts[s.path.stem.casefold()] > 1) for s in samples]
