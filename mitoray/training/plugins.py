"""The searcher, the scheduler and the callbacks of a search: by name, or the caller's objects."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mitoray.domains import Space, make_tune_space
from mitoray.errors import UsageError
from mitoray.storage import is_remote
from mitoray.training.config import CUSTOM, SWARMS, TUNE_SEARCHERS, SearchSettings

SCORE, MODE = "score", "max"


@dataclass(frozen=True)
class Plugins:
    """The caller's own objects of Tune's. Each search works on a copy of the first two."""

    searcher: Any = None
    scheduler: Any = None
    callbacks: Sequence[Any] = ()

    def check(self, search: SearchSettings, run_folder: Path) -> None:
        """Refuses, before any work, what a search could not start with."""
        if search.name == CUSTOM and self.searcher is None:
            raise UsageError(
                "This search had a searcher of your own. Pass it again, or give --searcher."
            )
        for module in {search.name, *search.callbacks} & {*TUNE_SEARCHERS, "mlflow"}:
            if not find_spec(module):
                raise UsageError(f"This search needs the library {module}. Install it.")
        has_no_store = is_remote(run_folder) and "MLFLOW_TRACKING_URI" not in os.environ
        if "mlflow" in search.callbacks and has_no_store:
            raise UsageError(f"{run_folder}: cannot hold MLflow's store. Set MLFLOW_TRACKING_URI.")
        if self.scheduler is not None:
            _check_scheduler(self.scheduler)

    def make_searcher(self, search: SearchSettings, space: Space, seed: int) -> Any:
        from ray import tune

        from mitoray.search.adapter import SwarmSearch

        if search.name in SWARMS:
            searcher = SwarmSearch(seed=seed, algorithm=SWARMS[search.name], **search.options())
        elif search.name == CUSTOM:
            searcher = deepcopy(self.searcher)
        else:
            searcher = tune.create_searcher(search.name, seed=seed, random_state_seed=seed)
        is_set = searcher.set_search_properties(SCORE, MODE, make_tune_space(space))
        if not is_set or (searcher.metric, searcher.mode) != (SCORE, MODE):
            raise UsageError(
                f"The {type(searcher).__name__} has a space, a metric or a mode of its own. Leave"
                " them out, and set search.space and search.metric."
            )
        return searcher

    def make_scheduler(self, search: SearchSettings, folds: int) -> Any:
        """Returns the scheduler, for which a fold is a step, or None if the search has none."""
        from ray.tune import schedulers

        if self.scheduler is not None:
            scheduler = deepcopy(self.scheduler)
        elif search.scheduler == "asha":
            scheduler = schedulers.ASHAScheduler(max_t=folds, reduction_factor=2)
        elif search.scheduler == "median":
            scheduler = schedulers.MedianStoppingRule("training_iteration", grace_period=1)
        else:
            return None
        scheduler.set_search_properties(SCORE, MODE)
        return scheduler

    def make_callbacks(self, search: SearchSettings, run_folder: Path) -> list[Any]:
        callbacks = list(self.callbacks)
        if "tensorboard" in search.callbacks:
            from ray.tune.logger import TBXLoggerCallback

            callbacks.append(TBXLoggerCallback())
        if "mlflow" in search.callbacks:
            from ray.air.integrations.mlflow import MLflowLoggerCallback

            folder = run_folder.absolute()
            uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}"
            callbacks.append(MLflowLoggerCallback(uri, experiment_name=folder.name))
        return callbacks


def _check_scheduler(scheduler: Any) -> None:
    from ray.tune.schedulers import PopulationBasedTraining

    name = type(scheduler).__name__
    if isinstance(scheduler, PopulationBasedTraining):
        raise UsageError(
            f"{name} changes a trial between its steps, which here are folds. Use one that only"
            " stops or pauses trials, such as ASHA."
        )
    if scheduler.metric not in (None, SCORE):
        raise UsageError(
            f"The {name} has a metric of its own. Leave it out, and set search.metric."
        )
