"""What every searcher shares: agents in the unit cube, asked and told in any order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mitoray.search.axes import Axis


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
        if self.seated < self.agents:
            self.seated += 1
            return Move(self.positions[self.seated - 1].copy(), self.seated - 1)
        return self._next_move()

    def tell(self, move: Move, value: float) -> None:
        """NaN or an infinity marks a failure, which no agent prefers."""
        value = value if math.isfinite(value) else math.inf
        if move.forced or value < self.values[move.agent]:
            self.positions[move.agent], self.values[move.agent] = move.point, value
            self._arrived(move.agent)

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

    def _next_move(self) -> Move:
        agent = self.turns % self.agents
        move = Move(self._fly(agent), agent)
        self.turns += 1
        return move

    def _fly(self, agent: int) -> np.ndarray:
        raise NotImplementedError

    def _arrived(self, agent: int) -> None:
        """Called when an agent has changed its position."""

    def _two_others(self, agent: int) -> tuple[np.ndarray, np.ndarray]:
        others = np.delete(np.arange(self.agents), agent)
        first, second = self.rng.choice(others, 2, replace=False)
        return self.positions[first], self.positions[second]

    def _redrawn_inside(self, point: np.ndarray) -> np.ndarray:
        return np.where((point < 0) | (point > 1), self.rng.random(self.dimensions), point)


class RandomSearch(Swarm):
    """Uniform points: the baseline that a searcher has to beat."""

    def _fly(self, agent: int) -> np.ndarray:
        return self.rng.random(self.dimensions)
