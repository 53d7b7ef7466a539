"""Runs a model's networks."""

from dataclasses import dataclass

import numpy as np

from mitoray.data.transforms import orient
from mitoray.io.images import Image
from mitoray.models.config import BackboneConfig, SecondStageConfig
from mitoray.models.engines import Runner

REJECTED_LOGIT = -2.0
"""At or below this verdict lie half of the candidates, and a hundredth of the unseen mitoses."""

CORE_CELLS = 4
PATCHES_AT_ONCE = 32


@dataclass(frozen=True)
class Referee:
    run: Runner
    shape: SecondStageConfig

    def verdicts(self, patches: np.ndarray, mpp: float) -> np.ndarray:
        """A logit for each patch. Those that the first orientation rejects get no other."""
        side_px, own_mpp = self.shape.crop_px, self.shape.mpp
        if (patches.shape[1], mpp) != (side_px, own_mpp):
            patches = np.array([Image(patch, mpp).centre(side_px, own_mpp) for patch in patches])
        logits = self._logits(patches)
        if (hopeful := logits > REJECTED_LOGIT).any():
            ways = range(1, self.shape.orientations)
            others = [self._logits(orient(patches[hopeful], way)) for way in ways]
            logits[hopeful] = np.mean([logits[hopeful], *others], axis=0)
        return logits

    def _logits(self, patches: np.ndarray) -> np.ndarray:
        parts = [np.empty(0, np.float32)]
        for first in range(0, len(patches), PATCHES_AT_ONCE):
            maps = self.run(np.ascontiguousarray(patches[first : first + PATCHES_AT_ONCE]))
            start = (maps.shape[1] - CORE_CELLS) // 2
            core = slice(start, start + CORE_CELLS)
            parts.append(maps[:, core, core].mean(axis=(1, 2)))
        return np.concatenate(parts)


BATCH_PIXELS = 32 * 64 * 64


@dataclass(frozen=True)
class Embedder:
    run: Runner
    shape: BackboneConfig

    def patches(self, image: Image, points_um: np.ndarray) -> np.ndarray:
        return image.patches(points_um, self.shape.patch_px, self.shape.mpp)

    def embed(self, patches: np.ndarray) -> np.ndarray:
        """Shape (n, width), averaged over the orientations."""
        count = self.shape.orientations
        step = max(1, BATCH_PIXELS // self.shape.patch_px**2 // count)
        parts = []
        for start in range(0, len(patches), step):
            batch = patches[start : start + step]
            features = self.run(np.concatenate([orient(batch, way) for way in range(count)]))
            parts.append(features.reshape(count, len(batch), -1).mean(axis=0))
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)
