"""The record of a trial, and the rule that stops a hopeless one early."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

UNTUNED = "untuned"


class Trial(BaseModel, frozen=True):
    """A finished trial. `score` is the mean of `fold_scores`; None if it failed or was pruned.

    `settings` are those of the stages that it ran on, where the search varies them.
    """

    number: int
    classifier: str
    searcher: str
    parameters: dict[str, int | float | str]
    score: float | None
    fold_scores: list[float]
    seconds: float
    error: str | None = None
    settings: dict[str, Any] = {}

    @property
    def state(self) -> Literal["done", "stopped", "failed"]:
        return "failed" if self.error else "stopped" if self.score is None else "done"


KEPT_SHARE = 0.6
TRIALS_TO_JUDGE = 4


def running_means(fold_scores: Sequence[float]) -> list[float]:
    return (np.cumsum(fold_scores) / np.arange(1, len(fold_scores) + 1)).tolist()


class Pruner:
    """Finds the scores below which a trial is hopeless, from the trials before it."""

    def __init__(self) -> None:
        self.after: dict[int, list[float]] = defaultdict(list)

    def add(self, fold_scores: Sequence[float]) -> None:
        for fold, mean in enumerate(running_means(fold_scores)):
            self.after[fold].append(mean)

    def prune_below(self) -> list[float]:
        """Returns the mean score that a trial needs after each fold, to go on to the next."""
        return [
            float(np.quantile(means, 1 - KEPT_SHARE))
            for means in self.after.values()
            if len(means) >= TRIALS_TO_JUDGE
        ]
