"""`inspect`: what would be read."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from mitoray.common.files import write_atomically
from mitoray.common.progress import bar
from mitoray.common.storage import Paths, as_paths, reachable
from mitoray.common.threads import in_threads
from mitoray.data.dataset import read_dataset
from mitoray.data.drawing import drawn
from mitoray.data.folders import Folder
from mitoray.data.listing import OVERVIEW_SUFFIX
from mitoray.data.records import Dataset, Sample, distinct_names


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


def read_data(data: Paths, mpp: float | None, decode: bool = True) -> Dataset:
    return read_dataset([Folder(path=path) for path in as_paths(data)], mpp, decode)


def _draw(samples: Sequence[Sample], folder: Path) -> None:
    def write(named: tuple[str, Sample]) -> None:
        write_atomically(folder / f"{named[0]}{OVERVIEW_SUFFIX}", drawn(named[1]))

    named = list(zip(distinct_names(samples), samples, strict=True))
    list(bar("Drawing", len(named), in_threads(write, named)))


def inspect(data: Paths, *, mpp: float | None = None, draw: str | Path | None = None) -> Summary:
    """Reads every image and annotation as `train` would, and counts them.

    `draw` is a folder for pictures of the images with their marks.
    """
    dataset = read_data(data, mpp, decode=draw is None)
    if draw is not None:
        _draw(dataset.samples, reachable(draw))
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
