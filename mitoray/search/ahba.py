"""The artificial hummingbird algorithm (Zhao, Wang and Mirjalili)."""

import math

import numpy as np

from mitoray.search.swarm import Move, Swarm


class PaperAHBA(Swarm):
    """As printed. Its territorial flight scales with the distance from the origin."""

    def __init__(
        self, dimensions: int, seed: int | None = None, agents: int = 6, budget: int = 100
    ) -> None:
        super().__init__(dimensions, seed, agents, budget)
        self.visits = np.zeros((agents, agents))
        self.migrations = 0

    def _next_move(self) -> Move:
        if self.iteration // (2 * self.agents) > self.migrations:
            self.migrations += 1
            worst = int(self.values.argmax())
            self._wait(worst)
            return Move(self.rng.random(self.dimensions), worst, forced=True)
        return super()._next_move()

    def _fly(self, agent: int) -> np.ndarray:
        step = self._flight_mask() * self.rng.standard_normal()
        here = self.positions[agent]
        if self.rng.random() < 0.5:
            target = self._longest_unvisited(agent)
            point = self.positions[target] + step * (here - self.positions[target])
            self._wait(agent)
            self.visits[agent, target] = 0
        else:
            point = here + step * self._territory(agent)
            self._wait(agent)
        return self._redrawn_inside(point)

    def _territory(self, agent: int) -> np.ndarray:
        return np.asarray(self.positions[agent])

    def _flight_mask(self) -> np.ndarray:
        axial, everywhere = 1, self.dimensions
        diagonal = math.ceil(self.rng.random() * max(0, self.dimensions - 2)) + 1
        axes = (axial, diagonal, everywhere)[self.rng.integers(3)]
        return self.rng.permutation(self.dimensions) < axes

    def _longest_unvisited(self, agent: int) -> int:
        others = (bird for bird in range(self.agents) if bird != agent)
        return min(others, key=lambda bird: (-self.visits[agent, bird], self.values[bird]))

    def _wait(self, agent: int) -> None:
        self.visits[agent] += np.arange(self.agents) != agent

    def _arrived(self, agent: int) -> None:
        if self.turns:  # the first positions are not news: the table starts at zero
            others = np.arange(self.agents) != agent
            self.visits[others, agent] = self.visits[others].max(axis=1) + 1


class AHBA(PaperAHBA):
    """Origin-free: a territory is as wide as the gap between two other birds."""

    def _territory(self, agent: int) -> np.ndarray:
        first, second = self._two_others(agent)
        return np.asarray(first - second)
