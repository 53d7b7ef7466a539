"""A sample as it is, or as a copy that another lab might have made of it."""

from dataclasses import dataclass

import numpy as np

from mitoray.common.errors import MitorayError
from mitoray.data.augment import MAX_ZOOM
from mitoray.data.images import Image
from mitoray.data.records import Sample, content_key
from mitoray.data.stain import restain


@dataclass(frozen=True)
class View:
    """Copy 0 is the image itself. The others are restained, transposed and slightly zoomed."""

    sample: Sample
    copy: int = 0
    seed: int = 0

    @property
    def identity(self) -> object:
        """What the pixels depend on. Labels are no part of it."""
        variation = (self.copy, self.seed) if self.copy else None
        return self.sample.digest, self.sample.mpp, self.sample.is_patch, variation

    def read(self) -> Image:
        path = self.sample.path
        if not path.is_file() or content_key(path, self.sample.region) != self.sample.digest:
            raise MitorayError(
                f"{path}: has moved or changed since the run read it, or this node cannot see it."
                " Repeat 'mitoray train'."
            )
        image = self.sample.read()
        if not self.copy:
            return image
        pixels = restain(image.pixels, self._rng(1))
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1)) if self.copy % 2 else pixels
        return Image(pixels, image.mpp * self._zoom)

    def in_sample(self, points_um: np.ndarray) -> np.ndarray:
        """Where points of this view lie in the sample."""
        return (points_um[:, ::-1] if self.copy % 2 else points_um) / self._zoom

    @property
    def centre_um(self) -> np.ndarray:
        centre_um = self.sample.centre_um * self._zoom
        return centre_um[:, ::-1] if self.copy % 2 else centre_um

    @property
    def _zoom(self) -> float:
        return float(MAX_ZOOM ** self._rng(0).uniform(-0.5, 0.5)) if self.copy else 1.0

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([int(self.sample.digest, 16), self.copy, self.seed, stream])
