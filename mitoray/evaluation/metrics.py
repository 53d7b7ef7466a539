"""Metrics from counts, and from the ranking of scores. An undefined metric is NaN."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mitoray.data.samples import Sample
from mitoray.geometry import MATCH_RADIUS_UM, match_points, nearest_distance
from mitoray.numerics import ratio

Verdict = Literal["hit", "miss", "false alarm"]


@dataclass(frozen=True)
class Outcome:
    """What a model said of one image's candidates, and how many `positives` the image has.

    `found` is the index of the positive that each candidate found, or -1.
    """

    sample: Sample
    points_um: np.ndarray
    scores: np.ndarray
    found: np.ndarray
    positives: int

    @property
    def hits(self) -> np.ndarray:
        return self.found >= 0

    def count(self, threshold: float) -> tuple[int, int, int, int]:
        """Returns TP, FN, FP and TN. In a field, a true negative is a rejected candidate."""
        called = self.scores >= threshold
        tp, fp = int(np.sum(called & self.hits)), int(np.sum(called & ~self.hits))
        return tp, self.positives - tp, fp, int(np.sum(~called & ~self.hits))

    def list_verdicts(self, threshold: float) -> Iterator[tuple[np.ndarray, float | None, Verdict]]:
        """Yields each detection and each missed positive: its place, any score, and what it is."""
        called = self.scores >= threshold
        for index in np.flatnonzero(called | self.hits):
            on_positive: Verdict = "hit" if called[index] else "miss"
            verdict = on_positive if self.hits[index] else "false alarm"
            yield self.points_um[index], float(self.scores[index]), verdict
        for point_um in np.delete(self.sample.positives_um, self.found[self.hits], axis=0):
            yield point_um, None, "miss"


def match_outcome(sample: Sample, points_um: np.ndarray, scores: np.ndarray) -> Outcome:
    """Matches candidates with the truth. A patch's one candidate lies on its one cell."""
    found = match_points(points_um, scores, sample.positives_um)
    return Outcome(sample, points_um, scores, found, len(sample.positives_um))


def sum_counts(outcomes: Sequence[Outcome], threshold: float) -> list[int]:
    """Returns TP, FN, FP and TN of all the images together."""
    return list(np.sum([outcome.count(threshold) for outcome in outcomes], axis=0).tolist())


def label_candidates(sample: Sample, points_um: np.ndarray) -> np.ndarray:
    """Returns which points lie on a positive cell. Unlike in a matching, several may share one."""
    return nearest_distance(points_um, sample.positives_um) <= MATCH_RADIUS_UM


THRESHOLDS = 0.01, 0.9
"""A model's range. Data that it separates cleanly would let it demand near certainty."""

BINS = np.array([0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9])
"""Where the bins of probability start. Below lie the many easy candidates, which would flatter."""


def count_metrics(tp: Any, fn: Any, fp: Any, tn: Any) -> dict[str, np.ndarray]:
    """Returns the metrics of a confusion matrix, given as numbers or as arrays of them."""
    tp, fn, fp, tn = (np.asarray(count, np.float64) for count in (tp, fn, fp, tn))
    precision, recall, specificity = ratio(tp, tp + fp), ratio(tp, tp + fn), ratio(tn, tn + fp)
    return {
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "precision": precision,
        "recall": recall,
        "count_ratio": ratio(tp + fp, tp + fn),
        "specificity": specificity,
        "balanced_accuracy": (recall + specificity) / 2,
        "mcc": ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
        "g_measure": np.sqrt(precision * recall),
    }


def papers_table(tp: int, fn: int, fp: int, tn: int) -> dict[str, dict[str, float]]:
    """Returns the papers' table in percent. Their "accuracy" is a class's recall."""
    columns = {"accuracy": "recall", "precision": "precision", "f": "f1", "mcc": "mcc"}
    columns["g"] = "g_measure"
    both = count_metrics([tp, tn], [fn, fp], [fp, fn], [tn, tp])
    rows = {"positive": [0], "negative": [1], "average": [0, 1]}
    return {
        row: {column: 100 * float(both[name][classes].mean()) for column, name in columns.items()}
        for row, classes in rows.items()
    }


