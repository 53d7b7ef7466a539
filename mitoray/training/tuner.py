"""Runs trials in a Ray Tuner, on workers that stay alive between them."""

import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from mitoray.cluster.connection import defer_signals, set_environment
from mitoray.cluster.placement import Placement
from mitoray.cluster.pool import PATIENCE_S, report_waiting
from mitoray.cluster.ray_internals import hasten_tune
from mitoray.device import DeviceError, find_gpu_fault
from mitoray.errors import MitorayError
from mitoray.progress import show_progress
from mitoray.training.journalled import JournalledSearcher
from mitoray.training.plugins import SCORE
from mitoray.training.trials import Objective, TrialResult

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the journal is the record
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune would take Ctrl-C for the end of the search
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
NEVER_S, SYNC_S = 86400, 30


class TrialWorker(tune.Trainable):
    """Runs a trial: fold by fold for a scheduler, or else in one step, pruning by itself."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self.objective: Objective = shared["objective"]
        self.is_scheduled: bool = shared["is_scheduled"]
        self.earlier: TrialResult | None = None
        self.fault: MitorayError | None = None
        try:
            shared["placement"].prepare_worker()
        except MitorayError as error:  # Tune would only start another worker, to fail alike
            self.fault = error

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.earlier = None
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        return {"earlier": self.earlier}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.earlier = checkpoint["earlier"]

    def step(self) -> dict[str, Any]:
        end = self.fault or self._run_folds()
        if not isinstance(end, TrialResult):
            return {"done": True, "end": end}
        self.earlier = end
        is_done = end.complete or not self.is_scheduled
        return {"done": is_done, "end": end, SCORE: fmean(end.fold_scores)}

    def _run_folds(self) -> TrialResult | str | MitorayError:
        """Returns the trial's progress, why it failed, or a fault that ends the whole search."""
        config = self.config
        trial = config["kind"], config["parameters"]
        try:
            if self.is_scheduled and config["is_stoppable"]:
                return self.objective.run_trial(*trial, earlier=self.earlier, most_folds=1)
            return self.objective.run_trial(*trial, config["prune_below"])
        except DeviceError as error:
            return error
        except Exception as error:  # a retry would fail alike
            if self.objective.device == "cuda" and find_gpu_fault():
                raise  # this process has lost its GPU for good, so Tune must replace it
            return f"{type(error).__name__}: {error}"


def _choose_newest(tune_controller: Any) -> Trial | None:
    """Gives a freed worker to the newest trial.

    Tune would give it to the oldest, and cancel the worker that is starting for that one. With
    short trials, or nodes that arrive late, most workers would then never come up.
    """
    trials = reversed(tune_controller.get_trials())
    return next((trial for trial in trials if trial.status == Trial.PENDING), None)


class _Watch(tune.Callback):
    def __init__(
        self, searcher: JournalledSearcher, signals: list[int], placement: Placement
    ) -> None:
        self.searcher, self.signals, self.placement = searcher, signals, placement
        self.patient_until = time.monotonic() + PATIENCE_S

    def on_trial_start(self, *arguments: Any, **info: Any) -> None:
        self.patient_until = float("inf")

    def on_step_end(self, *arguments: Any, **info: Any) -> None:
        if self.signals:
            raise KeyboardInterrupt
        if self.searcher.fault:
            raise self.searcher.fault
        if time.monotonic() > self.patient_until:
            report_waiting(self.placement)
            self.patient_until = float("inf")

    def __getstate__(self) -> dict[str, Any]:
        return {}


@contextmanager
def _hide_incomplete_trials() -> Iterator[None]:
    """Keeps Tune from listing as lost the trials that the searcher has run again."""

    def is_true(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Trials did not complete")

    logger = logging.getLogger("ray.tune.tune")
    logger.addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)


def run_tuner(
    objective: Objective, searcher: JournalledSearcher, placement: Placement, run_folder: Path
) -> None:
    """Runs the searcher's trials. Ray must be running.

    Tune's own files are kept, in the run's folder, only for callbacks and a caller's scheduler.
    """
    request = searcher.request
    kind, search, plugins = request.kind, request.search, request.plugins
    own_scheduler = plugins.make_scheduler(search, objective.folds)
    scheduler = own_scheduler or FIFOScheduler()
    if type(scheduler).choose_trial_to_run is FIFOScheduler.choose_trial_to_run:
        scheduler.choose_trial_to_run = _choose_newest
    shared = {"objective": objective, "placement": placement, "is_scheduled": bool(own_scheduler)}
    trainable = tune.with_parameters(TrialWorker, **shared)
    trainable = tune.with_resources(trainable, {"cpu": placement.cpus, "gpu": placement.gpus})
    trainable.__name__ = trainable.__qualname__ = f"{kind}_trials"  # as Ray's dashboard shows it
    numbers = iter(range(searcher.journal.next_number, sys.maxsize))  # Tune pickles it
    is_kept = bool(search.callbacks or plugins.callbacks or plugins.scheduler)
    syncing = {"TUNE_GLOBAL_CHECKPOINT_S": str(SYNC_S if is_kept else NEVER_S)}
    total = None if search.minutes else request.count
    with (
        tempfile.TemporaryDirectory(prefix="mitoray-tune-") as scratch,
        set_environment(TUNE_ENVIRONMENT | syncing),
        show_progress(f"Tuning {kind} with {search.name}", total) as progress,
        _hide_incomplete_trials(),
        hasten_tune(),
        defer_signals() as signals,
    ):
        searcher.listeners.append(progress.update)
        callbacks = plugins.make_callbacks(search, run_folder)
        tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=placement.workers,
                reuse_actors=True,
                trial_name_creator=lambda _: f"{kind}-{next(numbers)}",
                trial_dirname_creator=lambda trial: f"{trial}-{trial.trial_id}",
            ),
            run_config=tune.RunConfig(
                storage_path=str(run_folder.absolute() / "tune") if is_kept else scratch,
                verbose=0,
                callbacks=[_Watch(searcher, signals, placement), *callbacks],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
