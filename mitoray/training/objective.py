"""A trial: cross-validation of one set of parameters, a fold at a time."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mitoray.classifiers.learners import Learner, learner, load_scorer
from mitoray.classifiers.settings import MemberKind, Parameters
from mitoray.common.curves import CurveRecorder
from mitoray.common.device import openmp_threads
from mitoray.common.errors import MitorayError
from mitoray.features.columns import Columns, taken
from mitoray.training.space import PLAIN_ROWS
from mitoray.training.study import Study


@dataclass(frozen=True)
class Progress:
    """The folds so far. `logits` has each row's logit from the fold that did not fit on it."""

    fold_scores: list[float]
    logits: np.ndarray
    seconds: float
    complete: bool


@dataclass
class Objective:
    """Prepares each fold's rows once, where it runs, for all the trials that use them."""

    study: Study
    device: str = "cpu"
    learners: dict[tuple[MemberKind, int | None, Columns], Learner] = field(default_factory=dict)

    def trial(
        self, kind: MemberKind, parameters: Parameters, bars: Sequence[float] = ()
    ) -> Progress:
        """Stops after the first fold at which the mean score is below that fold's bar."""
        for fold, progress in enumerate(self.folds(kind, parameters)):
            if fold < len(bars) and np.mean(progress.fold_scores) < bars[fold]:
                break
        return progress

    def folds(self, kind: MemberKind, parameters: Parameters) -> Iterator[Progress]:
        study, started = self.study, time.monotonic()
        logits, scores = np.zeros(len(study.labels), np.float32), []
        for index, fold in enumerate(study.folds):
            model = self.fit(kind, parameters, index)
            if len(fold.predicted):
                features = taken(study.features[fold.predicted], study.columns(parameters))
                logits[fold.predicted] = load_scorer(kind, model, openmp_threads())(features)
            if not np.isfinite(logits).all():
                raise MitorayError(f"The {kind} diverged. Lower classifier.{kind}.learning_rate.")
            scores.append(study.fold_score(logits, fold))
            seconds = time.monotonic() - started
            yield Progress(list(scores), logits, seconds, len(scores) == len(study.folds))

    def fit(
        self,
        kind: MemberKind,
        parameters: Parameters,
        fold: int | None = None,
        curve: CurveRecorder | None = None,
    ) -> bytes:
        """On one fold's training rows, or on all rows."""
        study, columns = self.study, self.study.columns(parameters)
        rows = slice(None) if fold is None else study.folds[fold].fitted
        if (kind, fold, columns) not in self.learners:
            table = lambda: taken(study.features[rows], columns), study.labels[rows]
            self.learners[kind, fold, columns] = learner(
                kind, *table, self.device, openmp_threads()
            )
        own = {name: value for name, value in parameters.items() if name not in PLAIN_ROWS}
        weights = study.weights(rows, parameters)
        return self.learners[kind, fold, columns].fit(own, weights, study.seed, curve)
