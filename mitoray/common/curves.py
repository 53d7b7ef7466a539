"""Training curves, kept short enough to store and to draw."""

import numpy as np
from pydantic import BaseModel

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
