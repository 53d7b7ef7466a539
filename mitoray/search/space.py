"""A Ray Tune search space, seen as a unit cube."""

import copy
import functools
import math
import operator
from typing import Any

import numpy as np
from ray.tune.search import sample
from ray.tune.search.variant_generator import assign_value, parse_spec_vars


class Axis:
    def __init__(self, path: tuple[Any, ...], domain: sample.Domain) -> None:
        self.path = path
        sampler = domain.get_sampler()
        self.step = sampler.q if isinstance(sampler, sample.Quantized) else None
        sampler = sampler.get_sampler() if self.step else sampler
        self.log = isinstance(sampler, sample.LogUniform)
        self.whole = not isinstance(domain, sample.Float)
        self.options = domain.categories if isinstance(domain, sample.Categorical) else None
        if isinstance(domain, sample.Categorical):
            self.low, self.high = 0, len(domain.categories) - 1
        elif isinstance(domain, sample.Integer):
            # Tune includes the upper end only when it quantises, by more than 1.
            self.low, self.high = domain.lower, domain.upper - (self.step in (None, 1))
        elif isinstance(domain, sample.Float) and not isinstance(sampler, sample.Normal):
            self.low, self.high = domain.lower, domain.upper
        else:
            raise ValueError(
                f"'{'/'.join(map(str, path))}' has no bounds to search between."
                " Use a uniform, log-uniform, integer or choice domain."
            )
        self.step = self.step or (1 if self.whole else None)
        if self.step:
            self.low = math.ceil(self.low / self.step - 1e-9) * self.step
            self.high = math.floor(self.high / self.step + 1e-9) * self.step
        # Half a step at each end gives the first and last values their full share of the axis.
        margin = (self.step or 0) / 2
        self.start, self.stop = self._scaled(self.low - margin), self._scaled(self.high + margin)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.log else value

    def decode(self, share: float) -> Any:
        value = self.start + share * (self.stop - self.start)
        value = math.exp(value) if self.log else value
        if self.step:
            value = round(value / self.step) * self.step
        value = min(max(value, self.low), self.high)
        if self.options is not None:
            return self.options[int(value)]
        return int(value) if self.whole else float(value)

    def encode(self, value: Any) -> float:
        number = value if self.options is None else self.options.index(value)
        scaled = self._scaled(min(max(number, self.low), self.high))
        return (scaled - self.start) / ((self.stop - self.start) or 1)


class Space:
    def __init__(self, spec: dict[str, Any]) -> None:
        _, domains, grids = parse_spec_vars(spec)
        if grids:
            raise ValueError("A swarm cannot follow grid_search. Use tune.choice.")
        self.spec = spec
        self.axes = [Axis(path, domain) for path, domain in domains]

    def decode(self, point: np.ndarray) -> dict[str, Any]:
        config = copy.deepcopy(self.spec)
        for axis, share in zip(self.axes, point, strict=True):
            assign_value(config, axis.path, axis.decode(float(share)))
        return config

    def encode(self, config: dict[str, Any]) -> np.ndarray:
        values = (functools.reduce(operator.getitem, axis.path, config) for axis in self.axes)
        return np.array([axis.encode(value) for axis, value in zip(self.axes, values, strict=True)])
