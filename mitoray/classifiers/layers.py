"""A fitted deep belief network as plain arrays, so that using one needs no torch."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from mitoray.common.numbers import sigmoid

Arrays = dict[str, np.ndarray]
"""`mean`, `scale`, and `weights0`, `bias0`, `weights1` and so on, the output layer last."""

CLIP = 6.0
"""Standardised inputs stop here: a channel that was nearly constant in training can be far off."""


def scaling(features: np.ndarray) -> Arrays:
    spread = features.std(axis=0)
    return {"mean": features.mean(axis=0), "scale": np.where(spread > 1e-6, spread, 1)}


def standardised(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip((features - arrays["mean"]) / arrays["scale"], -CLIP, CLIP))


def class_logits(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    x = standardised(arrays, features)
    for layer in range(len(arrays) // 2 - 1):
        x = (sigmoid(x) if layer else x) @ arrays[f"weights{layer}"] + arrays[f"bias{layer}"]
    return x


def layer_scorer(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    arrays = safetensors.numpy.load(model)
    return lambda features: np.diff(class_logits(arrays, features), axis=1)[:, 0]
