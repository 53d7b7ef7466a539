"""The metrics that a search can aim at, and the threshold that serves each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mitoray.evaluation.metrics import (
    THRESHOLDS,
    Outcome,
    Ranking,
    choose_threshold,
    count_metrics,
)
from mitoray.numerics import ratio

MetricName = Literal[
    "average_precision", "auc", "f1", "balanced_accuracy", "recall_at_precision", "count_error"
]
ONLY_FOR = {"auc": "patches", "balanced_accuracy": "patches", "count_error": "fields"}
"""A field has no true negatives to count, and a patch no count to get wrong."""

TITLES = {
    "average_precision": "average precision",
    "auc": "AUC",
    "f1": "F1",
    "balanced_accuracy": "balanced accuracy",
    "recall_at_precision": "recall at a precision of {precision:g}",
    "count_error": "1 less the count's error",
}
AT_A_THRESHOLD: dict[MetricName, MetricName] = {
    "average_precision": "f1",
    "auc": "balanced_accuracy",
}


@dataclass(frozen=True)
class Metric:
    """What a search raises. The count's error is taken from 1, so that higher is always better."""

    name: MetricName
    precision: float = 0.8

    @classmethod
    def usual(cls, is_detection: bool) -> "Metric":
        return cls("average_precision" if is_detection else "auc")

    @property
    def title(self) -> str:
        return TITLES[self.name].format(precision=self.precision)

    @property
    def deciding(self) -> "Metric":
        """The metric that the threshold serves. A ranking's own depends on none."""
        return Metric(AT_A_THRESHOLD.get(self.name, self.name), self.precision)

    def score(self, ranking: Ranking) -> float:
        """Returns the value at the threshold that suits the ranking."""
        if self.name == "average_precision":
            return ranking.average_precision()
        if self.name == "auc":
            return ranking.auc()
        if self.name == "count_error":
            return 1 - ranking.count_error()
        figures = ranking.metrics()
        if self.name == "recall_at_precision":
            return float(figures["recall"][figures["precision"] >= self.precision].max(initial=0))
        return float(np.nan_to_num(figures[self.name]).max(initial=0))

    def decide(self, outcomes: Sequence[Outcome], threshold: float) -> float:
        """Returns the deciding metric at a threshold. Below its precision, a recall is void."""
        counts = np.array([outcome.count(threshold) for outcome in outcomes])
        tp, fn, fp, _ = counts.T
        figures = count_metrics(*counts.sum(axis=0))
        if self.name == "count_error":
            return 1 - float(ratio(np.abs(fp - fn).sum(), np.sum(tp + fn)))
        if self.name == "recall_at_precision":
            shortfall = self.precision - float(np.nan_to_num(figures["precision"]))
            return -shortfall if shortfall > 0 else float(figures["recall"])
        return float(np.nan_to_num(figures[self.deciding.name]))

    def choose_threshold(self, probabilities: np.ndarray, positives: int) -> float:
        """Returns the threshold at which calibrated probabilities expect the best value."""
        if self.name == "recall_at_precision":
            ranked = np.sort(probabilities)[::-1]
            expected = np.cumsum(ranked) / np.arange(1, len(ranked) + 1)
            return float(np.clip(ranked[expected >= self.precision].min(initial=1), *THRESHOLDS))
        measure = "count_ratio" if self.name == "count_error" else self.deciding.name
        return choose_threshold(probabilities, positives, measure)
