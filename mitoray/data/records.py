"""What a data set is made of."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mitoray.common.files import digest_of, fingerprint_of, key_of
from mitoray.data.images import Image
from mitoray.data.reading import open_raster
from mitoray.data.regions import Region


def content_key(path: Path, region: Region | None) -> str:
    """A region's starts as its slide's does, so the regions of a slide are one `own_case`."""
    if region is None:
        return digest_of(path)
    slide = fingerprint_of(path)
    return slide[:8] + key_of(slide, vars(region))[:12]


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
        return key_of(self.digest, self.mpp, marks, self.is_patch)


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
