"""Any swarm as a `ray.tune.search.Searcher`."""

import copy
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.tune.search import Searcher, sample
from ray.tune.search.variant_generator import assign_value, parse_spec_vars
from ray.tune.utils import merge_dicts

from mitoray.search.ahba import AHBA
from mitoray.search.cboa import CBOA
from mitoray.search.swarm import Axis, Move, RandomSearch, Swarm


def _axis(name: str, domain: sample.Domain) -> Axis:
    if isinstance(domain, sample.Categorical):
        if any(parse_spec_vars({"options": list(domain.categories)})[1:]):
            raise ValueError(f"'{name}' has a search space among its options. Use a key for each.")
        return Axis.choice(domain.categories)
    sampler = domain.get_sampler()
    step = sampler.q if isinstance(sampler, sample.Quantized) else None
    sampler = sampler.get_sampler() if step else sampler
    if not isinstance(domain, sample.Integer | sample.Float) or isinstance(sampler, sample.Normal):
        raise ValueError(
            f"'{name}' has no bounds to search between."
            " Use a uniform, log-uniform, integer or choice domain."
        )
    low = domain.lower
    high = domain.upper
    whole = isinstance(domain, sample.Integer)
    if whole and step in (None, 1):  # Tune includes the upper end only when it quantises
        high, step = high - 1, 1
    if step:
        low, high = math.ceil(low / step - 1e-9) * step, math.floor(high / step + 1e-9) * step
    return Axis(low, high, isinstance(sampler, sample.LogUniform), step, whole)


def domain_of(axis: Axis) -> sample.Domain:
    """Returns the Tune domain with the same values as `axis`."""
    if axis.options is not None:
        return sample.choice(list(axis.options))
    if axis.whole and axis.step == 1:
        return (sample.lograndint if axis.log else sample.randint)(axis.low, axis.high + 1)
    domain = (sample.Integer if axis.whole else sample.Float)(axis.low, axis.high)
    domain = domain.loguniform() if axis.log else domain.uniform()
    return domain.quantized(axis.step) if axis.step else domain


class Space:
    """A Ray Tune search space, seen as a unit cube."""

    def __init__(self, spec: dict[str, Any]) -> None:
        _, domains, grids = parse_spec_vars(spec)
        if grids:
            raise ValueError("A swarm cannot follow grid_search. Use tune.choice.")
        self.spec = spec
        self.paths = [path for path, _ in domains]
        self.axes = [_axis(_name(path), domain) for path, domain in domains]

    def decode(self, point: np.ndarray) -> dict[str, Any]:
        config = copy.deepcopy(self.spec)
        for path, axis, share in zip(self.paths, self.axes, point, strict=True):
            assign_value(config, path, axis.decode(float(share)))
        return config

    def encode(self, config: dict[str, Any]) -> np.ndarray:
        shares = []
        for path, axis in zip(self.paths, self.axes, strict=True):
            try:
                shares.append(axis.encode(functools.reduce(operator.getitem, path, config)))
            except (LookupError, TypeError, ValueError):
                raise ValueError(
                    f"The point {config} has no valid '{_name(path)}'."
                    " Give every searched parameter a value of its domain."
                ) from None
        return np.array(shares)


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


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
        step = result.get(STEP, 1)
        loss = self._loss(result.get(self.metric))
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
        point = self._ready().encode(parameters)
        name = object()
        steps = intermediate_values or []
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
