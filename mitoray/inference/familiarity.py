"""Statistics of a model's training data, and warnings for an image that lies far from them."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from pydantic import BaseModel

from mitoray.classifiers.linear import signed_sqrt
from mitoray.data.transforms import DENSITY
from mitoray.io.images import Image

LEAST_STAIN_SPREAD = np.array([0.25, 0.08, 0.06])
"""How much the stain varies between one lab's cases. A few training cases would understate it."""

SMALLEST_UM = 32
"""A smaller image is mostly one cell, whose colour says little of the stain."""

SKETCH_WIDTH = 128
_REMEDY = (
    "The count may be wrong. Check the resolution; if that is right, calibrate the model on some"
    " such fields."
)


class FamiliarityLimits(BaseModel, frozen=True):
    """How far from every reference an image may lie."""

    stain: float = 4.0  # in spreads
    features: float = 0.2  # a training field stays under 0.15; at twice its scale, it passes this
    fewest_cells: int = 8  # the features of fewer candidates are not checked


class Reference(BaseModel, frozen=True):
    """The mean and the spread of one source's stain, if it could be measured, and features."""

    stain: list[float] | None
    stain_spread: list[float] | None
    features: list[float]
    features_spread: list[float]


def measure_stain(image: Image, tissue: np.ndarray) -> np.ndarray | None:
    """Returns the logarithms of the tissue's darkness and of its red and blue hues, if it can.

    `tissue` is a coarser mask of the image.
    """
    if min(image.size_um) < SMALLEST_UM or not tissue.any():
        return None
    density = cv2.LUT(image.at(1.0).pixels, DENSITY)
    mask = cv2.resize(tissue.view(np.uint8), density.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    red, green, blue = np.array(cv2.mean(density, mask)[:3]) + 1e-4
    return np.log([green, red / green, blue / green])


def fit_reference(stains: Sequence[np.ndarray | None], features: np.ndarray) -> Reference:
    """Summarises images' stains and their candidates' features."""
    measured = np.array([stain for stain in stains if stain is not None])
    stain = stain_spread = None
    if len(measured):
        stain = _shorten(measured.mean(axis=0))
        stain_spread = _shorten(np.maximum(measured.std(axis=0), LEAST_STAIN_SPREAD))
    rows = signed_sqrt(features)
    spread = rows.std(axis=0)
    return Reference(
        stain=stain,
        stain_spread=stain_spread,
        features=_shorten(rows.mean(axis=0)),
        features_spread=_shorten(np.maximum(spread, 0.2 * spread.mean() + 1e-4)),
    )


def _shorten(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def sketch_offsets(references: Sequence[Reference], features: np.ndarray) -> np.ndarray:
    """Returns each row's offset from each reference's mean, in its spreads.

    The shape is (rows, references, SKETCH_WIDTH). A random projection keeps the offsets' lengths,
    and a slide's worth of them small.
    """
    offsets = np.empty((len(features), len(references), SKETCH_WIDTH), np.float32)
    if len(features):
        rows = signed_sqrt(features)
        for index, reference in enumerate(references):
            mean, spread = np.array([reference.features, reference.features_spread], np.float32)
            offsets[:, index] = np.einsum("rc,cs", (rows - mean) / spread, _projection(len(mean)))
    return offsets


@cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, SKETCH_WIDTH), np.float32) / width**0.5


def list_warnings(
    references: Sequence[Reference],
    limits: FamiliarityLimits,
    stain: np.ndarray | None,
    offsets: np.ndarray,
) -> list[str]:
    """Returns one note that says how an image is unlike the training data, or none."""
    unlike = []
    stained = [reference for reference in references if reference.stain]
    if stained and stain is not None:
        gaps = (np.abs((stain - own.stain) / own.stain_spread).max() for own in stained)
        if min(gaps) > limits.stain:
            unlike.append("its colours")
    offsets = offsets[np.isfinite(offsets).all(axis=(1, 2))]
    if references and (count := len(offsets)) >= limits.fewest_cells:
        # The squared length of the mean offset, less the part that chance alone would give it.
        products = np.square(offsets.sum(axis=0)) - np.square(offsets).sum(axis=0)
        if products.mean(axis=1).min() / count / (count - 1) > limits.features + 0.5 / count:
            unlike.append("the size or texture of its cells")
    return [f"Far from the training data in {' and '.join(unlike)}. {_REMEDY}"] if unlike else []
