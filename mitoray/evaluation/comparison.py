"""Two models on the same images: paired differences, and the cells on which they disagree."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import BaseModel

from mitoray.evaluation.metrics import Outcome
from mitoray.evaluation.scores import (
    Assessment,
    Evaluation,
    Figure,
    draw_figures,
    find_intervals,
    list_units,
)
from mitoray.geometry import match_points

Side = Literal["first", "second"]


class Difference(BaseModel, frozen=True):
    """The second model's figure less the first's, with a paired 95% interval."""

    value: Figure
    interval: tuple[float, float] | None


class Disagreement(BaseModel, frozen=True):
    """A cell that only one model calls, in its file's pixels. `positive` is the truth."""

    image: str
    x: float
    y: float
    called_by: Side
    probability: float
    positive: bool


class Comparison(BaseModel, frozen=True):
    """Two models' scores. One is `better` if the main figure's interval lies on its side of 0."""

    first: Evaluation
    second: Evaluation
    differences: dict[str, Difference]
    better: Side | None
    cells: list[Disagreement]
    notes: list[str]


def compare_assessments(first: Assessment, second: Assessment) -> Comparison:
    """Compares two models on the same images, each at its own threshold."""
    units = list_units(first.outcomes)[1]
    evaluations = [own.evaluation.without_cells() for own in (first, second)]
    thresholds = [own.threshold for own in evaluations]
    before = draw_figures(first.outcomes, thresholds[0], units, ranked=True)
    after = draw_figures(second.outcomes, thresholds[1], units, ranked=True)
    gains = {name: after[name] - before[name] for name in before}
    intervals = find_intervals(gains)
    low, high = intervals.get(first.evaluation.headlines[0], (0, 0))
    cells: list[Disagreement] = []
    for one, other in zip(first.outcomes, second.outcomes, strict=True):
        cells += _list_own_calls("first", one, other, *thresholds)
        cells += _list_own_calls("second", other, one, *thresholds[::-1])
    shared = [note for note in evaluations[0].notes if note in evaluations[1].notes]
    return Comparison(
        first=evaluations[0],
        second=evaluations[1],
        differences={
            name: Difference(value=own[0], interval=intervals.get(name))
            for name, own in gains.items()
        },
        better="second" if low > 0 else "first" if high < 0 else None,
        cells=cells,
        notes=[
            f"The {side} model: {note}"
            for side, own in zip(("first", "second"), evaluations, strict=True)
            for note in own.notes
            if note not in shared
        ]
        + shared,
    )


def _list_own_calls(
    side: Side, own: Outcome, other: Outcome, threshold: float, other_threshold: float
) -> Iterator[Disagreement]:
    """Yields the hits and the false alarms of `own` that `other` lacks."""
    is_called, is_called_too = own.scores >= threshold, other.scores >= other_threshold
    hits = np.flatnonzero(is_called & own.hits & ~np.isin(own.found, other.found[is_called_too]))
    false = np.flatnonzero(is_called & ~own.hits)
    others_um = other.points_um[is_called_too & ~other.hits]
    false = false[match_points(own.points_um[false], own.scores[false], others_um) < 0]
    for index in *hits, *false:
        x, y = (own.sample.corner_px + own.points_um[index] / own.sample.mpp).round(1).tolist()
        yield Disagreement(
            image=str(own.sample.path.absolute()),
            x=x,
            y=y,
            called_by=side,
            probability=round(float(own.scores[index]), 4),
            positive=bool(own.hits[index]),
        )
