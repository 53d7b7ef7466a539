"""Messages, progress bars and training curves."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

log = logging.getLogger("mitoray")
"""Takes every message for the user. The command line prints it; a program configures it itself."""


def show_progress(label: str, total: int | None = None, items: Iterable[Any] | None = None) -> tqdm:
    """Returns a bar that shows only when the work lasts, and rarely when stderr is a log file."""
    interval_s = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        items, desc=label, total=total, delay=1, mininterval=interval_s, maxinterval=interval_s
    )


MAX_POINTS = 60


class Curve(BaseModel, frozen=True):
    measure: str
    steps: list[int]
    loss: list[float]
    quality: list[float]


class CurveRecorder:
    def __init__(self, measure: str) -> None:
        self.measure = measure
        self.values: list[tuple[float, float]] = []

    def add(self, loss: float, quality: float) -> None:
        self.values.append((loss, quality))

    def curve(self) -> Curve:
        parts = np.array_split(np.array(self.values), min(MAX_POINTS, len(self.values)))
        loss, quality = np.array([part.mean(axis=0) for part in parts]).round(5).T.tolist()
        steps = np.cumsum([len(part) for part in parts]).tolist()
        return Curve(measure=self.measure, steps=steps, loss=loss, quality=quality)
