"""Pictures of hits, misses and false alarms."""

import base64
import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image as Pillow

from mitoray.common.errors import MitorayError
from mitoray.data.images import Image
from mitoray.data.records import Sample
from mitoray.data.views import View
from mitoray.evaluation.outcomes import Outcome

SHOWN = 16
SIDE_PX, SIDE_UM = 128, 32


@dataclass(frozen=True)
class Cell:
    """`probability` is None for a mitosis that never became a candidate."""

    sample: Sample
    point_um: np.ndarray
    probability: float | None


@dataclass(frozen=True)
class Shelf:
    title: str
    total: int
    pictures: list[tuple[Cell, str]]


def gallery(outcomes: Sequence[Outcome], threshold: float) -> list[Shelf]:
    """Each shelf is spread evenly over its range of probabilities, not picked for its looks."""
    cells: dict[str, list[Cell]] = {"Hits": [], "Misses": [], "False alarms": []}
    for outcome in outcomes:
        called = outcome.scores >= threshold
        for index in np.flatnonzero(called | outcome.hits):
            title = (
                "False alarms" if not outcome.hits[index] else "Hits" if called[index] else "Misses"
            )
            cells[title].append(
                Cell(outcome.sample, outcome.points_um[index], outcome.scores[index])
            )
        for point_um in np.delete(outcome.sample.mitoses_um, outcome.found[outcome.hits], axis=0):
            cells["Misses"].append(Cell(outcome.sample, point_um, None))
    read = functools.lru_cache(1)(_image_if_there)
    shelves = []
    for title, group in cells.items():
        group.sort(key=lambda cell: -(cell.probability or 0))
        picks = np.linspace(0, len(group) - 1, min(SHOWN, len(group))).round().astype(int)
        shown = ((group[pick], read(group[pick].sample)) for pick in picks)
        pictures = [(cell, _picture(image, cell)) for cell, image in shown if image]
        shelves.append(Shelf(title, len(group), pictures))
    return shelves


def _image_if_there(sample: Sample) -> Image | None:
    """A run can be tuned from its cache after its images have moved."""
    try:
        return View(sample).read()
    except MitorayError:
        return None


def _picture(image: Image, cell: Cell) -> str:
    patch = image.patches(cell.point_um[None], SIDE_PX, SIDE_UM / SIDE_PX)[0]
    jpeg = io.BytesIO()
    Pillow.fromarray(patch).save(jpeg, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
