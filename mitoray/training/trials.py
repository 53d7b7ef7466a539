"""Trials: what they vary, how they are scored, and the journal that records them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from mitoray.classifiers.kinds import (
    SPACES,
    ClassifierSettings,
    Kind,
    Learner,
    MemberKind,
    Parameters,
    load_scorer,
    make_learner,
)
from mitoray.device import openmp_threads
from mitoray.errors import MitorayError
from mitoray.models.config import ALL, Columns, FeatureLayout, select_columns
from mitoray.progress import CurveRecorder
from mitoray.search.swarm import Axis
from mitoray.search.trials import Trial
from mitoray.storage import write_atomically
from mitoray.training.features import Study

PLAIN_ROWS: Parameters = {"layer": ALL, "pool_um": ALL, "positive_weight": 1.0, "case_balance": 0.0}
BLENDED = ("linear_share", "segmenter_weight")
"""Searched after the trials, on their stored predictions."""

SEARCHED = (
    *dict.fromkeys(name for kind in SPACES.values() for name in kind),
    *PLAIN_ROWS,
    *BLENDED,
)


def untuned(classifier: ClassifierSettings, kind: Kind) -> Parameters:
    return classifier.untuned(kind) | PLAIN_ROWS


def trial_space(kind: Kind, layout: FeatureLayout, fixed: tuple[str, ...] = ()) -> dict[str, Axis]:
    axes = {
        name: (Axis.integers if isinstance(span.low, int) else Axis)(span.low, span.high, span.log)
        for name, span in SPACES[kind].items()
    }
    axes |= {"positive_weight": Axis(0.3, 4.0, log=True), "case_balance": Axis(0.0, 1.0)}
    for name, cached in (("layer", layout.layers), ("pool_um", layout.pools_um)):
        if len(cached) > 1:
            axes[name] = Axis.choice([ALL, *cached])
    return {name: axis for name, axis in axes.items() if name not in fixed}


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
        self, kind: MemberKind, parameters: Parameters, prune_below: Sequence[float] = ()
    ) -> Progress:
        """Stops after the first fold at which the mean score is below that fold's bar."""
        for fold, progress in enumerate(self.folds(kind, parameters)):
            if fold < len(prune_below) and np.mean(progress.fold_scores) < prune_below[fold]:
                break
        return progress

    def folds(self, kind: MemberKind, parameters: Parameters) -> Iterator[Progress]:
        study, started = self.study, time.monotonic()
        logits, scores = np.zeros(len(study.labels), np.float32), []
        for index, fold in enumerate(study.folds):
            model = self.fit(kind, parameters, index)
            if len(fold.predicted):
                features = select_columns(study.features[fold.predicted], study.columns(parameters))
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
            table = lambda: select_columns(study.features[rows], columns), study.labels[rows]
            self.learners[kind, fold, columns] = make_learner(
                kind, *table, self.device, openmp_threads()
            )
        own = {name: value for name, value in parameters.items() if name not in PLAIN_ROWS}
        weights = study.weights(rows, parameters)
        return self.learners[kind, fold, columns].fit(own, weights, study.seed, curve)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = sorted(folder.glob("trial-*.json"))
        self.trials = [Trial.model_validate_json(path.read_bytes()) for path in paths]

    def add(self, kind: Kind, searcher: str, parameters: Parameters, end: Progress | str) -> Trial:
        """`end` is the last fold's progress, or the error that stopped the trial."""
        ran = None if isinstance(end, str) else end
        trial = Trial(
            number=self.trials[-1].number + 1 if self.trials else 1,
            classifier=kind,
            searcher=searcher,
            parameters=parameters,
            score=float(np.mean(ran.fold_scores)) if ran and ran.complete else None,
            fold_scores=ran.fold_scores if ran else [],
            seconds=round(ran.seconds, 2) if ran else 0,
            error=None if ran else str(end),
        )
        if ran and ran.complete:
            content = safetensors.numpy.save({"logits": ran.logits})
            write_atomically(self._path(trial, ".safetensors"), content)
        self.write(trial)
        self.trials.append(trial)
        return trial

    def write(self, trial: Trial) -> None:
        write_atomically(self._path(trial, ".json"), trial.model_dump_json(indent=1))

    def finished(self, kind: Kind, searcher: str | None = None) -> list[Trial]:
        """Those that were stopped early too, but none that failed."""
        return [
            trial
            for trial in self.trials
            if trial.classifier == kind and not trial.error and searcher in (None, trial.searcher)
        ]

    def find(self, kind: Kind, parameters: Parameters) -> Trial | None:
        scored = (trial for trial in self.finished(kind) if trial.score is not None)
        return next((trial for trial in scored if trial.parameters == parameters), None)

    def logits(self, trial: Trial) -> np.ndarray:
        return safetensors.numpy.load(self._path(trial, ".safetensors").read_bytes())["logits"]

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self.folder / f"trial-{trial.number:06}{suffix}"
