"""What every searcher shares: agents in the unit cube, asked and told in any order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

UNUSED = 0.5
"""The share of a parameter that a configuration lacks."""


@dataclass(frozen=True)
class Axis:
    """One parameter, seen as the unit interval.

    It spans `low` to `high`, both included; with a `step`, only its multiples from `origin`.
    One that `needs` an earlier axis, by its index, counts only while that has one of some numbers.
    """

    low: float = 0.0
    high: float = 1.0
    log: bool = False
    step: float | None = None
    whole: bool = False
    options: Sequence[Any] | None = None
    origin: float = 0
    needs: tuple[int, tuple[float, ...]] | None = None

    @classmethod
    def integers(cls, low: float, high: float, log: bool = False) -> Self:
        return cls(low, high, log, step=1, whole=True)

    @classmethod
    def choice(cls, options: Sequence[Any]) -> Self:
        """Makes an axis of options in no order: none lies nearer to one than to another."""
        return cls(0, len(options) - 1, step=1, whole=True, options=tuple(options))

    def decode(self, share: float) -> Any:
        number = self.to_numbers(share)
        if self.options is not None:
            return self.options[int(number)]
        return int(number) if self.whole else float(number)

    def encode(self, value: Any) -> float:
        """Maps a value to the unit interval. One out of range counts as the nearest end."""
        number = value if self.options is None else self.options.index(value)
        return float(self._shares(min(max(number, self.low), self.high)))

    def snap(self, shares: np.ndarray) -> np.ndarray:
        """Rounds shares to the one that stands for their value, so that equal values meet."""
        return self._shares(self.to_numbers(shares)) if self.step else shares

    @cached_property
    def _span(self) -> tuple[float, float]:
        # Half a step at each end gives the first and last values their full share of the axis.
        margin = (self.step or 0) / 2
        start, stop = self.low - margin, self.high + margin
        start, stop = (math.log(start), math.log(stop)) if self.log else (start, stop)
        return start, (stop - start) or 1

    def to_numbers(self, shares: Any) -> np.ndarray:
        numbers = self._span[0] + shares * self._span[1]
        numbers = np.exp(numbers) if self.log else numbers
        if self.step:
            numbers = self.origin + np.rint((numbers - self.origin) / self.step) * self.step
        return np.asarray(np.clip(numbers, self.low, self.high))

    def _shares(self, numbers: Any) -> np.ndarray:
        scaled = np.log(numbers) if self.log else numbers
        return np.asarray(np.clip((scaled - self._span[0]) / self._span[1], 0, 1))


@dataclass(frozen=True, eq=False)
class Move:
    """A point to evaluate, with what its searcher must remember until it is told the value."""

    point: np.ndarray
    agent: int
    forced: bool = False  # the agent goes there even if it is worse


class Swarm:
    """Minimises over the unit cube. `ask` always has a point, however many are unanswered.

    The agents take turns, each moving from what is known at that moment. Told each value before
    the next `ask`, a swarm follows its sequential algorithm exactly. `axes` says which sides of
    the cube stand for steps or choices.
    """

    def __init__(
        self,
        dimensions: int,
        seed: int | None = None,
        agents: int = 6,
        budget: int = 100,
        *,
        axes: Sequence[Axis] = (),
    ) -> None:
        if dimensions < 1 or agents < 3 or budget < 1:
            raise ValueError("A search needs at least 1 dimension, 3 agents and a budget of 1.")
        self.rng = np.random.default_rng(seed)
        self.dimensions, self.agents, self.budget = dimensions, agents, budget
        self.axes = list(axes) or [Axis()] * dimensions
        self.positions = self.rng.random((agents, dimensions))
        self.values = np.full(agents, np.inf)
        self.seated = 0
        self.turns = 0

    @property
    def iteration(self) -> int:
        """Rounds in which every agent has moved."""
        return self.turns // self.agents

    def ask(self) -> Move:
        """Returns the next point to evaluate."""
        if self.seated < self.agents:
            self.seated += 1
            return Move(self.positions[self.seated - 1].copy(), self.seated - 1)
        return self._next_move()

    def tell(self, move: Move, value: float) -> None:
        """Takes a move's value. NaN or an infinity marks a failure, which no agent prefers."""
        value = value if math.isfinite(value) else math.inf
        if move.forced or value < self.values[move.agent]:
            self.positions[move.agent], self.values[move.agent] = move.point, value
            self._note_arrival(move.agent)

    def expect(self, point: np.ndarray) -> None:
        """Notes a point that is in flight elsewhere, until `observe` is given the same array."""

    def observe(self, point: np.ndarray, value: float) -> None:
        """Takes in a point evaluated elsewhere: in a free seat, or the worst agent's if better."""
        if not math.isfinite(value):
            return
        agent = self.seated if self.seated < self.agents else int(self.values.argmax())
        self.seated = max(self.seated, agent + 1)
        if value < self.values[agent]:
            self.positions[agent], self.values[agent] = point, value

    def revalue(self, points: np.ndarray, values: np.ndarray) -> None:
        """Takes new values for all that was tried, in its order. The agents move to the best."""
        best = np.argsort(values)[: min(self.seated, int(np.isfinite(values).sum()))]
        self.values[:] = np.inf
        self.positions[: len(best)], self.values[: len(best)] = points[best], values[best]

    def _next_move(self) -> Move:
        agent = self.turns % self.agents
        move = Move(self._fly(agent), agent)
        self.turns += 1
        return move

    def _fly(self, agent: int) -> np.ndarray:
        raise NotImplementedError

    def _note_arrival(self, agent: int) -> None:
        """Lets an algorithm respond to an agent's change of position."""

    def _two_others(self, agent: int) -> tuple[np.ndarray, np.ndarray]:
        others = np.delete(np.arange(self.agents), agent)
        first, second = self.rng.choice(others, 2, replace=False)
        return self.positions[first], self.positions[second]

    def _redraw_outside(self, point: np.ndarray) -> np.ndarray:
        return np.where((point < 0) | (point > 1), self.rng.random(self.dimensions), point)


