"""Scores a model on annotated images, with intervals and a row for each case."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator

from mitoray.data.samples import Dataset, Field, Patch, Sample, View
from mitoray.device import map_in_threads, split_chunks
from mitoray.errors import UsageError
from mitoray.evaluation.counts import (
    CellRow,
    ImageRow,
    ScoreAgreement,
    compare_counts,
    list_cell_rows,
    make_image_row,
    summarise_doubts,
)
from mitoray.evaluation.metrics import (
    Outcome,
    Ranking,
    calibration_error,
    count_metrics,
    match_outcome,
    sum_counts,
)
from mitoray.inference.bundle import Manifest
from mitoray.inference.candidates import Cells
from mitoray.inference.counting import check_image
from mitoray.inference.pipeline import PATCHES_AT_ONCE, Pipeline
from mitoray.inference.quality import Condition
from mitoray.io.images import Raster
from mitoray.io.labels import canonicalise_labels
from mitoray.numerics import ratio
from mitoray.progress import show_progress

DRAWS = 1000
CASES_FOR_INTERVALS = 5
FIELD_MEASURES = ("f1", "precision", "recall", "count_ratio")
PATCH_MEASURES = ("balanced_accuracy", "recall", "specificity", "precision", "f1", "mcc")
NAMES = {
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "count_ratio": "Count over truth",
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
    """Counts and metrics, with 95% bootstrap `intervals`. One that does not apply is None."""

    images: int
    tp: int
    fp: int
    fn: int
    tn: int | None = None
    f1: Figure
    precision: Figure
    recall: Figure
    count_ratio: Figure = None
    specificity: Figure = None
    balanced_accuracy: Figure = None
    mcc: Figure = None
    intervals: dict[str, tuple[float, float]]


class CaseScores(Scores, frozen=True):
    case: str


class GroupScores(Scores, frozen=True):
    """The scores of those cases whose value in a column of cases.csv is `group`."""

    group: str
    cases: int
    average_precision: Figure
    auc: Figure = None
    resampled: Literal["cases", "images"]


class Evaluation(Scores, frozen=True):
    """A model's scores on a data set, with a row for each case, and each value of a column `by`.

    `count_error` is the sum of the cases' errors, without their signs, over the true count.
    """

    kind: Literal["fields", "patches"]
    average_precision: Figure
    auc: Figure = None
    candidate_recall: Figure = None
    segmenter_f1: Figure = None
    segmenter_best_f1: Figure = None
    calibration_error: Figure = None
    count_error: Figure = None
    score_agreement: ScoreAgreement | None = None
    mpp: list[float] = []
    threshold: float
    resampled: Literal["cases", "images"]
    cases: list[CaseScores]
    by_image: list[ImageRow] = []
    detections: list[CellRow] = []
    by: str | None = None
    groups: list[GroupScores] = []
    model: str
    seen_in_training: int
    notes: list[str]
    report: str | None = None

    def without_cells(self) -> Self:
        """Returns it without the rows of single cells, which can make up most of its size."""
        return self.model_copy(update={"detections": []})

    @property
    def headlines(self) -> tuple[str, ...]:
        """The figures to show, the main one first."""
        if self.kind == "fields":
            return *FIELD_MEASURES, "average_precision"
        return "balanced_accuracy", "recall", "specificity", "mcc", "auc"


def group_by_case(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.sample.case].append(outcome)
    return dict(sorted(groups.items()))


def score_cases(outcomes: Sequence[Outcome], threshold: float) -> list[CaseScores]:
    return [
        CaseScores.model_validate(
            {
                "case": case,
                **compute_figures(group, threshold, list(range(len(group))), ranked=False),
            }
        )
        for case, group in group_by_case(outcomes).items()
    ]


def draw_figures(
    outcomes: Sequence[Outcome], threshold: float, units: Sequence[object], ranked: bool
) -> dict[str, np.ndarray]:
    """Returns each figure, followed by its bootstrap draws. The same units give the same draws."""
    patches = isinstance(outcomes[0].sample, Patch)
    weights = _bootstrap(units)
    counts = np.array([outcome.count(threshold) for outcome in outcomes])
    at_threshold = count_metrics(*(weights @ counts).T)
    drawn = {name: at_threshold[name] for name in (PATCH_MEASURES if patches else FIELD_MEASURES)}
    return drawn | _rank(Ranking(outcomes), weights, with_auc=patches) if ranked else drawn


def find_intervals(drawn: dict[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    return {
        name: tuple(np.nanquantile(values[1:], (0.025, 0.975)).tolist())
        for name, values in drawn.items()
        # Draws that all agree, as those of one image do, would claim a certainty that is not there.
        if not np.isnan(values[0]) and np.nanmax(values) > np.nanmin(values)
    }


def compute_figures(
    outcomes: Sequence[Outcome], threshold: float, units: Sequence[object], ranked: bool
) -> dict[str, object]:
    """Returns the fields of `Scores`. Images of one unit are resampled together."""
    drawn = draw_figures(outcomes, threshold, units, ranked)
    tp, fn, fp, tn = sum_counts(outcomes, threshold)
    patches = isinstance(outcomes[0].sample, Patch)
    totals = {"images": len(outcomes), "tp": tp, "fn": fn, "fp": fp, "tn": tn if patches else None}
    figures = {name: float(values[0]) for name, values in drawn.items()}
    return {**totals, **figures, "intervals": find_intervals(drawn)}


def list_units(outcomes: Sequence[Outcome]) -> tuple[Literal["cases", "images"], Sequence[object]]:
    """Returns what is resampled, and each image's unit: its case, unless those are too few."""
    cases = [outcome.sample.case for outcome in outcomes]
    if len(set(cases)) >= CASES_FOR_INTERVALS:
        return "cases", cases
    return "images", range(len(cases))


