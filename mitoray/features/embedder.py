"""Features of the patches around points."""

from dataclasses import dataclass

import numpy as np

from mitoray.common.onnx_runner import Runner
from mitoray.data.augment import oriented
from mitoray.data.images import Image
from mitoray.features.settings import BackboneShape

BATCH_PIXELS = 32 * 64 * 64


@dataclass(frozen=True)
class Embedder:
    run: Runner
    shape: BackboneShape

    def patches(self, image: Image, points_um: np.ndarray) -> np.ndarray:
        return image.patches(points_um, self.shape.patch_px, self.shape.mpp)

    def embed(self, patches: np.ndarray) -> np.ndarray:
        """Shape (n, width), averaged over the orientations."""
        count = self.shape.orientations
        step = max(1, BATCH_PIXELS // self.shape.patch_px**2 // count)
        parts = []
        for start in range(0, len(patches), step):
            batch = patches[start : start + step]
            features = self.run(np.concatenate([oriented(batch, way) for way in range(count)]))
            parts.append(features.reshape(count, len(batch), -1).mean(axis=0))
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)
