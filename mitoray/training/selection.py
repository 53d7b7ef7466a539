"""From trials to a model: the winners, the calibration and the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from mitoray.common.numbers import sigmoid
from mitoray.pipeline.manifest import Decision
from mitoray.search.trials import Trial
from mitoray.training.journal import Journal
from mitoray.training.study import Study


@dataclass(frozen=True)
class Choice:
    trials: list[Trial]
    score: float
    decision: Decision


def winner(untuned: Trial, rivals: Sequence[Trial]) -> Trial:
    """The best trial whose gain over the untuned one, fold by fold, exceeds its standard error."""

    def beats_noise(trial: Trial) -> bool:
        gains = np.subtract(trial.fold_scores, untuned.fold_scores)
        noise = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0.01
        return bool(gains.mean() > noise)

    return max([untuned, *filter(beats_noise, rivals)], key=lambda trial: trial.score or 0)


def choose(study: Study, journal: Journal, members: list[Trial]) -> Choice:
    """Scores the members together, and sets the decision, on rows that they did not fit."""
    logits = [journal.logits(trial) for trial in members]
    score = float(np.mean([study.fold_score(logits, fold) for fold in study.folds]))
    scores = study.fuse(logits)
    rows = np.concatenate([fold.predicted for fold in study.folds])
    slope, intercept = _platt(scores[rows], study.labels[rows])
    measure = "balanced_accuracy" if study.patches_only else "f1"
    cut = study.ranking(scores, study.folds).plateau_middle(measure)
    threshold = float(sigmoid(slope * cut + intercept))
    return Choice(members, score, Decision(slope=slope, intercept=intercept, threshold=threshold))


def _platt(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """A logistic fit, kept rising so that it never reorders the scores."""
    if labels.all() or not labels.any():
        return 1.0, 0.0
    fit = LogisticRegression().fit(scores[:, None], labels)
    return max(float(fit.coef_[0, 0]), 0.01), float(fit.intercept_[0])
