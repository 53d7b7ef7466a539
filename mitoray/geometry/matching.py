"""Which detections are right, by the rule of the MIDOG challenges."""

import numpy as np

from mitoray.geometry.points import distances

MATCH_RADIUS_UM = 7.5


def match(points_um: np.ndarray, scores: np.ndarray, truth_um: np.ndarray) -> np.ndarray:
    """For each point, the index of the mitosis that it found, or -1.

    Points choose in order of score, each the nearest mitosis still free, so one matching holds
    for every threshold.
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
