"""Runs trials in a Ray Tuner, on workers that stay alive between them."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from mitoray.classifiers.settings import SPACES, Kind, Parameters, Range
from mitoray.cluster.embedded import environment
from mitoray.cluster.placement import Placement, place_trials
from mitoray.cluster.signals import signals_deferred
from mitoray.common.progress import bar
from mitoray.search.adapter import SwarmSearch
from mitoray.search.settings import SWARMS, SearchSettings
from mitoray.search.trials import UNTUNED
from mitoray.training.journal import Journal
from mitoray.training.objective import Objective, Progress
from mitoray.training.study import Study

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the journal is the record
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune would take Ctrl-C for the end of the search
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class FoldTrainable(tune.Trainable):
    """Each step is one fold."""

    def setup(self, config: Parameters, **shared: Any) -> None:
        placement: Placement = shared["placement"]
        self.objective = Objective(
            shared["study"], shared["kind"], placement.device, placement.cpus
        )
        self.reset_config(config)

    def reset_config(self, new_config: Parameters) -> bool:
        parameters = {name: new_config[name] for name in SPACES[self.objective.kind]}
        self.folds: Iterator[Progress] = self.objective.trial(parameters)
        return True

    def step(self) -> dict[str, Any]:
        try:
            progress = next(self.folds)
        except Exception as error:  # a retry would fail alike; Tune retries only a dead worker
            return {"score": np.nan, "done": True, "end": f"{type(error).__name__}: {error}"}
        done = len(progress.fold_scores) == len(self.objective.study.folds)
        score = float(np.mean(progress.fold_scores))
        return {"score": score, "done": done, "end": progress if done else None}


class _Recorder(tune.Callback):
    def __init__(self, journal: Journal, kind: Kind, label: str, untuned: Parameters) -> None:
        self.journal, self.kind, self.label, self.untuned = journal, kind, label, untuned
        self.advance = lambda: None
        self.signals: list[int] = []

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._add(trial, trial.last_result["end"])

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._add(trial, "its worker died")

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.signals:
            raise KeyboardInterrupt

    def _add(self, trial: TuneTrial, end: Progress | str) -> None:
        parameters = {name: trial.config[name] for name in SPACES[self.kind]}
        label = UNTUNED if parameters == self.untuned else self.label
        self.journal.add(self.kind, label, parameters, end)
        self.advance()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks into a snapshot that nothing reads


def _domain(span: Range) -> Any:
    if isinstance(span.low, int) and isinstance(span.high, int):
        return (tune.lograndint if span.log else tune.randint)(span.low, span.high + 1)
    return (tune.loguniform if span.log else tune.uniform)(span.low, span.high)


def run_trials(
    study: Study,
    journal: Journal,
    kind: Kind,
    untuned: Parameters,
    search: SearchSettings,
    count: int,
) -> None:
    """Adds `count` trials, the untuned one first if it is missing. Ray must be running."""
    first = journal.find(kind, untuned)
    known = ([first] if first else []) + journal.finished(kind, search.label)
    searcher = SwarmSearch(
        {name: _domain(span) for name, span in SPACES[kind].items()},
        metric="score",
        mode="max",
        # A resumed search must not draw the points that it drew before.
        seed=study.seed + 2**31 * max(0, len(known) - 1),
        points_to_evaluate=[] if first else [untuned],
        algorithm=SWARMS[search.name],
        **search.options(),
    )
    for trial in known:
        if trial.score is not None:
            searcher.add_evaluated_point(trial.parameters, trial.score)
    placement = place_trials(count)
    trainable = tune.with_parameters(FoldTrainable, study=study, kind=kind, placement=placement)
    recorder = _Recorder(journal, kind, search.label, untuned)
    with (
        tempfile.TemporaryDirectory(prefix="mitoray-tune-") as storage,
        environment(TUNE_ENVIRONMENT),
        bar(f"Tuning {kind} with {search.name}", count) as progress,
        signals_deferred() as recorder.signals,
    ):
        recorder.advance = progress.update
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": placement.cpus, "gpu": placement.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=count,
                max_concurrent_trials=placement.workers,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                verbose=0,
                callbacks=[recorder],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=1),
            ),
        ).fit()
