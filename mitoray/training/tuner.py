"""Runs trials in a Ray Tuner, on workers that stay alive between them."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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


@dataclass
class _Proposal:
    """A trial that is not yet in the journal. `name` is what the swarm knows it by."""

    name: str
    label: str
    parameters: Parameters
    deaths: int = 0


class JournalledSearcher(Searcher):
    """Stands between Tune and a swarm: replays the journal, and writes `count` new trials to it.

    The untuned trial comes first if the journal lacks it, and is never pruned. A trial whose worker
    dies is proposed again. Tune's own retries miss a worker that dies while it takes a trial over.
    """

    def __init__(
        self,
        journal: Journal,
        kind: Kind,
        untuned: Parameters,
        space: dict[str, Axis],
        search: SearchSettings,
        seed: int,
        count: int,
    ) -> None:
        super().__init__(metric="score", mode="max")
        self.journal, self.kind, self.untuned, self.search = journal, kind, untuned, search
        self.pruner = Pruner()
        self.due = count
        self.in_flight: dict[str, _Proposal] = {}
        self.orphans: list[_Proposal] = []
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

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if not self.orphans and not self.due:
            return None if self.in_flight else Searcher.FINISHED
        proposal = self.orphans.pop(0) if self.orphans else self._propose(trial_id)
        self.in_flight[trial_id] = proposal
        stoppable = self.search.stop_early and proposal.label != UNTUNED
        prune_below = self.pruner.prune_below() if stoppable else []
        return {"kind": self.kind, "parameters": proposal.parameters, "prune_below": prune_below}

    def _propose(self, name: str) -> _Proposal:
        self.due -= 1
        label, self.untuned_due = UNTUNED if self.untuned_due else self.search.label, False
        return _Proposal(name, label, self.untuned | self.swarm.suggest(name))

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        proposal = self.in_flight.pop(trial_id)
        try:
            if result and not error:
                self._record(proposal, result["end"])
            else:
                self._count_death(proposal)
        except Exception as fault:  # Tune would bury it in an error of its own
            self.fault = fault

    def _count_death(self, proposal: _Proposal) -> None:
        proposal.deaths += 1
        if proposal.deaths < ATTEMPTS:
            log.warning("A worker died. Its trial runs again.")
            self.orphans.append(proposal)
        else:
            self._record(proposal, "its worker died")

    def _record(self, proposal: _Proposal, end: TrialResult | str | Exception) -> None:
        if isinstance(end, Exception):
            raise end
        trial = self.journal.add(self.kind, proposal.label, proposal.parameters, end)
        if trial.score is not None and trial.score > self.best:
            self.best = trial.score
            log.info(f"Trial {trial.number} is the best {self.kind} so far: {trial.score:.4f}.")
        self.pruner.add(trial.fold_scores)
        means = enumerate(running_means(trial.fold_scores), start=1)
        steps = [{"score": mean, STEP: step} for step, mean in means]
        for step in steps[:-1]:
            self.swarm.on_trial_result(proposal.name, step)
        self.swarm.on_trial_complete(proposal.name, steps[-1] if steps else None)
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
        except Exception as error:  # a retry would fail alike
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


def run_tuner(objective: Objective, searcher: JournalledSearcher, placement: Placement) -> None:
    """Runs the searcher's trials. Ray must be running."""
    title = f"Tuning {searcher.kind} with {searcher.search.name}"
    trainable = tune.with_parameters(TrialWorker, objective=objective, placement=placement)
    with (
        tempfile.TemporaryDirectory(prefix="mitoray-tune-") as storage,
        set_environment(TUNE_ENVIRONMENT),
        show_progress(title, searcher.due) as progress,
        _hide_incomplete_trials(),
        defer_signals() as signals,
    ):
        searcher.advance = progress.update
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": placement.cpus, "gpu": placement.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_NewestFirst(),
                num_samples=-1,
                max_concurrent_trials=placement.workers,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                verbose=0,
                callbacks=[_Watch(searcher, signals, placement)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
