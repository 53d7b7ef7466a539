"""Runs trials in a Ray Tuner, on workers that stay alive between them."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from mitoray.classifiers.kinds import Kind, Parameters
from mitoray.cluster.connection import defer_signals, set_environment
from mitoray.cluster.placement import Placement
from mitoray.cluster.pool import ATTEMPTS, PATIENCE_S, report_waiting
from mitoray.device import DeviceError, find_gpu_fault
from mitoray.errors import MitorayError
from mitoray.progress import log, show_progress
from mitoray.search.adapter import STEP, SwarmSearch
from mitoray.search.space import domain_of
from mitoray.search.swarm import Axis, Screened
from mitoray.search.trials import UNTUNED, Pruner, running_means
from mitoray.training.config import SWARMS, SearchSettings
from mitoray.training.trials import Journal, Objective, TrialResult


class JournalledSearcher(Searcher):
    """Stands between Tune and a swarm: replays the journal, and writes each new trial to it.

    The untuned trial comes first if the journal lacks it, and is never pruned.
    """

    def __init__(
        self,
        journal: Journal,
        kind: Kind,
        untuned: Parameters,
        space: dict[str, Axis],
        search: SearchSettings,
        seed: int,
    ) -> None:
        super().__init__(metric="score", mode="max")
        self.journal, self.kind, self.untuned, self.search = journal, kind, untuned, search
        self.pruner = Pruner()
        self.in_flight: dict[str, tuple[str, Parameters]] = {}
        self.advance: Callable[[], object] = lambda: None
        self.fault: Exception | None = None
        self.best = max((own.score or 0 for own in journal.list_finished(kind)), default=0)
        first = journal.find(kind, untuned)
        algorithm = SWARMS[search.name]
        self.untuned_due = first is None
        # A surrogate learns from anyone's trials. The searchers for comparison see only their own.
        known = [
            trial
            for trial in journal.trials
            if trial.classifier == kind
            and (
                issubclass(algorithm, Screened) or trial is first or trial.searcher == search.label
            )
        ]
        self.swarm = SwarmSearch(
            {name: domain_of(axis) for name, axis in space.items()},
            metric="score",
            mode="max",
            # A resumed search must not draw the points that it drew before.
            seed=seed + 2**31 * sum(trial is not first for trial in known),
            points_to_evaluate=[] if first else [untuned],
            algorithm=algorithm,
            **search.options(),
        )
        for trial in known:
            means = running_means(trial.fold_scores)
            self.pruner.add(trial.fold_scores)
            self.swarm.add_evaluated_point(
                trial.parameters, means[-1] if means else 0, not means, trial.score is None, means
            )

    def suggest(self, trial_id: str) -> dict[str, Any]:
        parameters = self.untuned | self.swarm.suggest(trial_id)
        label, self.untuned_due = UNTUNED if self.untuned_due else self.search.label, False
        self.in_flight[trial_id] = label, parameters
        stoppable = self.search.stop_early and label != UNTUNED
        prune_below = self.pruner.prune_below() if stoppable else []
        return {"kind": self.kind, "parameters": parameters, "prune_below": prune_below}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        end = "its worker died" if error or not result else result["end"]
        if isinstance(end, Exception):
            self.fault = end
            return
        try:
            trial = self.journal.add(self.kind, *self.in_flight.pop(trial_id), end)
        except Exception as fault:  # Tune would bury it in an error of its own
            self.fault = fault
            return
        if trial.score is not None and trial.score > self.best:
            self.best = trial.score
            log.info(f"Trial {trial.number} is the best {self.kind} so far: {trial.score:.4f}.")
        self.pruner.add(trial.fold_scores)
        means = enumerate(running_means(trial.fold_scores), start=1)
        steps = [{"score": mean, STEP: step} for step, mean in means]
        for step in steps[:-1]:
            self.swarm.on_trial_result(trial_id, step)
        self.swarm.on_trial_complete(trial_id, steps[-1] if steps else None)
        self.advance()

    def save(self, checkpoint_path: str) -> None:
        """Does nothing: the journal is the record."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher into a snapshot that nothing reads


TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the journal is the record
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune would take Ctrl-C for the end of the search
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class TrialWorker(tune.Trainable):
    """Runs a trial in one step. It prunes by itself, which saves a scheduler's trip per fold."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self.objective: Objective = shared["objective"]
        self.fault: MitorayError | None = None
        try:
            shared["placement"].prepare_worker()
        except MitorayError as error:  # Tune would only start another worker, to fail alike
            self.fault = error

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        return {"done": True, "end": self.fault or self._run_trial()}

    def _run_trial(self) -> TrialResult | str | MitorayError:
        """Returns the trial's progress, why it failed, or a fault that ends the whole search."""
        trial = (self.config[key] for key in ("kind", "parameters", "prune_below"))
        try:
            return self.objective.run_trial(*trial)
        except DeviceError as error:
            return error
        except Exception as error:  # a retry would fail alike; Tune retries only a dead worker
            if self.objective.device == "cuda" and find_gpu_fault():
                raise  # this process has lost its GPU for good, so Tune must replace it
            return f"{type(error).__name__}: {error}"


class _NewestFirst(FIFOScheduler):
    """Gives a freed worker to the newest trial.

    Tune would give it to the oldest, and cancel the worker that is starting for that one. With
    short trials, or nodes that arrive late, most workers would then never come up.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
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


def run_tuner(
    objective: Objective, searcher: JournalledSearcher, count: int, placement: Placement
) -> None:
    """Adds `count` trials to the searcher's journal. Ray must be running."""
    trainable = tune.with_parameters(TrialWorker, objective=objective, placement=placement)
    with (
        tempfile.TemporaryDirectory(prefix="mitoray-tune-") as storage,
        set_environment(TUNE_ENVIRONMENT),
        show_progress(f"Tuning {searcher.kind} with {searcher.search.name}", count) as progress,
        defer_signals() as signals,
    ):
        searcher.advance = progress.update
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": placement.cpus, "gpu": placement.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_NewestFirst(),
                num_samples=count,
                max_concurrent_trials=placement.workers,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                verbose=0,
                callbacks=[_Watch(searcher, signals, placement)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=ATTEMPTS - 1),
            ),
        ).fit()
