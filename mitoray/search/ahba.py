"""The artificial hummingbird algorithm (Zhao, Wang and Mirjalili)."""

from typing import Any

import numpy as np

from mitoray.search.swarm import FLIGHTS, Move, Screened, Swarm


class PaperAHBA(Swarm):
    """AHBA as printed. Its territorial flight scales with the distance from the origin."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.visits = np.zeros((self.agents, self.agents))
        self.migrations = 0

    def _next_move(self) -> Move:
        if self.iteration // (2 * self.agents) > self.migrations:
            self.migrations += 1
            worst = int(self.values.argmax())
            self._wait(worst)
            return Move(self.rng.random(self.dimensions), worst, forced=True)
        return super()._next_move()

    def _fly(self, agent: int) -> np.ndarray:
        step = self._steps(1)[0]
        here = self.positions[agent]
        if self.rng.random() < 0.5:
            target = self._longest_unvisited(agent)
            point = self.positions[target] + step * (here - self.positions[target])
            self._wait(agent)
            self.visits[agent, target] = 0
        else:
            point = here + step * here
            self._wait(agent)
        return self._redraw_outside(point)

    def _steps(self, count: int) -> np.ndarray:
        """Draws a normal number on one axis, on several or on all: the three kinds of flight."""
        diagonal = np.ceil(self.rng.random(count) * max(0, self.dimensions - 2)) + 1
        kinds = self.rng.integers(3, size=count)
        axes = np.select([kinds == 0, kinds == 1], [1, diagonal], self.dimensions)
        masks = self.rng.random((count, self.dimensions)).argsort(axis=1) < axes[:, None]
        return np.asarray(masks * self.rng.standard_normal((count, 1)))

    def _longest_unvisited(self, agent: int) -> int:
        others = (bird for bird in range(self.agents) if bird != agent)
        return min(others, key=lambda bird: (-self.visits[agent, bird], self.values[bird]))

    def _wait(self, agent: int) -> None:
        self.visits[agent] += np.arange(self.agents) != agent

    def _note_arrival(self, agent: int) -> None:
        if self.turns:  # the first positions are not news: the table starts at zero
            others = np.arange(self.agents) != agent
            self.visits[others, agent] = self.visits[others].max(axis=1) + 1


class AHBA(Screened, PaperAHBA):
    """AHBA, screened and origin-free: a territory is as wide as the gap between two birds."""

    def _fly(self, agent: int) -> np.ndarray:
        chosen, point = self._best_flight(agent, self._flights(agent, FLIGHTS))
        target = self._longest_unvisited(agent)
        self._wait(agent)
        if chosen < FLIGHTS // 2:
            self.visits[agent, target] = 0
        return point

    def _flights(self, agent: int, count: int) -> np.ndarray:
        """Returns flights, of which the first half are guided and the others territorial."""
        here, target = self.positions[[agent, self._longest_unvisited(agent)]]
        guided = target + self._steps(count // 2) * (here - target)
        return np.vstack([guided, here + self._hops(agent, count - len(guided))])

    def _hops(self, agent: int, count: int) -> np.ndarray:
        return np.asarray(self._steps(count) * self._gaps(count))
