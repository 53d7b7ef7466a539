"""A trial: cross-validation of one set of parameters, a fold at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mitoray.classifiers.learners import Learner, learner, load_scorer
from mitoray.classifiers.settings import Kind, Parameters
from mitoray.common.errors import MitorayError
from mitoray.training.study import Study


@dataclass(frozen=True)
class Progress:
    """The folds so far. `logits` has each row's logit from the fold that did not fit on it."""

    fold_scores: list[float]
    logits: np.ndarray
    seconds: float


class Objective:
    """Prepares each fold once, for all the trials that it runs."""

    def __init__(self, study: Study, kind: Kind, device: str, threads: int) -> None:
        self.study, self.kind, self.device, self.threads = study, kind, device, threads
        self.learners: dict[int, Learner] = {}

    def trial(self, parameters: Parameters) -> Iterator[Progress]:
        study, started = self.study, time.monotonic()
        logits, scores = np.zeros(len(study.labels), np.float32), []
        for index, fold in enumerate(study.folds):
            if index not in self.learners:
                rows = study.features[fold.fitted], study.labels[fold.fitted]
                self.learners[index] = learner(self.kind, *rows, self.device, self.threads)
            model = self.learners[index].fit(parameters, study.seed)
            if len(fold.predicted):
                scorer = load_scorer(self.kind, model, self.threads)
                logits[fold.predicted] = scorer(study.features[fold.predicted])
            if not np.isfinite(logits).all():
                raise MitorayError(
                    f"The {self.kind} diverged. Lower classifier.{self.kind}.learning_rate."
                )
            scores.append(study.fold_score([logits], fold))
            yield Progress(list(scores), logits, time.monotonic() - started)
