"""A Ray Tune search space, seen as a unit cube."""

import copy
import functools
import math
import operator
from typing import Any

import numpy as np
from ray.tune.search import sample
from ray.tune.search.variant_generator import assign_value, parse_spec_vars

from mitoray.search.axes import Axis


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
    low, high, whole = domain.lower, domain.upper, isinstance(domain, sample.Integer)
    if whole and step in (None, 1):  # Tune includes the upper end only when it quantises
        high, step = high - 1, 1
    if step:
        low, high = math.ceil(low / step - 1e-9) * step, math.floor(high / step + 1e-9) * step
    return Axis(low, high, isinstance(sampler, sample.LogUniform), step, whole)


def domain_of(axis: Axis) -> sample.Domain:
    """The Tune domain with the same values."""
    if axis.options is not None:
        return sample.choice(list(axis.options))
    if axis.whole and axis.step == 1:
        return (sample.lograndint if axis.log else sample.randint)(axis.low, axis.high + 1)
    domain = (sample.Integer if axis.whole else sample.Float)(axis.low, axis.high)
    domain = domain.loguniform() if axis.log else domain.uniform()
    return domain.quantized(axis.step) if axis.step else domain


class Space:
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
