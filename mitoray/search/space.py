"""A Ray Tune search space as a unit cube, with an axis for each parameter of any branch."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ray.tune.search import sample
from ray.tune.search.variant_generator import parse_spec_vars
from ray.tune.utils.util import unflatten_dict

from mitoray.search.swarm import UNUSED, Axis

Config = dict[str, Any]
Keys = tuple[Any, ...]

PROBES = 500
"""A space is drawn from until so many draws in a row have shown no new parameter."""

MOST_BRANCHES = 32


class Draw:
    """One configuration in the making. It answers a space's function as an Optuna trial would.

    `find_share` places each parameter on its axis.
    """

    def __init__(self, find_share: Callable[[str, Axis], float]) -> None:
        self.find_share = find_share
        self.axes: dict[str, Axis] = {}
        self.shares: dict[str, float] = {}
        self.params: Config = {}

    def take(self, name: str, axis: Axis) -> Any:
        if name not in self.params:
            self.axes[name], self.shares[name] = axis, self.find_share(name, axis)
            self.params[name] = axis.decode(self.shares[name])
        return self.params[name]

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        return self.take(name, Axis.choice(choices))

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        high = low + step * math.floor((high - low) / step + 1e-9) if step else high
        return float(self.take(name, Axis(low, high, log, step, origin=low)))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        axis = Axis(low, high - (high - low) % step, log, step, whole=True, origin=low)
        return int(self.take(name, axis))


SpaceFunction = Callable[[Any], Config | None]


class Space:
    """Maps points to configurations, of Tune's domains or of a function that draws from a trial."""

    def __init__(self, spec: Config | SpaceFunction) -> None:
        self.spec = spec
        self.rng = np.random.default_rng(0)
        draws: list[Draw] = []
        found: dict[str, Axis] = {}
        probes_left = PROBES
        while probes_left := probes_left - 1:
            draws.append(draw := Draw(lambda *_: self.rng.random()))
            self._build(draw)
            for name, axis in draw.axes.items():
                probes_left = probes_left if name in found else PROBES
                # An axis that depends on another parameter has no steps of its own.
                found[name] = axis if found.get(name, axis) == axis else Axis()
        self.names = list(found)
        self.axes = [replace(found[name], needs=_find_need(name, found, draws)) for name in found]

    def decode(self, point: np.ndarray) -> Config:
        shares = dict(zip(self.names, map(float, point), strict=True))
        return self._build(Draw(lambda name, _: shares.get(name, self.rng.random())))

    def encode(self, config: Config) -> np.ndarray:
        """Returns the point of a configuration that gives each parameter of its branch."""

        def find_share(name: str, axis: Axis) -> float:
            try:
                return axis.encode(values[name] if name in values else _look_up(config, name))
            except (LookupError, TypeError, ValueError):
                raise ValueError(
                    f"The point {config} has no valid '{name}'."
                    " Give every searched parameter a value of its domain."
                ) from None

        values = config if callable(self.spec) else _list_values(self.spec, config, ()) or {}
        self._build(draw := Draw(find_share))
        return np.array([draw.shares.get(name, UNUSED) for name in self.names])

    def _build(self, draw: Draw) -> Config:
        if not callable(self.spec):
            return dict(_fill(self.spec, draw, ()))
        constants = self.spec(draw) or {}
        return dict(unflatten_dict(draw.params | constants))


def _look_up(config: Config, name: str) -> Any:
    return functools.reduce(operator.getitem, name.split("/"), config)


def _name(keys: Keys) -> str:
    return "/".join(map(str, keys))


def _is_conditional(domain: sample.Domain) -> bool:
    options = domain.categories if isinstance(domain, sample.Categorical) else []
    return any(parse_spec_vars({"options": list(options)})[1:])


def _fill(spec: Any, draw: Draw, keys: Keys) -> Any:
    """Returns `spec` with a drawn value in the place of each domain."""
    if isinstance(spec, dict):
        if "grid_search" in spec:
            raise ValueError("A swarm cannot follow grid_search. Use tune.choice.")
        return {key: _fill(own, draw, (*keys, key)) for key, own in spec.items()}
    if type(spec) in (list, tuple):
        return type(spec)(_fill(own, draw, (*keys, index)) for index, own in enumerate(spec))
    if not isinstance(spec, sample.Domain):
        return spec
    if not isinstance(spec, sample.Categorical):
        return draw.take(_name(keys), _read_axis(_name(keys), spec))
    if not _is_conditional(spec):
        return draw.take(_name(keys), Axis.choice(spec.categories))
    branch = draw.take(_name(keys), Axis.choice(range(len(spec.categories))))
    return _fill(spec.categories[branch], draw, (*keys, f"#{branch}"))


def _list_values(spec: Any, value: Any, keys: Keys, is_branch: bool = False) -> Config | None:
    """Returns by name what `_fill` would draw to make `value`, or None for another branch's."""
    if isinstance(spec, sample.Categorical) and _is_conditional(spec):
        for branch, option in enumerate(spec.categories):
            if (own := _list_values(option, value, (*keys, f"#{branch}"), True)) is not None:
                return {_name(keys): branch} | own
        return None if is_branch else {}
    if isinstance(spec, sample.Domain):
        return {_name(keys): value}
    if type(spec) in (list, tuple) and type(value) in (list, tuple):
        spec, value = dict(enumerate(spec)), dict(enumerate(value))
    if not isinstance(spec, dict) or not isinstance(value, dict):
        return None if is_branch and spec != value else {}
    parts = [_list_values(spec[k], value[k], (*keys, k), is_branch) for k in spec if k in value]
    if is_branch and (spec.keys() != value.keys() or None in parts):
        return None
    return {name: own for part in parts for name, own in (part or {}).items()}


def _find_need(
    name: str, axes: dict[str, Axis], draws: Sequence[Draw]
) -> tuple[int, tuple[float, ...]] | None:
    """Returns the earlier axis, and its numbers, for which alone a parameter was drawn."""
    is_drawn = np.array([name in draw.shares for draw in draws])
    for index, (other, axis) in enumerate(axes.items()):
        if other == name or is_drawn.all():
            break
        numbers = axis.to_numbers(np.array([draw.shares.get(other, np.nan) for draw in draws]))
        needed = np.unique(numbers[is_drawn])
        is_branching = axis.step and len(np.unique(numbers)) <= MOST_BRANCHES
        if is_branching and (np.isin(numbers, needed) == is_drawn).all():
            return index, tuple(needed.tolist())
    return None


def _read_axis(name: str, domain: sample.Domain) -> Axis:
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
