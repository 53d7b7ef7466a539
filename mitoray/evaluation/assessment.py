"""Judges a model on annotated images, and says what the figures are worth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mitoray.common.errors import UsageError
from mitoray.common.numbers import ratio
from mitoray.data.records import Dataset, Sample
from mitoray.evaluation.metrics import Ranking, calibration_error, count_metrics
from mitoray.evaluation.outcomes import Outcome, judge
from mitoray.evaluation.scores import CASES_FOR_INTERVALS, Evaluation, figures, score_cases
from mitoray.pipeline.manifest import Manifest
from mitoray.segment.candidates import Candidates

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
