"""What a model said about one annotated image."""

from dataclasses import dataclass

import numpy as np

from mitoray.data.records import Sample
from mitoray.geometry.matching import match


@dataclass(frozen=True)
class Outcome:
    """Every candidate, whatever its score. `found` is the mitosis that each one found, or -1."""

    sample: Sample
    points_um: np.ndarray
    scores: np.ndarray
    found: np.ndarray

    @property
    def hits(self) -> np.ndarray:
        return self.found >= 0

    @property
    def positives(self) -> int:
        return len(self.sample.mitoses_um)

    def counts(self, threshold: float) -> tuple[int, int, int, int]:
        """TP, FN, FP and TN. In a field, a true negative is a rightly rejected candidate."""
        called = self.scores >= threshold
        tp, fp = int(np.sum(called & self.hits)), int(np.sum(called & ~self.hits))
        return tp, self.positives - tp, fp, int(np.sum(~called & ~self.hits))


def judge(sample: Sample, points_um: np.ndarray, scores: np.ndarray) -> Outcome:
    if sample.is_patch:
        return Outcome(sample, points_um, scores, np.array([len(sample.mitoses_um) - 1]))
    return Outcome(sample, points_um, scores, match(points_um, scores, sample.mitoses_um))
