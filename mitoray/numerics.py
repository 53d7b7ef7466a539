"""Small formulas that several packages use, and training curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

CURVE_POINTS = 60

History = list[Sequence[float]]
"""The loss and the quality at each step of a training."""


def sigmoid(logits: Any) -> np.ndarray:
    """Returns the logistic function of `logits`, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def logit(probability: Any) -> Any:
    """Returns the log odds of a probability, or of an array of them."""
    return np.log(probability) - np.log1p(-probability)


def ratio(above: Any, below: Any) -> np.ndarray:
    """Divides, and returns NaN where `below` is zero."""
    return np.asarray(above / np.where(below == 0, np.nan, below))


class Curve(BaseModel, frozen=True):
    """A training's loss and its `measure` of quality, and its loss on any validation images."""

    measure: str
    steps: list[int]
    loss: list[float]
    quality: list[float]
    validation: list[tuple[int, float]] = []


def summarise_curve(
    measure: str, history: History, validation: Sequence[tuple[int, float]] = ()
) -> Curve:
    """Averages a history down to a curve that is short enough to store and to draw."""
    parts = np.array_split(np.array(history), min(CURVE_POINTS, len(history)))
    loss, quality = np.array([part.mean(axis=0) for part in parts]).round(5).T.tolist()
    steps = np.cumsum([len(part) for part in parts]).tolist()
    return Curve(measure=measure, steps=steps, loss=loss, quality=quality, validation=validation)
