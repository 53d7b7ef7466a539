"""Labelled fields and patches, and data sets of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mitoray.data.transforms import MAX_ZOOM, restain
from mitoray.errors import MitorayError
from mitoray.io.images import Image
from mitoray.io.reading import open_raster
from mitoray.io.regions import Region
from mitoray.storage import compute_key, digest_file, fingerprint_file


def content_key(path: Path, region: Region | None) -> str:
    """A region's starts as its slide's does, so the regions of a slide are one `own_case`."""
    if region is None:
        return digest_file(path)
    slide = fingerprint_file(path)
    return slide[:8] + compute_key(slide, vars(region))[:12]


def own_case(path: Path, digest: str) -> str:
    """The case of an image that has none. It carries the content: two labs' 1.png differ."""
    return f"{path.stem}#{digest[:6]}"


@dataclass(frozen=True, eq=False)
class Sample:
    """An annotated field, or a patch: an image whose only mark is its centre.

    `outlines_um` are those of the mitoses that were drawn. With `region`, it is part of a slide.
    """

    path: Path
    digest: str
    case: str
    mpp: float
    size_px: tuple[int, int]
    mitoses_um: np.ndarray
    lookalikes_um: np.ndarray
    is_patch: bool
    outlines_um: tuple[np.ndarray, ...] = ()
    region: Region | None = None

    def read(self) -> Image:
        with open_raster(self.path, self.mpp) as raster:
            return self.region.read(raster) if self.region else raster.cut((0, 0, *self.size_px))

    @property
    def corner_px(self) -> np.ndarray:
        """Where it starts in its file."""
        return np.array(self.region.box_px[:2] if self.region else (0, 0))

    @property
    def centre_um(self) -> np.ndarray:
        """Shape (1, 2)."""
        return np.array([self.size_px]) * self.mpp / 2

    @property
    def area_mm2(self) -> float:
        pixels = self.region.shape.area if self.region else self.size_px[0] * self.size_px[1]
        return pixels * self.mpp**2 / 1e6

    @property
    def is_own_case(self) -> bool:
        return self.case == own_case(self.path, self.digest) and not self.region

    @cached_property
    def key(self) -> str:
        """Changes with the pixels, the resolution or any mark, and with nothing else."""
        marks = [part.tolist() for part in (self.mitoses_um, self.lookalikes_um, *self.outlines_um)]
        return compute_key(self.digest, self.mpp, marks, self.is_patch)


def distinct_names(samples: Sequence[Sample]) -> list[str]:
    """For files about them: their own, with their content's key where those repeat."""
    counts = Counter(sample.path.stem.casefold() for sample in samples)
    return [s.path.stem + f"-{s.digest}" * (counts[s.path.stem.casefold()] > 1) for s in samples]


@dataclass(frozen=True)
class Dataset:
    samples: tuple[Sample, ...]
    positive: tuple[str, ...]

    @property
    def fields(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.is_patch]

    @property
    def scored(self) -> list[Sample]:
        """What a model is judged on: the fields, or the patches when there are no fields."""
        return self.fields or list(self.samples)

    @property
    def cases(self) -> list[str]:
        return sorted({sample.case for sample in self.samples})

    @property
    def mitoses(self) -> int:
        return sum(len(sample.mitoses_um) for sample in self.samples)

    @property
    def identity(self) -> object:
        """What a result on this data depends on: each image's content, marks and case."""
        return [(sample.key, sample.case) for sample in self.samples]

    def only(self, cases: set[str]) -> "Dataset":
        return Dataset(tuple(s for s in self.samples if s.case in cases), self.positive)

    def without(self, cases: set[str]) -> "Dataset":
        return self.only(set(self.cases) - cases)


@dataclass(frozen=True)
class View:
    """Copy 0 is the image itself. The others are restained, transposed and slightly zoomed."""

    sample: Sample
    copy: int = 0
    seed: int = 0

    @property
    def identity(self) -> object:
        """What the pixels depend on. Labels are no part of it."""
        variation = (self.copy, self.seed) if self.copy else None
        return self.sample.digest, self.sample.mpp, self.sample.is_patch, variation

    def read(self) -> Image:
        path = self.sample.path
        if not path.is_file() or content_key(path, self.sample.region) != self.sample.digest:
            raise MitorayError(
                f"{path}: has moved or changed since the run read it, or this node cannot see it."
                " Repeat 'mitoray train'."
            )
        image = self.sample.read()
        if not self.copy:
            return image
        pixels = restain(image.pixels, self._rng(1))
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1)) if self.copy % 2 else pixels
        return Image(pixels, image.mpp * self._zoom)

    def in_sample(self, points_um: np.ndarray) -> np.ndarray:
        """Where points of this view lie in the sample."""
        return (points_um[:, ::-1] if self.copy % 2 else points_um) / self._zoom

    @property
    def centre_um(self) -> np.ndarray:
        centre_um = self.sample.centre_um * self._zoom
        return centre_um[:, ::-1] if self.copy % 2 else centre_um

    @property
    def _zoom(self) -> float:
        return float(MAX_ZOOM ** self._rng(0).uniform(-0.5, 0.5)) if self.copy else 1.0

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([int(self.sample.digest, 16), self.copy, self.seed, stream])
