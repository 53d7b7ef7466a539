"""Any swarm as a `ray.tune.search.Searcher`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.search import Searcher
from ray.tune.utils import merge_dicts

from mitoray.search.ahba import AHBA
from mitoray.search.cboa import CBOA
from mitoray.search.forecast import Forecasts
from mitoray.search.space import Space
from mitoray.search.swarm import Move, RandomSearch, Swarm

Config = dict[str, Any]
STEP = "training_iteration"


class SwarmSearch(Searcher):
    """Searches `space`, or the Tuner's `param_space`. It never makes a worker wait.

    `points_to_evaluate` are tried first, and each must give every searched parameter.
    A trial that a scheduler stops early counts with a forecast of its final value.
    `options` go to the swarm: `agents`, `budget` and, for the butterflies, `chaotic_map`.
    """

    algorithm: type[Swarm] = RandomSearch
    _metric: str | None
    _mode: str | None

    def __init__(
        self,
        space: Config | None = None,
        metric: str | None = None,
        mode: str | None = None,
        seed: int | None = None,
        points_to_evaluate: Sequence[Config] = (),
        algorithm: type[Swarm] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        self.algorithm = algorithm or self.algorithm
        self._seed, self._options = seed, options
        self._queue = list(points_to_evaluate or ())
        self._pending: dict[str, Move | np.ndarray] = {}
        self._forecasts = Forecasts()
        self._space: Space | None = None
        if space:
            self._start(Space(space))

    def _start(self, space: Space) -> None:
        self._space = space
        self._swarm = self.algorithm(len(space.axes), self._seed, axes=space.axes, **self._options)
        for config in self._queue:
            space.encode(config)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        self._metric, self._mode = self._metric or metric, self._mode or mode
        space = Space(config or {})
        if space.axes and self._space:
            return False
        if space.axes:
            self._start(space)
        return True

    def _ready(self) -> Space:
        if not (self._space and self._metric and self._mode):
            raise RuntimeError(
                "The search needs a space, a metric and a mode. Give them to it or to the Tuner."
            )
        return self._space

    def _loss(self, value: float | None) -> float:
        if value is None:
            return math.nan
        return -float(value) if self._mode == "max" else float(value)

    def suggest(self, trial_id: str) -> Config:
        space = self._ready()
        if self._queue:
            config = self._queue.pop(0)
            point = self._pending[trial_id] = space.encode(config)
            self._swarm.expect(point)
            return merge_dicts(space.decode(point), config)
        move = self._pending[trial_id] = self._swarm.ask()
        return space.decode(move.point)

    def on_trial_result(self, trial_id: str, result: Config) -> None:
        self._forecasts.add(trial_id, result.get(STEP, 1), self._loss(result.get(self.metric)))

    def on_trial_complete(
        self, trial_id: str, result: Config | None = None, error: bool = False
    ) -> None:
        asked = self._pending.pop(trial_id, None)
        result = {} if error or not result else result
        step, loss = result.get(STEP, 1), self._loss(result.get(self.metric))
        # Tune repeats the last result of a function that has returned. That one is final.
        if step not in self._forecasts.losses[trial_id]:
            loss = self._forecasts.final(trial_id, step, loss)
        if isinstance(asked, Move):
            self._swarm.tell(asked, loss)
        elif asked is not None:
            self._swarm.observe(asked, loss)

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        point, name, steps = self._ready().encode(parameters), object(), intermediate_values or []
        for step, earlier in enumerate(steps, start=1):
            self._forecasts.add(name, step, self._loss(earlier))
        loss = math.nan if error or (pruned and not steps) else self._loss(value)
        if pruned and steps and not error:
            loss = self._forecasts.final(name, len(steps), self._loss(steps[-1]))
        self._swarm.observe(point, loss)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.__dict__))

    def restore(self, checkpoint_path: str) -> None:
        self.__dict__.update(cloudpickle.loads(Path(checkpoint_path).read_bytes()))


class AHBASearch(SwarmSearch):
    """The screened hummingbird algorithm. Arguments as for `SwarmSearch`."""

    algorithm = AHBA


class CBOASearch(SwarmSearch):
    """The screened chaotic butterfly algorithm. Arguments as for `SwarmSearch`."""

    algorithm = CBOA
