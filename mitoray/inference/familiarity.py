"""What a model's training data looked like, and how far an image lies outside it."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.classifiers.linear import signed_sqrt
from mitoray.data.transforms import DENSITY
from mitoray.io.images import Image


def look_of(image: Image, tissue: np.ndarray) -> np.ndarray:
    """Its darkness and its red and blue hues, as logarithms; zeros if there is no tissue.

    `tissue` is a coarser mask of the image.
    """
    if min(image.size_um) < 32 or not tissue.any():
        return np.zeros(3)
    density = cv2.LUT(image.at(1.0).pixels, DENSITY)
    mask = cv2.resize(tissue.view(np.uint8), density.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    red, green, blue = np.array(cv2.mean(density, mask)[:3]) + 1e-4
    return np.log([green, red / green, blue / green])


LEAST_SPREAD = np.array([0.25, 0.08, 0.06])
"""Of a look between one lab's cases. A few training cases would understate it."""

NEAR_LOOK, FAR_LOOK = 2.5, 4.0
FOREIGN_SCORE = 1.0
"""How much lower other labs' mitoses score, at the median, than unseen ones of the model's own."""

SKETCH = 128
FAR_CELLS, FEWEST_CELLS = 0.2, 8
"""A field of the training data stays under 0.15; at twice or half its resolution it passes that."""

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
        seen, rows = np.array([look for look in looks if look.any()]), signed_sqrt(features)
        spread = np.maximum(rows.std(axis=0), 0.2 * rows.std(axis=0).mean() + 1e-4)
        return cls(
            look=_short(seen.mean(axis=0)) if len(seen) else None,
            look_spread=_short(np.maximum(seen.std(axis=0), LEAST_SPREAD)) if len(seen) else None,
            features=_short(rows.mean(axis=0)),
            features_spread=_short(spread),
        )

    def gaps(self, look: np.ndarray | None) -> np.ndarray:
        """In spreads."""
        if look is None or not look.any() or self.look is None:
            return np.zeros(3)
        return np.asarray(np.abs(look - self.look) / self.look_spread)


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def allowance(homes: Sequence[Home], look: np.ndarray | None) -> float:
    """What is added to the scores of an image whose hues show it to be from another lab."""
    gap = min((np.hypot(*home.gaps(look)[1:]) for home in homes), default=0)
    return float(np.interp(gap, (NEAR_LOOK, FAR_LOOK), (0, FOREIGN_SCORE)))


def offsets(homes: Sequence[Home], features: np.ndarray) -> np.ndarray:
    """Shape (rows, homes, SKETCH): each row's way from each home's mean, in its spreads.

    A random projection keeps their lengths, and a slide's worth of them small.
    """
    result, rows = np.empty((len(features), len(homes), SKETCH), np.float32), signed_sqrt(features)
    for index, home in enumerate(homes if len(features) else ()):
        mean, spread = np.array([home.features, home.features_spread], np.float32)
        result[:, index] = np.einsum("rc,cs", (rows - mean) / spread, _projection(len(mean)))
    return result


@cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, SKETCH), np.float32) / width**0.5


def doubts(homes: Sequence[Home], look: np.ndarray | None, cells: np.ndarray) -> list[str]:
    """Nothing, or one note that says what is unlike the training data. `cells` are offsets."""
    cells = cells[np.isfinite(cells).all(axis=tuple(range(1, cells.ndim)))]
    unlike, count = [], len(cells)
    if homes and min(home.gaps(look).max() for home in homes) > FAR_LOOK:
        unlike.append("its colours")
    if homes and count >= FEWEST_CELLS:
        # The squared length of the mean offset, less the part that chance alone would give it.
        products = np.square(cells.sum(axis=0)) - np.square(cells).sum(axis=0)
        if products.mean(axis=1).min() / count / (count - 1) > FAR_CELLS + 0.5 / count:
            unlike.append("the size or texture of its cells")
    return [f"Far from the training data in {' and '.join(unlike)}. {_REMEDY}"] if unlike else []
