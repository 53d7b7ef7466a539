"""Scores a model on annotated images, with intervals and a row for each case."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator

from mitoray.data.samples import Dataset, Sample
from mitoray.errors import UsageError
from mitoray.evaluation.metrics import Outcome, Ranking, calibration_error, count_metrics, judge
from mitoray.inference.bundle import Manifest
from mitoray.inference.candidates import Candidates
from mitoray.numerics import ratio

DRAWS = 1000
CASES_FOR_INTERVALS = 5
FIELD_MEASURES = ("f1", "precision", "recall")
PATCH_MEASURES = ("balanced_accuracy", "recall", "specificity", "precision", "f1", "mcc")
NAMES = {
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
    "balanced_accuracy": "Balanced accuracy",
    "mcc": "MCC",
    "average_precision": "Average precision",
    "auc": "AUC",
}

Figure = Annotated[
    float | None, BeforeValidator(lambda value: None if value is None or np.isnan(value) else value)
]
"""None where the data leaves it undefined, as precision is when nothing was detected."""


class Scores(BaseModel, frozen=True):
    """`intervals` are 95% bootstrap intervals. A figure that does not apply is None."""

    images: int
    tp: int
    fp: int
    fn: int
    tn: int | None = None
    f1: Figure
    precision: Figure
    recall: Figure
    specificity: Figure = None
    balanced_accuracy: Figure = None
    mcc: Figure = None
    intervals: dict[str, tuple[float, float]]


class CaseScores(Scores, frozen=True):
    case: str


class Evaluation(Scores, frozen=True):
    kind: Literal["fields", "patches"]
    average_precision: Figure
    auc: Figure = None
    candidate_recall: Figure = None
    segmenter_f1: Figure = None
    segmenter_best_f1: Figure = None
    calibration_error: Figure = None
    threshold: float
    resampled: Literal["cases", "images"]
    cases: list[CaseScores]
    model: str
    seen_in_training: int
    notes: list[str]
    report: str | None = None

    @property
    def headlines(self) -> tuple[str, ...]:
        """The figures to show, the main one first."""
        if self.kind == "fields":
            return *FIELD_MEASURES, "average_precision"
        return "balanced_accuracy", "recall", "specificity", "mcc", "auc"


def by_case(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.sample.case].append(outcome)
    return dict(sorted(groups.items()))


def score_cases(outcomes: Sequence[Outcome], threshold: float) -> list[CaseScores]:
    return [
        CaseScores.model_validate(
            {"case": case, **figures(group, threshold, list(range(len(group))), ranked=False)}
        )
        for case, group in by_case(outcomes).items()
    ]


def figures(
    outcomes: Sequence[Outcome], threshold: float, units: Sequence[object], ranked: bool
) -> dict[str, object]:
    """The fields of `Scores`. Images of one unit are resampled together."""
    patches = outcomes[0].sample.is_patch
    measures = PATCH_MEASURES if patches else FIELD_MEASURES
    counts = np.array([outcome.counts(threshold) for outcome in outcomes])
    weights = _bootstrap(units)
    at_threshold = count_metrics(*(weights @ counts).T)
    drawn = {name: at_threshold[name] for name in measures}
    if ranked:
        drawn |= _ranked(Ranking(outcomes), weights, with_auc=patches)
    tp, fn, fp, tn = counts.sum(axis=0).tolist()
    intervals = {
        name: np.nanquantile(values[1:], (0.025, 0.975)).tolist()
        for name, values in drawn.items()
        # Draws that all agree, as those of one image do, would claim a certainty that is not there.
        if not np.isnan(values[0]) and np.nanmax(values) > np.nanmin(values)
    }
    totals = {"images": len(outcomes), "tp": tp, "fn": fn, "fp": fp, "tn": tn if patches else None}
    return {**totals, **{name: float(v[0]) for name, v in drawn.items()}, "intervals": intervals}


def _bootstrap(units: Sequence[object]) -> np.ndarray:
    """How often each image counts: once in the first row, and as drawn in the others."""
    names, unit_of = np.unique(np.array(units), return_inverse=True)
    chances = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(0).multinomial(len(names), chances, DRAWS)
    return np.vstack([np.ones(len(units)), drawn[:, unit_of]])


def _ranked(ranking: Ranking, weights: np.ndarray, with_auc: bool) -> dict[str, np.ndarray]:
    measures = {"average_precision": ranking.average_precision}
    if with_auc:
        measures["auc"] = ranking.auc
    rows = []
    for draw in weights:
        ranking.weigh(draw)
        rows.append([measure() for measure in measures.values()])
    return dict(zip(measures, np.array(rows).T, strict=True))


Answer = tuple[Sample, Candidates, np.ndarray]
"""An image, its candidates and their probabilities."""


@dataclass(frozen=True)
class Assessment:
    evaluation: Evaluation
    outcomes: list[Outcome]


def check_comparable(data: Dataset, positive: Sequence[str], detects: bool) -> None:
    """Refuses data that asks another question than the model answers."""
    place = data.samples[0].path.parent
    if tuple(positive) != data.positive:
        raise UsageError(
            f"{place}: its positive labels ({', '.join(data.positive)}) are not the model's"
            f" ({', '.join(positive)}). Set 'positive' and 'negative' in its dataset.yaml."
        )
    if data.fields and len(data.fields) < len(data.samples):
        raise UsageError("Fields and patches have different scores. Evaluate them separately.")
    if data.fields and not detects:
        raise UsageError(
            f"{place}: holds fields, which a model trained on patches alone cannot search."
            " Evaluate it on class folders of patches."
        )


def seen_in_training(samples: Sequence[Sample], manifest: Manifest) -> int:
    images, cases = set(manifest.origin.images), set(manifest.origin.cases)
    return sum(sample.digest in images or sample.case in cases for sample in samples)


def assess(answers: Iterable[Answer], manifest: Manifest) -> Assessment:
    outcomes, alone = [], []
    for sample, candidates, chances in answers:
        outcomes.append(judge(sample, candidates.points_um, chances))
        alone.append(judge(sample, candidates.points_um, candidates.logits))
    samples = [outcome.sample for outcome in outcomes]
    cases = [sample.case for sample in samples]
    by_cases = len(set(cases)) >= CASES_FOR_INTERVALS
    threshold = manifest.decision.threshold
    values = figures(outcomes, threshold, cases if by_cases else range(len(cases)), ranked=True)
    if manifest.segmenter and not samples[0].is_patch:
        values |= _segmenter_alone(alone, manifest.segmenter.alone_logit)
    seen = seen_in_training(samples, manifest)
    values |= {
        "kind": "patches" if samples[0].is_patch else "fields",
        "threshold": threshold,
        "calibration_error": calibration_error(outcomes),
        "resampled": "cases" if by_cases else "images",
        "cases": score_cases(outcomes, threshold),
        "model": manifest.model_id,
        "seen_in_training": seen,
        "notes": _notes(samples, seen, manifest),
    }
    return Assessment(Evaluation.model_validate(values), outcomes)


def _segmenter_alone(outcomes: list[Outcome], threshold: float) -> dict[str, object]:
    ranking = Ranking(outcomes)
    counts = np.sum([outcome.counts(threshold) for outcome in outcomes], axis=0)
    return {
        "candidate_recall": float(ratio(ranking.tp.max(initial=0), ranking.positives)),
        "segmenter_f1": float(count_metrics(*counts)["f1"]),
        "segmenter_best_f1": float(ranking.metrics()["f1"].max(initial=0)),
    }


def _notes(samples: list[Sample], seen: int, manifest: Manifest) -> list[str]:
    notes = []
    if seen:
        notes.append(
            f"{seen} of these {len(samples)} images are training data, or share a case with it."
            " The figures are inflated, and do not show the model's quality."
        )
    if manifest.origin.synthetic:
        notes.append("The model was trained on synthetic tissue. It says nothing of real tissue.")
    cases = len({sample.case for sample in samples})
    if cases < CASES_FOR_INTERVALS:
        notes.append(
            f"With {cases} case{'s' * (cases > 1)}, intervals come from resampling images."
            " They leave out how much cases differ, so other cases may score outside them."
        )
    if any(sample.is_own_case for sample in samples):
        notes.append(
            "Images without a case count as a case each. If a patient gave several, the figures"
            " may be optimistic: sort them into subfolders, or set 'case' in dataset.yaml."
        )
    return notes
