"""Small formulas that several packages use."""

from typing import Any

import numpy as np


def sigmoid(logits: Any) -> np.ndarray:
    """Returns the logistic function of `logits`, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def logit(probability: float) -> float:
    """Returns the log odds of a probability."""
    return float(np.log(probability) - np.log1p(-probability))


def ratio(above: Any, below: Any) -> np.ndarray:
    """Divides, and returns NaN where `below` is zero."""
    return np.asarray(above / np.where(below == 0, np.nan, below))
