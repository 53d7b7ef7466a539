"""A report's gallery: each case's errors and a few of its hits, the worst case first."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mitoray.data.samples import Sample, View
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import Outcome, Verdict
from mitoray.evaluation.pages import encode_jpeg
from mitoray.io.images import Raster

SIDE_PX, SIDE_UM = 128, 32
MOST_PICTURES, FEWEST_IN_A_CASE, HITS_IN_A_CASE = 600, 24, 4
NO_CASE = "Patches without a case"


@dataclass
class Cell:
    """A cell to list. `probability` is None for a mitosis that never became a candidate."""

    sample: Sample
    point_um: np.ndarray
    probability: float | None
    verdict: Verdict
    picture: str | None = None

    @property
    def place_px(self) -> list[int]:
        return list(np.rint(self.sample.corner_px + self.point_um / self.sample.mpp).astype(int))


@dataclass(frozen=True)
class Shelf:
    """A case's cells. Its errors come with the grossest first."""

    case: str
    errors: list[Cell]
    hits: list[Cell]


def build_gallery(outcomes: Sequence[Outcome], threshold: float) -> list[Shelf]:
    """Lists every cell by its case. Past `MOST_PICTURES`, errors get no picture."""
    by_case = defaultdict[str, list[Cell]](list)
    for outcome in outcomes:
        sample = outcome.sample
        case = NO_CASE if sample.kind == "patch" and sample.is_own_case else sample.case
        by_case[case] += [Cell(sample, *own) for own in outcome.list_verdicts(threshold)]
    shelves = [_shelve(case, cells, threshold) for case, cells in by_case.items() if cells]
    shelves.sort(key=lambda own: (-len(own.errors), len(own.hits), own.case))
    most = max(FEWEST_IN_A_CASE, MOST_PICTURES // max(1, len(shelves)))
    shown = [cell for own in shelves for cell in own.errors[:most] + _spread(own.hits)]
    read = functools.lru_cache(1)(_read_if_there)
    for cell in sorted(shown[:MOST_PICTURES], key=lambda own: own.sample.digest):
        if raster := read(cell.sample):
            cell.picture = encode_jpeg(raster.view(cell.point_um, SIDE_PX, SIDE_UM / SIDE_PX))
    return shelves


def _shelve(case: str, cells: list[Cell], threshold: float) -> Shelf:
    cells = sorted(cells, key=lambda cell: -abs((cell.probability or 0) - threshold))
    hits = [cell for cell in cells if cell.verdict == "hit"]
    return Shelf(case, [cell for cell in cells if cell.verdict != "hit"], hits)


def _spread(hits: list[Cell]) -> list[Cell]:
    picks = np.linspace(0, len(hits) - 1, min(HITS_IN_A_CASE, len(hits)))
    return [hits[pick] for pick in picks.round().astype(int)]


def _read_if_there(sample: Sample) -> Raster | None:
    """Reads an image unless it has moved, as it may have before the run is tuned."""
    try:
        return Raster.of(View(sample).read())
    except MitorayError:
        return None
