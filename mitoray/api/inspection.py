"""`inspect`: what would be read."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.data.discovery import read_dataset
from mitoray.data.samples import Dataset, Sample, distinct_names
from mitoray.device import map_in_threads
from mitoray.io.folders import OVERVIEW_SUFFIX, Folder
from mitoray.progress import show_progress
from mitoray.storage import Paths, as_paths, reach_path, write_atomically

LONGEST_PX, RING_UM = 4000, 9
GREEN, BLUE, YELLOW = (0, 190, 0), (0, 110, 255), (255, 235, 0)


def drawn(sample: Sample) -> bytes:
    """A JPEG: mitoses ringed in green and look-alikes in blue, with any outlines in yellow."""
    image = sample.read()
    image = image.at(max(image.mpp, image.size_um.max() / LONGEST_PX))
    pixels, width = image.pixels.copy(), max(1, round(0.7 / image.mpp))
    for points_um, colour in (sample.mitoses_um, GREEN), (sample.lookalikes_um, BLUE):
        for centre in np.rint(points_um / image.mpp).astype(int).tolist():
            cv2.circle(pixels, centre, round(RING_UM / image.mpp), colour, width, cv2.LINE_AA)
    rings = [np.rint(ring / image.mpp).astype(np.int32) for ring in sample.outlines_um]
    cv2.polylines(pixels, rings, True, YELLOW, 1, cv2.LINE_AA)
    return bytes(cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1])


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
    list(show_progress("Drawing", len(named), map_in_threads(write, named)))


def inspect(data: Paths, *, mpp: float | None = None, draw: str | Path | None = None) -> Summary:
    """Reads every image and annotation as `train` would, and counts them.

    `draw` is a folder for pictures of the images with their marks.
    """
    dataset = read_data(data, mpp, decode=draw is None)
    if draw is not None:
        _draw(dataset.samples, reach_path(draw))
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