class RandomSearch(Swarm):
    """Uniform points: the baseline that a searcher has to beat."""

    def _fly(self, agent: int) -> np.ndarray:
        return self.rng.random(self.dimensions)


FLIGHTS = 256
LEGS, KEPT, SHRINK = 4, 8, 0.6
"""Each further leg starts from the most promising ends so far, and is shorter than the last."""

FRESH_AXES = 0.7
LEAST_GAP = 0.2
"""Agents soon gather around a lucky trial. Steps as short as their gaps would never leave it."""


class Screened(Swarm):
    """A swarm whose agents propose many flights, of which a surrogate picks the one to try.

    It never tries a configuration twice while it can find a new one.
    """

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

    def revalue(self, points: np.ndarray, values: np.ndarray) -> None:
        self.surrogate.values = values.tolist()
        super().revalue(points, values)

    def _flights(self, agent: int, count: int) -> np.ndarray:
        """Returns `count` of the algorithm's own moves. They may end outside the cube."""
        raise NotImplementedError

    def _hops(self, agent: int, count: int) -> np.ndarray:
        """Returns `count` steps of the algorithm's local move."""
        raise NotImplementedError

    def _fly(self, agent: int) -> np.ndarray:
        return self._best_flight(agent, self._flights(agent, FLIGHTS))[1]

    def _best_flight(self, agent: int, ends: np.ndarray) -> tuple[int, np.ndarray]:
        """Returns which of the first legs `ends` led to the best new point, and that point."""
        with self.surrogate.one_thread():
            acquisition = self.surrogate.acquisition()
            if acquisition is None:
                return 0, self._anywhere(1)[0]
            origins = np.arange(len(ends))
            ends = self._land(ends)
            worth = acquisition(ends)
            for leg in range(1, LEGS):
                starts = self.rng.choice(np.argsort(-worth)[:KEPT], FLIGHTS)
                further = self._land(ends[starts] + SHRINK**leg * self._hops(agent, FLIGHTS))
                origins = np.append(origins, origins[starts])
                ends = np.vstack([ends, further])
                worth = np.append(worth, acquisition(further))
        order = np.argsort(-worth)
        best = next((index for index in order if self.surrogate.is_new(ends[index])), order[0])
        return int(origins[best]), ends[best].copy()

    def _land(self, ends: np.ndarray) -> np.ndarray:
        """Snaps ends into the cube, redrawing an axis at times so that agents can leave a value."""
        afresh = self.rng.random(ends.shape) < FRESH_AXES / self.dimensions
        ends = np.where(afresh, self.rng.random(ends.shape), ends)
        return self.surrogate.snap(np.clip(ends, 0, 1))

    def _anywhere(self, count: int) -> np.ndarray:
        return self.surrogate.snap(self.rng.random((count, self.dimensions)))

    def _first_new(self, points: np.ndarray) -> np.ndarray:
        return next(filter(self.surrogate.is_new, points), points[0]).copy()

    def _gaps(self, count: int) -> np.ndarray:
        """Returns differences between random pairs of agents, blurred so that none vanishes."""
        first = self.rng.integers(self.agents, size=count)
        second = (first + self.rng.integers(1, self.agents, count)) % self.agents
        blur = self.rng.normal(0, LEAST_GAP, (count, self.dimensions))
        return np.asarray(self.positions[first] - self.positions[second] + blur)