def compute_pooled_figures(outcomes: Sequence[Outcome], threshold: float) -> dict[str, object]:
    """Returns the figures of several cases together."""
    resampled, units = list_units(outcomes)
    return compute_figures(outcomes, threshold, units, ranked=True) | {"resampled": resampled}


def _bootstrap(units: Sequence[object]) -> np.ndarray:
    """Returns how often each image counts: once in the first row, and as drawn in the others."""
    names, unit_of = np.unique(np.array(units), return_inverse=True)
    shares = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(0).multinomial(len(names), shares, DRAWS)
    return np.vstack([np.ones(len(units)), drawn[:, unit_of]])


def _rank(ranking: Ranking, weights: np.ndarray, with_auc: bool) -> dict[str, np.ndarray]:
    measures = {"average_precision": ranking.average_precision}
    if with_auc:
        measures["auc"] = ranking.auc
    rows = []
    for draw in weights:
        ranking.weigh(draw)
        rows.append([measure() for measure in measures.values()])
    return dict(zip(measures, np.array(rows).T, strict=True))


@dataclass(frozen=True)
class Prediction:
    """An image with its scored cells and, if it was scanned, its condition and its stain."""

    sample: Sample
    cells: Cells
    condition: Condition | None = None
    stain: np.ndarray | None = None


@dataclass(frozen=True)
class Assessment:
    evaluation: Evaluation
    outcomes: list[Outcome]

    @property
    def counts(self) -> list[int]:
        """TP, FN, FP and TN at the evaluation's threshold."""
        return sum_counts(self.outcomes, self.evaluation.threshold)


def check_comparable(data: Dataset, positive: Sequence[str], detects: bool) -> None:
    """Refuses data that asks another question than the model answers."""
    place = data.samples[0].path.parent
    if canonicalise_labels(positive) != canonicalise_labels(data.positive):
        raise UsageError(
            f"{place}: its positive labels ({', '.join(data.positive)}) are not the model's"
            f" ({', '.join(positive)}). Set 'positive' and 'negative' in its dataset.yaml: if they"
            " are kinds of mitosis, add 'mitosis' to that list."
        )
    if data.fields and data.patches:
        raise UsageError("Fields and patches have different scores. Evaluate them separately.")
    if data.fields and not detects:
        raise UsageError(
            f"{place}: holds fields, which a model trained on patches alone cannot search."
            " Evaluate it on class folders of patches."
        )


