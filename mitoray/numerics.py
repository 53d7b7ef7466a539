"""Small formulas that several packages use."""

from typing import Any

import numpy as np


def sigmoid(logits: Any) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def logit(chance: float) -> float:
    return float(np.log(chance) - np.log1p(-chance))


def ratio(above: Any, below: Any) -> np.ndarray:
    """NaN where `below` is zero: the figure is undefined there."""
    return np.asarray(above / np.where(below == 0, np.nan, below))
