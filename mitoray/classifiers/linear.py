"""Logistic regression, and the plain arrays that score it and a fitted DBN without torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from mitoray.numerics import History, sigmoid

Arrays = dict[str, np.ndarray]
"""`mean`, `scale`, and `weights0`, `bias0`, `weights1` and so on, the output layer last."""

CLIP = 6.0
"""Standardised inputs stop here: a channel that was nearly constant in training can be far off."""


def fit_scaling(features: np.ndarray) -> Arrays:
    """Returns each column's `mean` and `scale`."""
    spread = features.std(axis=0)
    return {"mean": features.mean(axis=0), "scale": np.where(spread > 1e-6, spread, 1)}


def standardise(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    rows = features - arrays["mean"]
    rows /= arrays["scale"]
    return np.asarray(np.clip(rows, -CLIP, CLIP, out=rows))


def class_logits(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """Runs a fitted DBN's layers on features."""
    x = standardise(arrays, features)
    for layer in range(len(arrays) // 2 - 1):
        x = (sigmoid(x) if layer else x) @ arrays[f"weights{layer}"] + arrays[f"bias{layer}"]
    return x


def load_dbn_scorer(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    arrays = safetensors.numpy.load(model)
    return lambda features: np.diff(class_logits(arrays, features), axis=1)[:, 0]


def signed_sqrt(features: np.ndarray) -> np.ndarray:
    """Takes the signed square root, which shortens the long tails of activations."""
    roots = np.abs(features, dtype=np.result_type(features, np.float32))
    return np.asarray(np.copysign(np.sqrt(roots, out=roots), features, out=roots))


class LinearLearner:
    """A strongly penalised logistic regression.

    With a few hundred mitoses it errs elsewhere than trees and networks do, so it blends well.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray, threads: int) -> None:
        rows = signed_sqrt(features)
        self.threads = threads
        self.arrays = fit_scaling(rows)
        self.labels = labels
        self.inputs = standardise(self.arrays, rows)

    def fit(
        self,
        parameters: dict[str, Any],
        weights: np.ndarray,
        seed: int,
        history: History | None = None,
    ) -> bytes:
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import threadpool_limits

        model = LogisticRegression(max_iter=1000)
        # Lighter rows are a stronger penalty. Its own parameter has two names among versions.
        with threadpool_limits(self.threads):  # BLAS ignores a container's quota
            model.fit(self.inputs, self.labels, weights / float(parameters["penalty"]))
        fitted = {"weights": model.coef_[0], "bias": model.intercept_}
        return safetensors.numpy.save(self.arrays | fitted)


def load_linear_scorer(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    arrays = safetensors.numpy.load(model)

    def score(rows: np.ndarray) -> np.ndarray:
        # `@` would wake BLAS's threads, which then spin on the networks' cores.
        products = np.einsum("rc,c", standardise(arrays, signed_sqrt(rows)), arrays["weights"])
        return np.asarray(products + arrays["bias"])

    return score
