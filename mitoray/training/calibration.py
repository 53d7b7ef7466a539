"""Refits a model's score and threshold to a few of another lab's images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

from mitoray.classifiers.linear import Arrays, fit_scaling, signed_sqrt, standardise
from mitoray.data.samples import Sample
from mitoray.data.splits import Folds
from mitoray.evaluation.metrics import choose_threshold, count_metrics, judge
from mitoray.inference.candidates import Candidates
from mitoray.numerics import logit, sigmoid
from mitoray.training.features import label_candidates

PENALTIES = {"threshold": None, "classifier and threshold": 1000.0}
"""What may be refitted, the least first, with the penalty on the features' weights."""

STEADY_SLOPE = 10.0


@dataclass(frozen=True)
class Rows:
    """Every candidate of some images, with the logit that the model gives it now."""

    samples: Sequence[Sample]
    found: Sequence[Candidates]
    features: np.ndarray
    logits: np.ndarray

    @cached_property
    def images(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.samples)), list(map(len, self.found)))

    @cached_property
    def labels(self) -> np.ndarray:
        pairs = zip(self.samples, self.found, strict=True)
        return np.concatenate([label_candidates(sample, own.points_um) for sample, own in pairs])

    @property
    def measure(self) -> str:
        return "balanced_accuracy" if self.samples[0].is_patch else "f1"

    def score(self, margins: np.ndarray) -> float:
        """Pooled over the images, with a call wherever the margin is not negative."""
        counts = [
            judge(sample, own.points_um, margins[self.images == index]).counts(0)
            for index, (sample, own) in enumerate(zip(self.samples, self.found, strict=True))
        ]
        return float(np.nan_to_num(count_metrics(*np.sum(counts, axis=0))[self.measure]))


@dataclass(frozen=True)
class Refit:
    """The new logit is `slope` times the old, plus `intercept`, plus a linear model's."""

    slope: float
    intercept: float
    linear: Arrays | None
    threshold: float

    def margins(self, rows: Rows) -> np.ndarray:
        logits = self.slope * rows.logits + self.intercept
        if self.linear:
            logits += standardise(self.linear, signed_sqrt(rows.features)) @ self.linear["weights"]
        return np.asarray(logits - logit(self.threshold))


def refit(rows: Rows, images: np.ndarray, penalty: float | None) -> Refit:
    """On the images of a mask. The fit starts from the model as it is, and is held near it."""
    fitted = images[rows.images]
    old, labels = rows.logits[fitted], rows.labels[fitted]
    features = signed_sqrt(rows.features[fitted]) if penalty else np.empty((len(old), 0))
    scales = fit_scaling(features)
    inputs = np.column_stack([old, np.ones(len(old)), standardise(scales, features)])
    penalties = np.r_[STEADY_SLOPE, 0.1, np.full(features.shape[1], penalty or 0)]

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        logits = old + inputs @ change
        value = np.sum(np.logaddexp(0, logits) - labels * logits) + penalties @ change**2 / 2
        return value, inputs.T @ (sigmoid(logits) - labels) + penalties * change

    change = minimize(loss, np.zeros(len(penalties)), jac=True, method="L-BFGS-B").x
    chances = sigmoid(old + inputs @ change)
    mitoses = sum(len(s.mitoses_um) for s, own in zip(rows.samples, images, strict=True) if own)
    threshold = choose_threshold(chances, mitoses, rows.measure)
    weights = {"weights": change[2:], "bias": np.zeros(1)}
    return Refit(
        max(1 + change[0], 0.05), change[1], scales | weights if penalty else None, threshold
    )


def cross_validated(rows: Rows, folds: Folds, penalty: float | None) -> float:
    """Each image is scored by a refit that did not see its fold."""
    margins = np.empty(len(rows.logits))
    for fold in range(len(folds.groups)):
        held = np.array([folds.holds(fold, sample) for sample in rows.samples])
        margins[held[rows.images]] = refit(rows, ~held, penalty).margins(rows)[held[rows.images]]
    return rows.score(margins)
