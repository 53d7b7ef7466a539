"""From features and the segmenter's logit to a probability."""

from collections.abc import Sequence

import numpy as np

from mitoray.common.numbers import sigmoid
from mitoray.pipeline.manifest import Decision


def fused(member_logits: Sequence[np.ndarray], prior: np.ndarray, weight: float) -> np.ndarray:
    """The classifiers' mean logit plus the segmenter's: each catches what the other misses."""
    return np.asarray(np.mean(member_logits, axis=0, dtype=np.float64) + weight * prior)


def probability(scores: np.ndarray, decision: Decision) -> np.ndarray:
    return sigmoid(decision.slope * scores + decision.intercept)
