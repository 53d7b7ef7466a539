"""An evaluation's rows for each image and each cell, and its counts against the truth."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from mitoray.evaluation.metrics import Outcome, Verdict, sum_counts
from mitoray.inference.grading import ErrorRates, mitotic_score
from mitoray.inference.quality import Condition
from mitoray.inference.results import WINDOW_MM2
from mitoray.numerics import ratio


class ImageRow(BaseModel, frozen=True):
    """One image's counts. `notes` say why `detect` would give it no score."""

    image: str
    case: str
    mpp: float
    truth: int
    count: int
    tp: int
    tissue_mm2: float | None = None
    excluded_mm2: float | None = None
    notes: list[str] = []


class CellRow(BaseModel, frozen=True):
    """A detection or a missed cell, in its file's pixels. One never proposed has no probability."""

    image: str
    x: float
    y: float
    probability: float | None
    outcome: Verdict


class ScoreAgreement(BaseModel, frozen=True):
    """Of the `cases` with a hotspot's area of tissue, those whose two densities give one score."""

    cases: int
    agreeing: int


def make_image_row(
    outcome: Outcome, threshold: float, condition: Condition | None, doubts: list[str]
) -> ImageRow:
    sample, (tp, fn, fp, _) = outcome.sample, outcome.count(threshold)
    return ImageRow(
        image=str(sample.path.absolute()),
        case=sample.case,
        mpp=sample.mpp,
        truth=tp + fn,
        count=tp + fp,
        tp=tp,
        tissue_mm2=condition and round(condition.tissue_mm2, 5),
        excluded_mm2=condition and round(sum(condition.excluded_mm2.values()), 5),
        notes=doubts,
    )


def list_cell_rows(outcome: Outcome, threshold: float) -> list[CellRow]:
    sample, rows = outcome.sample, []
    for point_um, probability, verdict in outcome.list_verdicts(threshold):
        x, y = (sample.corner_px + point_um / sample.mpp).round(1).tolist()
        told = {"x": x, "y": y, "probability": probability and round(probability, 4)}
        rows.append(CellRow(image=str(sample.path.absolute()), outcome=verdict, **told))
    return rows


def compare_counts(images: Sequence[ImageRow]) -> dict[str, object]:
    """Returns the `count_error` and the `score_agreement` of fields."""
    cases: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for row in images:
        cases[row.case] += row.truth, row.count, row.tissue_mm2 or 0
    truths, counts, _ = np.transpose(list(cases.values()))
    agreed = [
        mitotic_score(truth, area_mm2) == mitotic_score(count, area_mm2)
        for truth, count, area_mm2 in cases.values()
        if area_mm2 >= 0.9 * WINDOW_MM2  # a field of that size is never all tissue
    ]
    agreement = ScoreAgreement(cases=len(agreed), agreeing=sum(agreed)) if agreed else None
    error = float(ratio(np.abs(counts - truths).sum(), truths.sum()))
    return {"count_error": error, "score_agreement": agreement}


def measure_errors(
    earlier: ErrorRates, outcomes: Sequence[Outcome], threshold: float
) -> ErrorRates:
    """Returns a model's error rates on fields that it has not seen."""
    tp, fn, fp, _ = sum_counts(outcomes, threshold)
    return earlier.refit(tp, fp, tp + fn, sum(outcome.sample.area_mm2 for outcome in outcomes))


def summarise_doubts(images: Sequence[ImageRow]) -> list[str]:
    """Returns a note for each kind of doubt that is raised on a tenth of the images or more."""
    kinds = defaultdict(list)
    for doubt in (note for row in images for note in row.notes):
        kinds[re.sub(r"\d", "", doubt)].append(doubt)
    common = (doubts for doubts in kinds.values() if len(doubts) >= len(images) / 10)
    return [f"In {len(own)} of {len(images)} images, as in this one: {own[0]}" for own in common]
