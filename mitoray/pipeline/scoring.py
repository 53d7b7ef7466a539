"""From features and the segmenter's logit to a probability."""

from collections.abc import Sequence

import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.pipeline.manifest import Decision
from mitoray.segment.referee import REJECTED_LOGIT

REJECTED_BY_MEMBERS = -6.0
"""Stands for the members' logit where the referee spares them the work."""


def fused(
    logits: Sequence[np.ndarray],
    shares: Sequence[float],
    prior: np.ndarray,
    weight: float,
    verdicts: np.ndarray | None = None,
    referee_weight: float = 0,
) -> np.ndarray:
    """The members' mean logit plus the networks': each catches what the others miss."""
    scores = np.average(np.array(logits, np.float64), 0, shares)
    if verdicts is not None:
        scores = np.where(verdicts > REJECTED_LOGIT, scores, REJECTED_BY_MEMBERS)
        scores += referee_weight * verdicts
    return np.asarray(scores + weight * prior)


def probability(scores: np.ndarray, decision: Decision) -> np.ndarray:
    return sigmoid(decision.slope * scores + decision.intercept)
