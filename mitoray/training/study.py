"""The cached features as one table with its folds: all that a trial needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mitoray.classifiers.settings import Parameters
from mitoray.common.errors import MitorayError
from mitoray.common.files import key_of
from mitoray.data.records import Sample
from mitoray.evaluation.metrics import Ranking
from mitoray.evaluation.outcomes import judge
from mitoray.features.columns import Columns, Layout
from mitoray.features.settings import BackboneShape
from mitoray.geometry.matching import MATCH_RADIUS_UM
from mitoray.geometry.points import nearest_distance
from mitoray.segment.candidates import Candidates
from mitoray.training.plan import Plan
from mitoray.training.stored_networks import NetworkNotes

Embedded = tuple[Sample, Candidates, np.ndarray, np.ndarray | None]
"""With the candidates' features and, if there is a referee, its verdicts."""

FEW_ROWS = 20.0
"""Added to the size of every case, so that balancing does not blow up the smallest."""


@dataclass(frozen=True)
class Fold:
    """Row numbers to fit on and to predict, and the views that the predicted rows make up."""

    fitted: np.ndarray
    predicted: np.ndarray
    views: list[tuple[Sample, slice]]


@dataclass(frozen=True)
class Study:
    """A row for each candidate of each view. `key` changes whenever a trial's score could."""

    key: str
    features: np.ndarray
    layout: Layout
    cases: np.ndarray
    points_um: np.ndarray
    prior: np.ndarray
    verdicts: np.ndarray | None
    labels: np.ndarray
    folds: list[Fold]
    segmenter_weight: float
    patches_only: bool
    seed: int

    def columns(self, parameters: Parameters) -> Columns:
        return self.layout.columns(parameters["layer"], parameters["pool_um"])

    def weights(self, rows: np.ndarray | slice, parameters: Parameters) -> np.ndarray:
        """With a mean of 1. At a `case_balance` of 1, large cases count about equally."""
        labels = self.labels[rows]
        groups = 2 * self.cases[rows] + labels
        weights = (np.bincount(groups)[groups] + FEW_ROWS) ** -float(parameters["case_balance"])
        weights[labels] *= float(parameters["positive_weight"]) / weights[labels].mean()
        weights[~labels] /= weights[~labels].mean()
        return np.asarray(weights / weights.mean())

    def ranking(self, scores: np.ndarray, folds: Sequence[Fold]) -> Ranking:
        views = (view for fold in folds for view in fold.views)
        return Ranking([judge(s, self.points_um[rows], scores[rows]) for s, rows in views])

    def fold_score(self, scores: np.ndarray, fold: Fold) -> float:
        """Average precision; AUC for patches."""
        ranking = self.ranking(scores, [fold])
        return ranking.auc() if self.patches_only else ranking.average_precision()


def label_candidates(sample: Sample, points_um: np.ndarray) -> np.ndarray:
    return nearest_distance(points_um, sample.mitoses_um) <= MATCH_RADIUS_UM


def require_both_classes(labels: np.ndarray) -> np.ndarray:
    if labels.all() or not labels.any():
        raise MitorayError(
            f"The segmenter's candidates hold {'only' if labels.any() else 'no'} mitoses, so no"
            " classifier can learn from them. Check mpp and that the marks lie on the cells, and"
            " give more fields or a higher segmenter.steps."
        )
    return labels


def build_study(
    views: Sequence[Embedded], plan: Plan, sources: object, backbone: NetworkNotes[BackboneShape]
) -> Study:
    """`sources` identifies the networks that the views went through."""
    samples, candidates, features, verdicts = zip(*views, strict=True)
    sizes = [len(found) for found in candidates]
    rows = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    labels = np.concatenate([label_candidates(s, found.points_um) for s, found, *_ in views])
    require_both_classes(labels)
    patches_only = not plan.training.fields
    counted = np.array([sample.is_patch == patches_only for sample in samples])

    def fold(fitted: np.ndarray, scored: np.ndarray) -> Fold:
        numbers = (np.flatnonzero(np.repeat(mask, sizes)) for mask in (fitted, scored))
        fitted_rows, predicted_rows = numbers
        require_both_classes(labels[fitted_rows])
        return Fold(
            fitted_rows, predicted_rows, [(samples[i], rows[i]) for i in np.flatnonzero(scored)]
        )

    inside = [
        np.array([plan.folds.holds(index, sample) for sample in samples])
        for index in range(len(plan.folds.groups))
    ]
    folds = [fold(~mask, mask & counted) for mask in inside]
    config = plan.config
    weight = 0 if patches_only else config.classifier.segmenter_weight
    groups = [sorted(group) for group in plan.folds.groups]
    content = [(sample.key, sample.case) for sample in samples]
    table, layout = np.concatenate([part for part in features if len(part)]), Layout()
    if backbone.channels and (shape := backbone.shape).layers:
        layout = Layout(shape.layers, backbone.channels, shape.pool_um, table.shape[1])
    return Study(
        key=key_of(sources, content, sizes, groups, weight, config.seed),
        features=table,
        layout=layout,
        cases=np.repeat(np.unique([s.case for s in samples], return_inverse=True)[1], sizes),
        points_um=np.concatenate([found.points_um for found in candidates]),
        prior=np.concatenate([found.logits for found in candidates]),
        verdicts=None if verdicts[0] is None else np.concatenate(verdicts),
        labels=labels,
        folds=folds or [fold(np.ones_like(counted), counted)],
        segmenter_weight=weight,
        patches_only=patches_only,
        seed=config.seed,
    )
