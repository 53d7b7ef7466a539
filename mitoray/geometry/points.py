"""Sets of points, as arrays of shape (n, 2) holding x and y."""

from typing import Any

import numpy as np


def as_points(values: Any = ()) -> np.ndarray:
    return np.asarray(values, dtype=np.float64).reshape(-1, 2)


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Shape (len(a), len(b))."""
    return np.hypot(a[:, None, 0] - b[None, :, 0], a[:, None, 1] - b[None, :, 1])


def nearest_distance(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of `others`; infinite when there are none."""
    return np.asarray(distances(points, others).min(axis=1, initial=np.inf))


def thin(points: np.ndarray, scores: np.ndarray, spacing: float) -> np.ndarray:
    """Indices, best first, of the points with no better kept point within `spacing`."""
    cells: dict[tuple[int, int], list[complex]] = {}
    kept = []
    for index in np.argsort(-scores, kind="stable"):
        x, y = points[index]
        column, row = int(x // spacing), int(y // spacing)
        around = ((column + i, row + j) for i in (-1, 0, 1) for j in (-1, 0, 1))
        here = complex(x, y)
        if all(abs(here - other) >= spacing for cell in around for other in cells.get(cell, ())):
            cells.setdefault((column, row), []).append(here)
            kept.append(index)
    return np.array(kept, dtype=np.intp)
