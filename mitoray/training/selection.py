"""From trials to a model: its members, their blend, the calibration and the threshold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.linear_model import LogisticRegression

from mitoray.classifiers.settings import MemberKind, Parameters
from mitoray.common.numbers import sigmoid
from mitoray.evaluation.metrics import THRESHOLDS
from mitoray.pipeline.manifest import Decision
from mitoray.pipeline.scoring import fused, probability
from mitoray.search.trials import Trial
from mitoray.training.space import PLAIN_ROWS
from mitoray.training.study import Study

MEMORISED_LOGIT = 2.0
"""How much higher a segmenter scores the mitoses that it trained on than unseen ones.

Its scores for other cells do not move. Unless this is taken off, any search trusts it too far.
"""

REFEREE_WEIGHT = 2.0
"""It is not searched, nor seen by the search: the referee has trained on every row."""

LEAST_GAIN = 0.002
"""A few folds can agree on a smaller gain by chance."""

FLOOR_SHARE = 0.1
TRIALS_PER_AVERAGED = 4
LINEAR: Parameters = {"penalty": 300.0, **PLAIN_ROWS}
LINEAR_SHARES = (0.0, 0.25, 0.5, 0.75)
WEIGHT_FACTORS = (1.0, 0.7, 0.5, 0.35, 1.4)


@dataclass(frozen=True)
class Part:
    """A member-to-be, with its logits for rows that it did not fit."""

    kind: MemberKind
    parameters: Parameters
    logits: np.ndarray
    share: float = 1.0


@dataclass(frozen=True)
class Choice:
    study: Study
    parts: Sequence[Part]
    segmenter_weight: float

    @cached_property
    def fold_scores(self) -> np.ndarray:
        """As they would be with a segmenter that had not seen the folds."""
        scores = self._fused(self.study.prior - MEMORISED_LOGIT * self.study.labels, None)
        return np.array([self.study.fold_score(scores, fold) for fold in self.study.folds])

    @property
    def score(self) -> float:
        return float(self.fold_scores.mean())

    def beats(self, other: "Choice") -> bool:
        return is_clear_gain(self.fold_scores - other.fold_scores)

    def decision(self) -> Decision:
        study, scores = self.study, self._fused(self.study.prior, self.study.verdicts)
        rows = np.concatenate([fold.predicted for fold in study.folds])
        slope, intercept = _platt(scores[rows], study.labels[rows])
        measure = "balanced_accuracy" if study.patches_only else "f1"
        cut = study.ranking(scores, study.folds).plateau_middle(measure)
        threshold = float(np.clip(sigmoid(slope * cut + intercept), *THRESHOLDS))
        return Decision(slope=slope, intercept=intercept, threshold=threshold)

    def floor_logit(self) -> float:
        """Below this logit of the segmenter's, a candidate rarely reaches the threshold."""
        study, decision = self.study, self.decision()
        rows = np.concatenate([fold.predicted for fold in study.folds])
        chances = probability(self._fused(study.prior, study.verdicts), decision)
        called = rows[chances[rows] >= decision.threshold]
        unseen = (study.prior - MEMORISED_LOGIT * study.labels)[called]
        return float(np.quantile(unseen, FLOOR_SHARE)) if len(called) else -np.inf

    def _fused(self, prior: np.ndarray, verdicts: np.ndarray | None) -> np.ndarray:
        logits, shares = zip(*((part.logits, part.share) for part in self.parts), strict=True)
        return fused(logits, shares, prior, self.segmenter_weight, verdicts, REFEREE_WEIGHT)


def is_clear_gain(gains: np.ndarray) -> bool:
    """Whether the folds' mean gain exceeds its standard error, and is worth a new model."""
    error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0
    return bool(gains.mean() > max(error, LEAST_GAIN))


def best_few(trials: Sequence[Trial], most: int) -> list[Trial]:
    """The single best trial owes its place partly to luck, so the best quarter is averaged."""
    scored = sorted((t for t in trials if t.score is not None), key=lambda t: -(t.score or 0))
    return scored[: min(most, max(1, len(trials) // TRIALS_PER_AVERAGED))]


def blend(
    study: Study, groups: Sequence[Sequence[Part]], linear: np.ndarray | None, free_weight: bool
) -> Choice:
    """The best share for the linear model and weight for the segmenter. Groups count equally."""

    def choice(linear_share: float, factor: float) -> Choice:
        parts = [
            Part(p.kind, p.parameters, p.logits, (1 - linear_share) / len(groups) / len(group))
            for group in groups
            for p in group
        ]
        if linear is not None and linear_share:
            parts.append(Part("linear", LINEAR, linear, linear_share))
        return Choice(study, parts, factor * study.segmenter_weight)

    shares = LINEAR_SHARES[: 1 if linear is None else None]
    factors = WEIGHT_FACTORS[: None if free_weight and study.segmenter_weight else 1]
    return max(itertools.starmap(choice, itertools.product(shares, factors)), key=lambda c: c.score)


def _platt(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """A logistic fit, kept rising so that it never reorders the scores."""
    if labels.all() or not labels.any():
        return 1.0, 0.0
    fit = LogisticRegression().fit(scores[:, None], labels)
    return max(float(fit.coef_[0, 0]), 0.01), float(fit.intercept_[0])
