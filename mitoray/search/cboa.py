"""Butterfly optimisation, plain and chaotic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mitoray.search.swarm import Screened, Swarm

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


TOWARD_BEST = 0.8
FIRST_MODALITY = 0.01
FLUTTER = 0.6
ORBIT = 128
FIRST_EXPONENT, LAST_EXPONENT, MU = 0.1, 0.3, 2


class PaperBOA(Swarm):
    """BOA as printed. Both of its moves shrink a point toward the origin."""

    def _fly(self, agent: int) -> np.ndarray:
        fragrance = self._modality() * self._intensity(agent) ** self._exponent()
        here = self.positions[agent]
        if self.rng.random() < TOWARD_BEST:
            toward, away = self.positions[self.values.argmin()], here
        else:
            toward, away = self._two_others(agent)
        return np.asarray(np.clip(here + fragrance * (self._r() ** 2 * toward - away), 0, 1))

    def _r(self) -> float:
        return float(self.rng.random())

    @property
    def _iterations(self) -> int:
        return math.ceil(self.budget / self.agents)

    def _modality(self) -> float:
        modality = FIRST_MODALITY
        for _ in range(min(self.iteration, self._iterations)):
            modality += 0.025 / (modality * self._iterations)
        return modality

    def _exponent(self) -> float:
        progress = min(1, self.iteration / self._iterations)
        rise = math.sin(math.pi / MU * progress**2)
        return FIRST_EXPONENT - (FIRST_EXPONENT - LAST_EXPONENT) * rise

    def _intensity(self, agent: int) -> float:
        """Returns the fitness itself, shifted to start at 1 if the best is not positive."""
        value = self.values[agent]
        best = self.values.min()
        if not math.isfinite(value):
            return 1.0
        return float(value if best > 0 else value - best + 1)


class PaperCBOA(PaperBOA):
    """CBOA as printed: BOA with r from a chaotic map."""

    def __init__(
        self,
        dimensions: int,
        seed: int | None = None,
        agents: int = 6,
        budget: int = 100,
        chaotic_map: str = "logistic",
        **options: Any,
    ) -> None:
        super().__init__(dimensions, seed, agents, budget, **options)
        self.chaos = Chaos(chaotic_map, self.rng)

    def _r(self) -> float:
        return self.chaos()


class CBOA(Screened, PaperCBOA):
    """Screened and origin-free: both moves follow differences between butterflies.

    Fragrance comes from a butterfly's rank, so the objective's scale does not matter, and it is
    of order one, as a budget of tens of trials needs. Each axis has its own chaotic r.
    """

    def _flights(self, agent: int, count: int) -> np.ndarray:
        here, best = self.positions[[agent, int(self.values.argmin())]]
        drawn = self.rng.random((count, 1)) < TOWARD_BEST
        return np.asarray(
            here + drawn * self._scent(agent) * (best - here) + self._hops(agent, count)
        )

    def _hops(self, agent: int, count: int) -> np.ndarray:
        r = self.rng.choice([self._r() for _ in range(ORBIT)], (count, self.dimensions))
        signs = self.rng.choice((-1, 1), r.shape)
        return np.asarray(FLUTTER * self._scent(agent) * signs * r**2 * self._gaps(count))

    def _scent(self, agent: int) -> float:
        rank = 1 + np.sum(self.values < self.values[agent])
        return float((rank / self.agents) ** self._exponent())
