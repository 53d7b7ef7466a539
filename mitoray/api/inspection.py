"""`inspect`: what would be read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mitoray.common.storage import reachable
from mitoray.data.dataset import read_dataset
from mitoray.data.folders import Folder
from mitoray.data.records import Dataset

Paths = str | Path | Sequence[str | Path]


class CaseSummary(BaseModel, frozen=True):
    case: str
    images: int
    mitoses: int


class Summary(BaseModel, frozen=True):
    """`mitoses` counts the positive marks and patches, whose labels are `positive`."""

    images: int
    fields: int
    patches: int
    cases: int
    mitoses: int
    lookalikes: int
    area_mm2: float
    mpp: list[float]
    positive: tuple[str, ...]
    by_case: list[CaseSummary]


def as_paths(given: Paths) -> list[Path]:
    listed: Any = [given] if isinstance(given, str) or hasattr(given, "iterdir") else given
    return [reachable(path) for path in listed]


def read_data(data: Paths, mpp: float | None) -> Dataset:
    return read_dataset([Folder(path=path) for path in as_paths(data)], mpp)


def inspect(data: Paths, *, mpp: float | None = None) -> Summary:
    """Reads every image and annotation as `train` would, and counts them."""
    dataset = read_data(data, mpp)
    cases: dict[str, list[int]] = {case: [] for case in dataset.cases}
    for sample in dataset.samples:
        cases[sample.case].append(len(sample.mitoses_um))
    return Summary(
        images=len(dataset.samples),
        fields=len(dataset.fields),
        patches=len(dataset.samples) - len(dataset.fields),
        cases=len(cases),
        mitoses=dataset.mitoses,
        lookalikes=sum(len(sample.lookalikes_um) for sample in dataset.samples),
        area_mm2=round(sum(sample.area_mm2 for sample in dataset.samples), 4),
        mpp=sorted({sample.mpp for sample in dataset.samples}),
        positive=dataset.positive,
        by_case=[CaseSummary(case=c, images=len(n), mitoses=sum(n)) for c, n in cases.items()],
    )
