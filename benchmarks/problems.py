"""Problems to minimise: test functions on mixed spaces.

The searchers' settings were chosen on `settling`. Figures are reported on `reporting`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import special_ortho_group

from mitoray.search.swarm import Axis

Config = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """A searcher sees `loss` plus normal noise of deviation `noise`, and is judged on `loss`."""

    space: dict[str, Axis]
    loss: Callable[[Config], float]
    noise: float = 0.0


def _ramp(z: np.ndarray) -> np.ndarray:
    return np.linspace(0, 1, len(z))


def _ackley(z: np.ndarray) -> float:
    return (
        20 + np.e - 20 * np.exp(-0.2 * np.mean(z**2) ** 0.5) - np.exp(np.cos(2 * np.pi * z).mean())
    )


def _rosenbrock(z: np.ndarray) -> float:
    x = 1 + z
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + z[:-1] ** 2)


def _levy(z: np.ndarray) -> float:
    w = z / 4
    ripples = np.sum(w[:-1] ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2))
    return np.sin(np.pi * w[0]) ** 2 + ripples + w[-1] ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)


def _griewank(z: np.ndarray) -> float:
    return 1 + z @ z / 4000 - np.cos(z / np.arange(1, len(z) + 1) ** 0.5).prod()


def _zakharov(z: np.ndarray) -> float:
    lean = z @ np.arange(1, len(z) + 1) / 2
    return z @ z + lean**2 + lean**4


# Each with its minimum at zero: the function, its axes, the width of its box, and its noise.
FUNCTIONS: dict[str, dict[str, tuple[Callable[[np.ndarray], float], int, float, float]]] = {
    "settling": {
        "sphere": (lambda z: z @ z, 8, 10, 0),
        "ellipsoid": (lambda z: 100 ** _ramp(z) @ z**2, 8, 10, 0),
        "three directions matter": (lambda z: z[:3] @ z[:3] + 0.01 * z @ z, 12, 10, 0),
        "Ackley": (_ackley, 8, 40, 0),
        "Rosenbrock": (_rosenbrock, 6, 4, 0),
        "noisy well": (lambda z: 1 - np.exp(-z @ z), 10, 1.5, 0.02),
    },
    "reporting": {
        "Levy": (_levy, 8, 20, 0),
        "Griewank": (_griewank, 10, 600, 0),
        "Rastrigin": (lambda z: np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z)), 6, 10, 0),
        "Zakharov": (_zakharov, 6, 4, 0),
        "different powers": (lambda z: np.sum(np.abs(z) ** (2 + 4 * _ramp(z))) ** 0.5, 12, 10, 0),
        "noisy cone": (lambda z: np.abs(z).sum(), 8, 1, 0.04),
    },
}
KINDS = (
    Axis(-5.0, 5.0),
    Axis(1e-4, 1.0, log=True),
    Axis.integers(1, 12),
    Axis(0.0, 1.0),
    Axis.choice("abcd"),
    Axis(0.0, 2.0, step=0.1),
    Axis.integers(8, 512, log=True),
)


def problem(group: str, name: str, seed: int) -> Problem:
    """Each seed shifts the minimum, rotates the function and shuffles the options anew."""
    function, count, width, noise = FUNCTIONS[group][name]
    rng = np.random.default_rng([seed, *name.encode()])
    space = {f"x{index}": KINDS[index % len(KINDS)] for index in range(count)}
    hidden = {
        key: Axis.choice(rng.permutation(axis.options).tolist()) if axis.options else axis
        for key, axis in space.items()
    }
    minimum = np.array([axis.snap(rng.uniform(0.1, 0.9)) for axis in hidden.values()])
    rotation = special_ortho_group.rvs(count, random_state=rng)

    def loss(config: Config) -> float:
        point = np.array([axis.encode(config[key]) for key, axis in hidden.items()])
        return float(function(width * rotation @ (point - minimum)))

    return Problem(space, loss, noise)
