"""From features and the segmenter's logit to a probability."""

from collections.abc import Sequence

import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.pipeline.manifest import Decision


def fused(
    logits: Sequence[np.ndarray], shares: Sequence[float], prior: np.ndarray, weight: float
) -> np.ndarray:
    """The members' mean logit plus the segmenter's: each catches what the other misses."""
    return np.asarray(np.average(np.array(logits, np.float64), 0, shares) + weight * prior)


def probability(scores: np.ndarray, decision: Decision) -> np.ndarray:
    return sigmoid(decision.slope * scores + decision.intercept)
