"""Trials: what they vary, how they are scored, and the journal that records them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from mitoray.classifiers.kinds import (
    Kind,
    Learner,
    MemberKind,
    Parameters,
    load_scorer,
    make_learner,
)
from mitoray.device import openmp_threads, release_freed_memory
from mitoray.domains import CACHED, Space, holds
from mitoray.errors import MitorayError
from mitoray.networks.config import ALL, FeatureLayout
from mitoray.numerics import History
from mitoray.search.trials import Trial
from mitoray.storage import write_atomically
from mitoray.training.config import PLAIN_ROWS, SearchSettings, Values
from mitoray.training.features import FeatureTable

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_SHARED_VALUES = 2 * 10**7
"""Of a larger table, a worker keeps only one choice of columns prepared."""


def make_space(kind: Kind, layout: FeatureLayout, search: SearchSettings) -> Space:
    """Returns what a classifier's trials vary, with the columns that the table has."""
    space = search.find_trial_space(kind)
    for name, cached in (("layer", layout.layers), ("pool_um", layout.pools_um)):
        if space.get(name) == {"choice": CACHED}:
            del space[name]
            space |= {name: {"choice": [ALL, *cached]}} if len(cached) > 1 else {}
    return space


def lies_in(trial: Trial, space: Space, untuned: Parameters) -> bool:
    """Tells whether a search of this space, around the untuned parameters, could draw a trial."""
    own = trial.parameters
    return own.keys() == {*untuned, *space} and all(
        holds(space[name], value) if name in space else value == untuned[name]
        for name, value in own.items()
    )


@dataclass(frozen=True)
class TrialResult:
    """A trial's folds. `logits` has each row's logit from the fold that did not fit on it."""

    fold_scores: list[float]
    logits: np.ndarray
    seconds: float
    complete: bool


@dataclass
class Objective:
    """Cross-validates classifiers. It prepares each fold's rows once, for all trials."""

    table: FeatureTable
    device: str = "cpu"
    learners: dict[tuple[object, ...], Learner] = field(default_factory=dict)

    @property
    def folds(self) -> int:
        return len(self.table.folds)

    def run_trial(
        self,
        kind: MemberKind,
        parameters: Parameters,
        prune_below: Sequence[float] = (),
        earlier: TrialResult | None = None,
        most_folds: int | None = None,
    ) -> TrialResult:
        """Scores fold after fold, until the mean falls below that fold's `prune_below`.

        It goes on from the `earlier` folds, if any, for up to `most_folds` more.
        """
        table, started = self.table, time.monotonic()
        earlier = earlier or TrialResult([], np.zeros(len(table.labels), np.float32), 0, False)
        scores, logits = earlier.fold_scores.copy(), earlier.logits.copy()
        for fold in range(len(scores), len(table.folds))[:most_folds]:
            scores.append(self.score_fold(kind, parameters, fold, logits))
            if fold < len(prune_below) and np.mean(scores) < prune_below[fold]:
                break
        seconds = earlier.seconds + time.monotonic() - started
        return TrialResult(scores, logits, seconds, complete=len(scores) == len(table.folds))

    def score_fold(
        self, kind: MemberKind, parameters: Parameters, fold: int, logits: np.ndarray
    ) -> float:
        """Fits without a fold, writes its rows' logits into `logits`, and returns its score."""
        model = self.fit(kind, parameters, fold)
        table = self.table
        if len(rows := table.folds[fold].predicted):
            features = table.select(rows, parameters).astype(np.float32)
            logits[rows] = load_scorer(kind, model, openmp_threads())(features)
        if not np.isfinite(logits).all():
            raise MitorayError(f"The {kind} diverged. Lower classifier.{kind}.learning_rate.")
        return table.score_fold(logits, table.folds[fold])

    def fit(
        self,
        kind: MemberKind,
        parameters: Parameters,
        fold: int | None = None,
        history: History | None = None,
    ) -> bytes:
        """Fits to one fold's training rows or to all rows, and returns the model's file."""
        table = self.table
        rows = slice(None) if fold is None else table.folds[fold].fitted
        key = kind, fold, parameters["layer"], parameters["pool_um"]
        if table.cells.features.size > MOST_SHARED_VALUES:
            self._keep_only(key[2:])
        learner = self.learners.get(key) or make_learner(
            kind,
            lambda: table.select(rows, parameters),
            table.labels[rows],
            self.device,
            openmp_threads(),
        )
        if kind != "linear":  # which is never tuned
            self.learners[key] = learner
        own = {name: value for name, value in parameters.items() if name not in PLAIN_ROWS}
        return learner.fit(own, table.weigh(rows, parameters), table.seed, history)

    def _keep_only(self, columns: tuple[object, ...]) -> None:
        if any(key[2:] != columns for key in self.learners):
            self.learners.clear()
            release_freed_memory()


