"""When a trial is hopeless, from how the trials before it stood after each fold."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

KEPT_SHARE = 0.6
TRIALS_TO_JUDGE = 4


def running_means(fold_scores: Sequence[float]) -> list[float]:
    return (np.cumsum(fold_scores) / np.arange(1, len(fold_scores) + 1)).tolist()


class Standings:
    def __init__(self) -> None:
        self.after: dict[int, list[float]] = defaultdict(list)

    def add(self, fold_scores: Sequence[float]) -> None:
        for fold, mean in enumerate(running_means(fold_scores)):
            self.after[fold].append(mean)

    def bars(self) -> list[float]:
        """The mean score that a trial needs after each fold, to go on to the next."""
        return [
            float(np.quantile(means, 1 - KEPT_SHARE))
            for means in self.after.values()
            if len(means) >= TRIALS_TO_JUDGE
        ]
