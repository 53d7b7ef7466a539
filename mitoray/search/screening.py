"""A swarm whose agents propose many flights, of which a surrogate picks the one to try."""

from typing import Any

import numpy as np

from mitoray.search.swarm import Move, Swarm

FLIGHTS = 256
LEGS, KEPT, SHRINK = 4, 8, 0.6
"""Each further leg starts from the most promising ends so far, and is shorter than the last."""

FRESH_AXES = 0.7


class Screened(Swarm):
    """Never tries a configuration twice while it can find a new one."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        from mitoray.search.surrogate import Surrogate  # SciPy would slow every command's start

        super().__init__(*arguments, **options)
        self.surrogate = Surrogate(self.axes)
        strata = self.rng.permuted(np.indices(self.positions.shape)[0], axis=0)
        self.positions = self.surrogate.snap((strata + self.positions) / self.agents)

    def ask(self) -> Move:
        move = super().ask()
        if not self.surrogate.is_new(move.point):
            move = Move(self._first_new(self._anywhere(FLIGHTS)), move.agent, move.forced)
        self.surrogate.send(move.point)
        return move

    def tell(self, move: Move, value: float) -> None:
        self.surrogate.record(move.point, value)
        super().tell(move, value)

    def expect(self, point: np.ndarray) -> None:
        self.surrogate.send(point)

    def observe(self, point: np.ndarray, value: float) -> None:
        self.surrogate.record(point, value)
        super().observe(point, value)

    def _flights(self, agent: int, count: int) -> np.ndarray:
        """The algorithm's own moves, `count` times over. They may end outside the cube."""
        raise NotImplementedError

    def _hops(self, agent: int, count: int) -> np.ndarray:
        """Steps of the algorithm's local move."""
        raise NotImplementedError

    def _fly(self, agent: int) -> np.ndarray:
        return self._best_flight(agent, self._flights(agent, FLIGHTS))[1]

    def _best_flight(self, agent: int, ends: np.ndarray) -> tuple[int, np.ndarray]:
        """Which of the first legs `ends` led to the most promising new point, and that point."""
        with self.surrogate.one_thread():
            promise = self.surrogate.promise()
            if promise is None:
                return 0, self._anywhere(1)[0]
            origins, ends = np.arange(len(ends)), self._landed(ends)
            worth = promise(ends)
            for leg in range(1, LEGS):
                starts = self.rng.choice(np.argsort(-worth)[:KEPT], FLIGHTS)
                further = self._landed(ends[starts] + SHRINK**leg * self._hops(agent, FLIGHTS))
                origins, ends = np.append(origins, origins[starts]), np.vstack([ends, further])
                worth = np.append(worth, promise(further))
        order = np.argsort(-worth)
        best = next((index for index in order if self.surrogate.is_new(ends[index])), order[0])
        return int(origins[best]), ends[best].copy()

    def _landed(self, ends: np.ndarray) -> np.ndarray:
        """Now and then an axis is drawn afresh: agents that agree on one could never leave it."""
        afresh = self.rng.random(ends.shape) < FRESH_AXES / self.dimensions
        ends = np.where(afresh, self.rng.random(ends.shape), ends)
        return self.surrogate.snap(np.clip(ends, 0, 1))

    def _anywhere(self, count: int) -> np.ndarray:
        return self.surrogate.snap(self.rng.random((count, self.dimensions)))

    def _first_new(self, points: np.ndarray) -> np.ndarray:
        return next(filter(self.surrogate.is_new, points), points[0]).copy()

    def _gaps(self, count: int) -> np.ndarray:
        """Differences between random pairs of agents."""
        first = self.rng.integers(self.agents, size=count)
        second = (first + self.rng.integers(1, self.agents, count)) % self.agents
        return np.asarray(self.positions[first] - self.positions[second])
