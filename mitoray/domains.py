"""Search spaces as plain data: each key has a domain in Ray Tune's words, as {randint: [2, 11]}."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Domain = dict[str, Any]
Space = dict[str, Domain]

RANGES = ("uniform", "loguniform", "randint", "lograndint")
WORDS = ("choice", *RANGES, *(f"q{word}" for word in RANGES))

CACHED = "cached"
"""Stands for the options of a choice between all cached layers or pools, and each alone."""


def is_domain(value: object) -> bool:
    return isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in WORDS


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value or domain of nested settings, with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value and not is_domain(value):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_space(values: Mapping[str, Any]) -> Space:
    """Returns the checked domain of each dotted key. Tune's own objects may stand for domains."""
    space = dict(flatten_keys(_read_value(values, "search.space")))
    for key, domain in space.items():
        if not is_domain(domain):
            raise ValueError(
                f"'{key}' has no domain. Write it as {{choice: [a, b]}}, or with one of"
                f" {', '.join(WORDS[1:])}"
            )
    return space


def _read_value(value: Any, key: str) -> Any:
    if type(value).__module__.startswith("ray.tune"):
        value = _describe(value)
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value):
        return float(value)  # YAML reads 1e-4 as text
    if not isinstance(value, Mapping):
        return value
    if not is_domain(value):
        return {name: _read_value(own, name) for name, own in value.items()}
    ((word, arguments),) = value.items()
    if word != "choice":
        return {word: _read_bounds(word, arguments, key)}
    if arguments == CACHED:
        return dict(value)
    if not isinstance(arguments, list | tuple) or not arguments:
        raise ValueError(f"the choice of '{key}' needs a list of options")
    return {word: [_read_value(option, key) for option in arguments]}


def _describe(domain: Any) -> Domain:
    """Returns one of Tune's own domains in words."""
    from ray.tune.search import sample

    if isinstance(domain, sample.Categorical):
        return {"choice": domain.categories}
    sampler = domain.get_sampler()
    step = [sampler.q] if isinstance(sampler, sample.Quantized) else []
    sampler = sampler.get_sampler() if step else sampler
    if not isinstance(domain, sample.Integer | sample.Float) or isinstance(sampler, sample.Normal):
        raise ValueError(f"a domain needs bounds. Use one of {', '.join(WORDS)}")
    scale = "log" if isinstance(sampler, sample.LogUniform) else ""
    kind = "randint" if isinstance(domain, sample.Integer) else "uniform"
    return {f"{'q' * len(step)}{scale}{kind}": [domain.lower, domain.upper, *step]}


def _read_bounds(word: str, arguments: Any, key: str) -> list[float]:
    parts = "low, high, step" if word.startswith("q") else "low, high"
    kind = "whole numbers" if word.endswith("int") else "numbers"
    least = 0 if "log" in word else -math.inf
    fault = ValueError(
        f"the {word} of '{key}' needs [{parts}]: {kind}, of which high is the higher"
        + ", all above 0" * ("log" in word)
    )
    try:
        numbers = list(map(float, arguments))
        low, high, *step = numbers
    except (TypeError, ValueError):
        raise fault from None
    if (
        len(step) != word.startswith("q")
        or not least < low < high < math.inf
        or min(step, default=1) <= 0
    ):
        raise fault
    if kind == "numbers":
        return numbers
    if not all(number.is_integer() for number in numbers):
        raise fault
    return list(map(int, numbers))


def _fill(spec: Any, take: Callable[[str, Domain], Any], name: str = "") -> Any:
    """Returns `spec` with what `take` answers for each domain, which has a name of its own.

    A choice is asked for as an index, so its options may be anything, and hold further domains.
    """
    if not isinstance(spec, Mapping):
        return spec
    if not is_domain(spec):
        return {key: _fill(own, take, f"{name} {key}".strip()) for key, own in spec.items()}
    if "choice" not in spec:
        return take(name, dict(spec))
    options = [_fill(own, take, f"{name} {index}") for index, own in enumerate(spec["choice"])]
    return options[take(name, {"choice": list(range(len(options)))})]


def list_axes(space: Space) -> Space:
    """Returns a plain domain for each one of a space, those within its choices too."""
    axes: Space = {}

    def note(name: str, domain: Domain) -> int:
        axes[name] = domain
        return 0

    _fill(space, note)
    return axes


def assemble(space: Space, drawn: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a value for each of `list_axes` stands for."""
    return dict(_fill(space, lambda name, _: drawn[name]))


def locate(space: Space, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `assemble`, for a space whose choices hold no further domains."""
    return {
        name: domain["choice"].index(settings[name]) if "choice" in domain else settings[name]
        for name, domain in space.items()
    }


def list_extremes(domain: Domain) -> list[Any]:
    """Returns each option of a choice, or both ends of a range."""
    ((word, arguments),) = domain.items()
    if word != "choice":
        return [arguments[0], arguments[1] - (word in ("randint", "lograndint"))]
    options = [] if arguments == CACHED else arguments
    return [_fill(option, lambda _, own: list_extremes(own)[0]) for option in options]


def list_probes(domain: Domain) -> list[Any]:
    """Returns values that a setting must take to have this domain: its extremes, and a fraction."""
    extremes = list_extremes(domain)
    if not next(iter(domain)).endswith("uniform"):
        return extremes
    low, high = extremes
    return [low, high, low + (high - low) / math.pi]


def holds(domain: Domain, value: Any) -> bool:
    """Tells whether a value is an option of a plain choice, or lies within a range."""
    extremes = list_extremes(domain)
    if "choice" in domain:
        return value in extremes
    return isinstance(value, int | float) and extremes[0] <= value <= extremes[1]


def make_tune_space(space: Space) -> dict[str, Any]:
    """Returns Tune's own objects for domains that hold no further ones."""
    from ray import tune

    return {
        name: tune.choice(arguments) if word == "choice" else getattr(tune, word)(*arguments)
        for name, domain in space.items()
        for word, arguments in domain.items()
    }
