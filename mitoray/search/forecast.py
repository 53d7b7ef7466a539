"""Where a trial that was stopped early would have ended."""

import math
from collections import defaultdict
from statistics import median


class Forecasts:
    """A loss after one fold or epoch cannot be set beside a final one. This makes it comparable."""

    def __init__(self) -> None:
        self.losses: dict[object, dict[int, float]] = defaultdict(dict)
        self.longest = 0

    def add(self, trial: object, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self.losses[trial][step] = loss
            self.longest = max(self.longest, step)

    def final(self, trial: object, step: int, loss: float) -> float:
        """Adds what the longest trials gained from this step on, but claims no new best by it."""
        self.add(trial, step, loss)
        last = self.longest
        whole = [curve for curve in self.losses.values() if step in curve and last in curve]
        if step >= last or not whole or not math.isfinite(loss):
            return loss
        change = median(curve[last] - curve[step] for curve in whole)
        return max(loss + change, min(loss, *(curve[last] for curve in whole)))
