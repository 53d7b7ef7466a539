"""One parameter, seen as the unit interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Axis:
    """Numbers from `low` to `high`, both included; with a `step`, only its multiples."""

    low: float = 0.0
    high: float = 1.0
    log: bool = False
    step: float | None = None
    whole: bool = False
    options: Sequence[Any] | None = None

    @classmethod
    def integers(cls, low: float, high: float, log: bool = False) -> Self:
        return cls(low, high, log, step=1, whole=True)

    @classmethod
    def choice(cls, options: Sequence[Any]) -> Self:
        """Options in no order: a search takes none to lie nearer to one than to another."""
        return cls(0, len(options) - 1, step=1, whole=True, options=tuple(options))

    def decode(self, share: float) -> Any:
        number = self._numbers(share)
        if self.options is not None:
            return self.options[int(number)]
        return int(number) if self.whole else float(number)

    def encode(self, value: Any) -> float:
        """A number outside the range counts as the nearest end."""
        number = value if self.options is None else self.options.index(value)
        return float(self._shares(min(max(number, self.low), self.high)))

    def snap(self, shares: np.ndarray) -> np.ndarray:
        """The one share that stands for each value, so that equal values are equal points."""
        return self._shares(self._numbers(shares)) if self.step else shares

    @cached_property
    def _span(self) -> tuple[float, float]:
        # Half a step at each end gives the first and last values their full share of the axis.
        margin = (self.step or 0) / 2
        start, stop = self.low - margin, self.high + margin
        start, stop = (math.log(start), math.log(stop)) if self.log else (start, stop)
        return start, (stop - start) or 1

    def _numbers(self, shares: Any) -> np.ndarray:
        numbers = self._span[0] + shares * self._span[1]
        numbers = np.exp(numbers) if self.log else numbers
        numbers = np.rint(numbers / self.step) * self.step if self.step else numbers
        return np.asarray(np.clip(numbers, self.low, self.high))

    def _shares(self, numbers: Any) -> np.ndarray:
        scaled = np.log(numbers) if self.log else numbers
        return np.asarray(np.clip((scaled - self._span[0]) / self._span[1], 0, 1))