def reliability(outcomes: Sequence[Outcome]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each filled bin's number of candidates, mean probability and share of hits."""
    probabilities = np.concatenate([outcome.scores for outcome in outcomes])
    hits = np.concatenate([o.hits for o in outcomes])
    bins = np.digitize(probabilities, BINS)
    counts, said, found = (np.bincount(bins, w)[1:] for w in (None, probabilities, hits))
    filled = counts > 0
    return counts[filled], said[filled] / counts[filled], found[filled] / counts[filled]


def calibration_error(outcomes: Sequence[Outcome]) -> float:
    """Returns the mean gap between a candidate's probability and the share of hits in its bin."""
    counts, said, found = reliability(outcomes)
    return float(ratio(counts @ np.abs(said - found), counts.sum()))


def choose_threshold(probabilities: np.ndarray, positives: int, measure: str) -> float:
    """Returns the threshold at which calibrated probabilities expect the best `measure`.

    That is steadier than the peak of the measure itself on a few dozen labels.
    """
    if measure == "count_ratio":  # as many cells are called as there are positives
        ranked = np.append(np.sort(probabilities)[::-1], 0)
        best = ranked[min(positives, len(probabilities)) - 1 :][:2].mean()
    elif measure == "balanced_accuracy":
        best = probabilities.mean()
    else:  # a call raises F1 if its probability is over half of that F1
        expected = np.cumsum(np.sort(probabilities)[::-1])
        best = np.max(expected / (np.arange(1, len(probabilities) + 1) + positives))
    return float(np.clip(best, *THRESHOLDS))


class Ranking:
    """TP and FP at every distinct threshold, highest first, pooled over images."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        scores = np.concatenate([outcome.scores for outcome in outcomes])
        order = np.argsort(-scores, kind="stable")
        self._hits = np.concatenate([outcome.hits for outcome in outcomes])[order]
        self._images = np.repeat(np.arange(len(outcomes)), [len(o.scores) for o in outcomes])[order]
        self.images = len(outcomes)
        self._positives = np.array([outcome.positives for outcome in outcomes])
        self._ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        self.thresholds = scores[order][self._ends]
        self.weigh(np.ones(len(outcomes)))

    def weigh(self, weights: np.ndarray) -> None:
        """Counts each image this many times, as a bootstrap draw does."""
        self._weights, of_rows = weights, weights[self._images]
        self.tp = np.cumsum(of_rows * self._hits)[self._ends]
        self.fp = np.cumsum(of_rows * ~self._hits)[self._ends]
        self.positives = float(weights @ self._positives)
        self.negatives = float(self.fp[-1]) if len(self.fp) else 0.0

    def metrics(self) -> dict[str, np.ndarray]:
        return count_metrics(self.tp, self.positives - self.tp, self.fp, self.negatives - self.fp)

    def average_precision(self) -> float:
        """Returns the average precision. A mitosis that was no candidate counts as missed."""
        precision = np.nan_to_num(ratio(self.tp, self.tp + self.fp))
        return float(ratio(np.diff(self.tp, prepend=0) @ precision, self.positives))

    def count_error(self) -> float:
        """Returns the images' summed errors over the true count, where the whole count is right."""
        is_enough = self.tp + self.fp >= self.positives
        called = self._images[: 1 + self._ends[is_enough].min(initial=len(self._images))]
        errors = np.abs(np.bincount(called, minlength=self.images) - self._positives)
        return float(ratio(self._weights @ errors, self.positives))

    def auc(self) -> float:
        area = np.trapezoid(np.append(0, self.tp), np.append(0, self.fp))
        return float(ratio(area, self.positives * self.negatives))
