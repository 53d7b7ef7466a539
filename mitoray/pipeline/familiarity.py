"""What a model's training data looked like, and whether an image lies far outside it."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from mitoray.classifiers.linear import roots
from mitoray.data.look import LOOKS

LEAST_SPREAD = np.array([0.25, 0.08, 0.06, 0.12, 0.07])
"""Of each of `LOOKS` between one lab's cases. A few training cases would understate it."""

NEAR_LOOK, FAR_LOOK = 2.5, 4.0
FAR_NOVELTY, FEWEST_CELLS = 1.8, 5
FOREIGN_SCORE = 1.0
"""How much lower other labs' mitoses score, at the median, than unseen ones of the model's own."""

_REMEDY = (
    "The count may be wrong. Check the resolution; if that is right, annotate some such fields and"
    " run 'mitoray calibrate'."
)


class Home(BaseModel, frozen=True):
    """One lab's data. `look` is missing where a run's cache holds none."""

    look: list[float] | None
    look_spread: list[float] | None
    features: list[float]
    features_spread: list[float]

    @classmethod
    def of(cls, looks: Sequence[np.ndarray], features: np.ndarray) -> "Home":
        seen, rows = np.array([look for look in looks if look.any()]), roots(features)
        spread = np.maximum(rows.std(axis=0), 0.2 * rows.std(axis=0).mean() + 1e-4)
        return cls(
            look=_short(seen.mean(axis=0)) if len(seen) else None,
            look_spread=_short(np.maximum(seen.std(axis=0), LEAST_SPREAD)) if len(seen) else None,
            features=_short(rows.mean(axis=0)),
            features_spread=_short(spread),
        )

    def gaps(self, look: np.ndarray | None) -> np.ndarray:
        """For each of `LOOKS`, in spreads."""
        if look is None or not look.any() or self.look is None:
            return np.zeros(len(LOOKS))
        return np.asarray(np.abs(look - self.look) / self.look_spread)

    def strange_looks(self, look: np.ndarray | None) -> list[str]:
        return [name for name, gap in zip(LOOKS, self.gaps(look), strict=True) if gap > FAR_LOOK]


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def allowance(homes: Sequence[Home], look: np.ndarray | None) -> float:
    """What is added to the scores of an image whose hues show it to be from another lab."""
    hues = [index for index, name in enumerate(LOOKS) if name.endswith("hue")]
    gap = min((np.hypot(*home.gaps(look)[hues]) for home in homes), default=0)
    return float(np.interp(gap, (NEAR_LOOK, FAR_LOOK), (0, FOREIGN_SCORE)))


def novelty(homes: Sequence[Home], features: np.ndarray) -> np.ndarray:
    """Each row's mean squared distance from the nearest home, in its spreads: about 1 within it."""
    rows = roots(features)
    gaps = [np.square((rows - home.features) / home.features_spread).mean(axis=1) for home in homes]
    return np.asarray(np.min(gaps, axis=0))


def doubts(homes: Sequence[Home], look: np.ndarray | None, novelties: np.ndarray) -> list[str]:
    """Nothing, or one note that says what is unlike the training data."""
    strange = min((home.strange_looks(look) for home in homes), key=len, default=[])
    unlike = []
    if set(strange) - {"grain"}:
        unlike.append("its colours")
    if "grain" in strange:
        unlike.append("the size of its structures")
    if homes and len(novelties) >= FEWEST_CELLS and np.median(novelties) > FAR_NOVELTY:
        unlike.append("its cells")
    return [f"Far from the training data in {' and '.join(unlike)}. {_REMEDY}"] if unlike else []