class Journal:
    """The trials on one feature table: a small file each, from which a search resumes.

    New trials get numbers past `last_number`, and the stages' `settings`.
    """

    def __init__(self, folder: Path, last_number: int = 0, settings: Values | None = None) -> None:
        self.folder, self.last_number, self.settings = folder, last_number, settings or {}
        paths = sorted(folder.glob("trial-*.json"))
        self.trials = [Trial.model_validate_json(path.read_bytes()) for path in paths]

    @property
    def next_number(self) -> int:
        return 1 + max(self.last_number, self.trials[-1].number if self.trials else 0)

    def add(
        self, kind: Kind, searcher: str, parameters: Parameters, end: TrialResult | str
    ) -> Trial:
        """Records a trial. `end` is its result, or the error that stopped it."""
        result = None if isinstance(end, str) else end
        trial = Trial(
            number=self.next_number,
            classifier=kind,
            searcher=searcher,
            parameters=parameters,
            score=float(np.mean(result.fold_scores)) if result and result.complete else None,
            fold_scores=result.fold_scores if result else [],
            seconds=round(result.seconds, 2) if result else 0,
            error=None if result else str(end),
            settings=self.settings,
        )
        if result and result.complete:
            content = safetensors.numpy.save({"logits": result.logits})
            write_atomically(self._path(trial, ".safetensors"), content)
        write_atomically(self._path(trial, ".json"), trial.model_dump_json(indent=1))
        self.trials.append(trial)
        return trial

    def list_finished(self, kind: str, searcher: str | None = None) -> list[Trial]:
        """Returns a classifier's trials, pruned ones too, but none that failed."""
        return [
            trial
            for trial in self.trials
            if trial.classifier == kind and not trial.error and searcher in (None, trial.searcher)
        ]

    def find(self, kind: str, parameters: Parameters) -> Trial | None:
        scored = (trial for trial in self.list_finished(kind) if trial.score is not None)
        return next((trial for trial in scored if trial.parameters == parameters), None)

    def read_logits(self, trial: Trial) -> np.ndarray:
        return safetensors.numpy.load(self._path(trial, ".safetensors").read_bytes())["logits"]

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self.folder / f"trial-{trial.number:06}{suffix}"


def tabulate_trials(trials: Sequence[Trial]) -> "DataFrame":
    """Returns a row for each trial. Each setting has its configuration key."""
    from pandas import DataFrame

    first = ["number", "state", "score", "classifier", "searcher", "seconds", "error"]
    rows = [
        {name: getattr(trial, name) for name in first}
        | trial.settings
        | {f"fold_{number}": score for number, score in enumerate(trial.fold_scores, start=1)}
        | {
            f"classifier.{'' if name in PLAIN_ROWS else f'{trial.classifier}.'}{name}": value
            for name, value in trial.parameters.items()
        }
        for trial in trials
    ]
    return DataFrame(rows, columns=None if rows else first).convert_dtypes()
