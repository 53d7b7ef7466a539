"""What a data set is made of."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mitoray.common.files import key_of
from mitoray.data.images import Image, read_image


@dataclass(frozen=True)
class Mark:
    """One annotation, in the image's pixels."""

    x_px: float
    y_px: float
    label: str | None


@dataclass(frozen=True)
class Annotation:
    """All the marks of one image, with the image's size where the file states it."""

    source: Path
    marks: tuple[Mark, ...]
    size_px: tuple[int, int] | None = None


def own_case(path: Path, digest: str) -> str:
    """The case of an image that has none. It carries the content: two labs' 1.png differ."""
    return f"{path.stem}#{digest[:6]}"


@dataclass(frozen=True, eq=False)
class Sample:
    """An annotated field, or a patch: an image whose only mark is its centre."""

    path: Path
    digest: str
    case: str
    mpp: float
    size_px: tuple[int, int]
    mitoses_um: np.ndarray
    lookalikes_um: np.ndarray
    is_patch: bool

    def read(self) -> Image:
        return read_image(self.path, self.mpp)

    @property
    def centre_um(self) -> np.ndarray:
        """Shape (1, 2)."""
        return np.array([self.size_px]) * self.mpp / 2

    @property
    def area_mm2(self) -> float:
        return self.size_px[0] * self.size_px[1] * self.mpp**2 / 1e6

    @property
    def is_own_case(self) -> bool:
        return self.case == own_case(self.path, self.digest)

    @cached_property
    def key(self) -> str:
        """Changes with the pixels, the resolution or any mark, and with nothing else."""
        marks = self.mitoses_um.tolist(), self.lookalikes_um.tolist()
        return key_of(self.digest, self.mpp, marks, self.is_patch)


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
