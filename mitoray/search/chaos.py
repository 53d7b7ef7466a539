"""Chaotic maps on the unit interval."""

import math
from collections.abc import Callable

import numpy as np

MAPS: dict[str, Callable[[float], float]] = {
    "logistic": lambda x: 4 * x * (1 - x),
    "sine": lambda x: math.sin(math.pi * x),
    "tent": lambda x: x / 0.7 if x < 0.7 else (1 - x) / 0.3,
    "gauss": lambda x: (1 / x) % 1,
    "sinusoidal": lambda x: 2.3 * x * x * math.sin(math.pi * x),
    "singer": lambda x: 1.07 * (7.86 * x - 23.31 * x**2 + 28.75 * x**3 - 13.302875 * x**4),
    "iterative": lambda x: abs(math.sin(0.7 * math.pi / x)),
    "circle": lambda x: (x + 0.2 - 0.5 / (2 * math.pi) * math.sin(2 * math.pi * x)) % 1,
}


class Chaos:
    """The orbit of a map, started afresh if rounding ever lands it on an edge or a fixed point."""

    def __init__(self, name: str, rng: np.random.Generator) -> None:
        if name not in MAPS:
            raise ValueError(f"Unknown chaotic map '{name}'. Use one of: {', '.join(MAPS)}.")
        self.name, self.rng = name, rng
        self.value = self._start()

    def __call__(self) -> float:
        value = MAPS[self.name](self.value)
        alive = 1e-9 < value < 1 and abs(value - self.value) > 1e-9
        self.value = value if alive else self._start()
        return self.value

    def _start(self) -> float:
        # Clear of the logistic map's 0.5 and 0.75, and inside the sinusoidal map's basin.
        return float(self.rng.uniform(0.55, 0.74))
