"""`inspect`: what would be read."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample, count_positives, name_distinctly
from mitoray.device import map_in_threads
from mitoray.io.file_kinds import OVERVIEW_SUFFIX
from mitoray.progress import show_progress
from mitoray.storage import Paths, reach_path, write_atomically
from mitoray.training.defaults import resolve_for
from mitoray.training.flow import list_stages
from mitoray.training.plan import Plan, plan_splits
from mitoray.training.stages import estimate_disk

LONGEST_PX, RING_UM = 4000, 9
GREEN, BLUE, YELLOW = (0, 190, 0), (0, 110, 255), (255, 235, 0)


def draw_marks(sample: Sample) -> bytes:
    """Returns a JPEG with mitoses ringed in green, look-alikes in blue and outlines in yellow."""
    image = sample.read()
    image = image.at(max(image.mpp, image.size_um.max() / LONGEST_PX))
    pixels = image.pixels.copy()
    width = max(1, round(0.7 / image.mpp))
    for points_um, colour in (sample.positives_um, GREEN), (sample.negatives_um, BLUE):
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
    """What data holds. `mitoses` counts the cells whose labels are `positive`."""

    images: int
    fields: int
    patches: int
    unlabelled: int
    cases: int
    mitoses: int
    lookalikes: int
    area_mm2: float
    disk_gb: float
    mpp: list[float]
    positive: tuple[str, ...]
    by_case: list[CaseSummary]


def _draw(samples: Sequence[Sample], folder: Path) -> None:
    def write(named: tuple[str, Sample]) -> None:
        write_atomically(folder / f"{named[0]}{OVERVIEW_SUFFIX}", draw_marks(named[1]))

    named = list(zip(name_distinctly(samples), samples, strict=True))
    list(show_progress("Drawing", len(named), map_in_threads(write, named)))


def inspect(data: Paths, *, mpp: float | None = None, draw: str | Path | None = None) -> Summary:
    """Reads data as `train` would, counts it, and estimates the disk that training needs.

    Args:
        data: Folders of annotated fields, or of class folders of patches.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        draw: A folder for pictures of the images with their marks.

    Raises:
        MitorayError: An image or an annotation cannot be used.
    """
    dataset = read_folders(data, mpp, decode=draw is None, for_training=True)
    if draw is not None:
        _draw(dataset.samples, reach_path(draw))
    cases: dict[str, list[int]] = {case: [] for case in dataset.cases}
    for sample in dataset.samples:
        cases[sample.case].append(len(sample.positives_um))
    config, _, inherited = resolve_for(dataset, {})
    validation, _ = plan_splits(dataset, config, inherited)
    parts = {"training": dataset, "test": dataset.with_samples(()), "validation": validation}
    plan = Plan(config=config, inherited=inherited, **parts)
    return Summary(
        images=len(dataset.samples),
        fields=len(dataset.fields),
        patches=len(dataset.patches),
        unlabelled=len(dataset.tissue),
        cases=len(cases),
        mitoses=count_positives(dataset.samples),
        lookalikes=sum(len(sample.negatives_um) for sample in dataset.samples),
        area_mm2=round(sum(sample.area_mm2 for sample in dataset.samples), 4),
        disk_gb=round(sum(estimate_disk(list_stages(plan))) / 1e9, 3),
        mpp=sorted({sample.mpp for sample in dataset.samples}),
        positive=dataset.positive,
        by_case=[CaseSummary(case=c, images=len(n), mitoses=sum(n)) for c, n in cases.items()],
    )