def find_seen(samples: Sequence[Sample], manifest: Manifest) -> list[bool]:
    """Tells of each sample whether the model has trained on it, or on its case."""
    seen = manifest.origin.list_seen()
    images, cases = set(seen["images"]), set(seen["cases"])
    return [sample.digest in images or sample.case in cases for sample in samples]


def predict(pipeline: Pipeline, samples: Sequence[Sample]) -> Iterator[Prediction]:
    """Takes fields, or else patches, through the pipeline."""

    def predict_fields(group: list[Sample]) -> list[Prediction]:
        scans = ((field, pipeline.scan(Raster.of(View(field).read()))) for field in group)
        return [Prediction(field, own.cells, own.condition, own.stain) for field, own in scans]

    def predict_patches(group: list[Sample]) -> list[Prediction]:
        cells = pipeline.judge(
            pipeline.extractor.propose_centres([patch.read() for patch in group])
        )
        return list(map(Prediction, group, cells.split([1] * len(group))))

    is_patches = isinstance(samples[0], Patch)
    job, size = (predict_patches, PATCHES_AT_ONCE) if is_patches else (predict_fields, 1)
    groups = map_in_threads(job, split_chunks(samples, size), pipeline.device)
    return iter(show_progress("Searching", len(samples), chain.from_iterable(groups)))


def assess(predictions: Iterable[Prediction], manifest: Manifest) -> Assessment:
    """Scores predictions on fields, or on patches, at the model's threshold."""
    outcomes, alone, images = [], [], []
    for prediction in predictions:
        sample, cells, condition = prediction.sample, prediction.cells, prediction.condition
        outcomes.append(match_outcome(sample, cells.points_um, cells.probabilities))
        doubts = check_image(condition, prediction.stain, cells, manifest)[0] if condition else []
        images.append(make_image_row(outcomes[-1], manifest.threshold, condition, doubts))
        if isinstance(sample, Field):
            alone.append(match_outcome(sample, cells.points_um, cells.logits["segmenter"]))
    samples = [outcome.sample for outcome in outcomes]
    threshold = manifest.threshold
    values = summarise(outcomes, images, threshold)
    if alone and manifest.segmenter_threshold is not None:
        values |= _score_segmenter(alone, manifest.segmenter_threshold)
    seen = sum(find_seen(samples, manifest))
    notes = list_notes(samples, images, seen)
    if manifest.origin.synthetic:
        notes.append("The model was trained on synthetic tissue. It says nothing of real tissue.")
    values |= {
        "detections": [row for outcome in outcomes for row in list_cell_rows(outcome, threshold)],
        "model": manifest.model_id,
        "seen_in_training": seen,
        "notes": notes,
    }
    return Assessment(Evaluation.model_validate(values), outcomes)


def summarise(
    outcomes: Sequence[Outcome], images: Sequence[ImageRow], threshold: float
) -> dict[str, object]:
    """Returns those fields of an `Evaluation` that follow from the outcomes alone."""
    is_fields = isinstance(outcomes[0].sample, Field)
    return {
        **compute_pooled_figures(outcomes, threshold),
        **(compare_counts(images) if is_fields else {}),
        "kind": "fields" if is_fields else "patches",
        "threshold": threshold,
        "calibration_error": calibration_error(outcomes),
        "cases": score_cases(outcomes, threshold),
        "mpp": sorted({outcome.sample.mpp for outcome in outcomes}),
        "by_image": images,
    }


def _score_segmenter(outcomes: list[Outcome], threshold: float) -> dict[str, object]:
    ranking = Ranking(outcomes)
    counts = sum_counts(outcomes, threshold)
    return {
        "candidate_recall": float(ratio(ranking.tp.max(initial=0), ranking.positives)),
        "segmenter_f1": float(count_metrics(*counts)["f1"]),
        "segmenter_best_f1": float(ranking.metrics()["f1"].max(initial=0)),
    }


def list_notes(samples: Sequence[Sample], images: Sequence[ImageRow], seen: int) -> list[str]:
    """Returns what limits the worth of these images' figures. `seen` of them trained the model."""
    notes = summarise_doubts(images)
    if seen:
        notes.append(
            f"{seen} of these {len(samples)} images are training data, or share a case with it."
            " The figures are inflated, and do not show the model's quality."
        )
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
