"""Any swarm as a `ray.tune.search.Searcher`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search import Searcher
from ray.tune.utils import merge_dicts

from mitoray.search.ahba import AHBA
from mitoray.search.cboa import CBOA
from mitoray.search.space import Config, Space, SpaceFunction
from mitoray.search.swarm import Move, RandomSearch, Swarm


class Forecasts:
    """Estimates where a trial that was stopped early would have ended."""

    def __init__(self) -> None:
        self.losses: dict[object, dict[int, float]] = defaultdict(dict)
        self.longest = 0

    def add(self, trial: object, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self.losses[trial][step] = loss
            self.longest = max(self.longest, step)

    def final(self, trial: object, step: int, loss: float) -> float:
        """Adds what the longest trials gained from this step on, but claims no new best by it."""
        self.add(trial, step, loss)
        last = self.longest
        whole = [curve for curve in self.losses.values() if step in curve and last in curve]
        if step >= last or not whole or not math.isfinite(loss):
            return loss
        change = median(curve[last] - curve[step] for curve in whole)
        return max(loss + change, min(loss, *(curve[last] for curve in whole)))


def scalarise(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Makes one loss of each row's several, as ParEGO does. Its minimum is on the Pareto front."""
    is_known = np.isfinite(losses).all(axis=1)
    values = np.full(len(losses), np.nan)
    if len(known := losses[is_known]):
        weighted = weights * (known - known.min(axis=0)) / np.ptp(known, axis=0).clip(1e-300)
        values[is_known] = weighted.max(axis=1) + 0.05 * weighted.sum(axis=1)
    return values


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


STEP = "training_iteration"
SIGNS = {"min": 1, "max": -1, "obs": 0}
Value = float | Sequence[float] | None


class SwarmSearch(Searcher):
    """Searches `space`, or the Tuner's `param_space`. It never makes a worker wait.

    `space` may be a function that draws from a trial, and `metric` and `mode` may be lists.
    `points_to_evaluate` are tried first, or with `evaluated_rewards` taken as tried.
    A trial that a scheduler stops early counts with a forecast of its final value.
    `options` go to the swarm: `agents`, `budget` and, for the butterflies, `chaotic_map`.
    """

    algorithm: type[Swarm] = RandomSearch
    _metric: str | list[str] | None
    _mode: str | list[str] | None

    def __init__(
        self,
        space: Config | SpaceFunction | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        seed: int | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        algorithm: type[Swarm] | None = None,
        evaluated_rewards: Sequence[Value] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        self.algorithm = algorithm or self.algorithm
        self._seed, self._options = seed, options
        self._queue = list(points_to_evaluate or ())
        self._rewards = [] if evaluated_rewards is None else list(evaluated_rewards)
        if self._rewards and len(self._rewards) != len(self._queue):
            raise ValueError("Give one of evaluated_rewards for each of points_to_evaluate.")
        self._pending: dict[str, Move | np.ndarray] = {}
        self._forecasts = Forecasts()
        self._tried: list[tuple[np.ndarray, np.ndarray]] = []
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
        if isinstance(self._mode, str):
            self._metric = self._metric or DEFAULT_METRIC  # Tune's name for a bare number
        if not (self._space and self._metric and self._mode):
            raise RuntimeError(
                "The search needs a space, a metric and a mode. Give them to it or to the Tuner."
            )
        rewards, self._rewards = self._rewards, []
        for reward in rewards:
            self.add_evaluated_point(self._queue.pop(0), reward)
        return self._space

    def _read_losses(self, value: Value | list[Any]) -> np.ndarray:
        """Returns a loss for each objective, of which a missing one is NaN."""
        signs = np.array([SIGNS[mode] for mode in _as_list(self._mode)])
        return np.asarray(np.array(value, float) * signs)[signs != 0]

    def _read_result(self, result: Config) -> np.ndarray:
        return self._read_losses([result.get(name) for name in _as_list(self._metric)])

    def _record(self, asked: Move | np.ndarray, losses: np.ndarray) -> None:
        self._tried.append((asked.point if isinstance(asked, Move) else asked, losses))
        if isinstance(asked, Move):
            self._swarm.tell(asked, float(losses.sum()))
        else:
            self._swarm.observe(asked, float(losses.sum()))

    def suggest(self, trial_id: str) -> Config:
        space = self._ready()
        if self._queue:
            config = self._queue.pop(0)
            point = self._pending[trial_id] = space.encode(config)
            self._swarm.expect(point)
            return merge_dicts(space.decode(point), config)
        if self._tried and (objectives := len(self._tried[0][1])) > 1:
            points, losses = map(np.array, zip(*self._tried, strict=True))
            weights = self._swarm.rng.dirichlet(np.ones(objectives))
            self._swarm.revalue(points, scalarise(losses, weights))
        move = self._pending[trial_id] = self._swarm.ask()
        return space.decode(move.point)

    def on_trial_result(self, trial_id: str, result: Config) -> None:
        if len(losses := self._read_result(result)) == 1:
            self._forecasts.add(trial_id, result.get(STEP, 1), losses[0])

    def on_trial_complete(
        self, trial_id: str, result: Config | None = None, error: bool = False
    ) -> None:
        result = {} if error or not result else result
        step, losses = result.get(STEP, 1), self._read_result(result)
        # Tune repeats the last result of a function that has returned. That one is final.
        if len(losses) == 1 and step not in self._forecasts.losses[trial_id]:
            losses[0] = self._forecasts.final(trial_id, step, losses[0])
        if trial_id in self._pending:
            self._record(self._pending.pop(trial_id), losses)

    def add_evaluated_point(
        self,
        parameters: Config,
        value: Value,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        point, name = self._ready().encode(parameters), object()
        losses = self._read_losses(None if error or pruned else value)
        if len(losses) == 1:
            steps = [self._read_losses(own)[0] for own in intermediate_values or ()]
            for step, earlier in enumerate(steps, start=1):
                self._forecasts.add(name, step, earlier)
            if pruned and steps and not error:
                losses[0] = self._forecasts.final(name, len(steps), steps[-1])
        self._record(point, losses)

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
