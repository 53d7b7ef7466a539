"""Points, their matching with the truth, and tiling. Points are arrays (n, 2) of x and y."""

from dataclasses import dataclass
from typing import Any

import numpy as np


def as_points(values: Any = ()) -> np.ndarray:
    return np.asarray(values, dtype=np.float64).reshape(-1, 2)


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the distance of each pair, shape (len(a), len(b))."""
    across = a[:, None, 0] - b[None, :, 0]  # mypy takes minutes over these as arguments
    down = a[:, None, 1] - b[None, :, 1]
    return np.hypot(across, down)


def nearest_distance(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns each point's distance to the nearest of `others`, or infinity if there are none."""
    return np.asarray(distances(points, others).min(axis=1, initial=np.inf))


def suppress_non_maxima(points: np.ndarray, scores: np.ndarray, spacing: float) -> np.ndarray:
    """Returns the indices, best first, of points with no better kept point within `spacing`."""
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


MATCH_RADIUS_UM = 7.5


def match_points(points_um: np.ndarray, scores: np.ndarray, truth_um: np.ndarray) -> np.ndarray:
    """Returns the index of the mitosis that each point found, or -1, by MIDOG's rule.

    Points choose in order of score, each the nearest mitosis still free, so one matching holds for
    every threshold.
    """
    found = np.full(len(points_um), -1)
    gaps = distances(points_um, truth_um)
    near = np.flatnonzero((gaps <= MATCH_RADIUS_UM).any(axis=1))
    for index in near[np.argsort(-scores[near], kind="stable")]:
        nearest = gaps[index].argmin()
        if gaps[index, nearest] <= MATCH_RADIUS_UM:
            found[index] = nearest
            gaps[:, nearest] = np.inf
    return found


@dataclass(frozen=True)
class Span:
    """A tile along one axis: it reads `start:stop`, and answers for `core_start:core_stop`."""

    start: int
    stop: int
    core_start: int
    core_stop: int


def plan_spans(length: int, core: int, margin: int) -> list[Span]:
    """Covers an axis with tiles that read `margin` past cores of `core` pixels."""
    if length <= core + 2 * margin:
        return [Span(0, length, 0, length)]
    return [
        Span(max(0, at - margin), min(length, at + core + margin), at, min(length, at + core))
        for at in range(0, length, core)
    ]
