"""A strongly penalised logistic regression, which a tuned model may blend in.

With a few hundred mitoses it errs elsewhere than trees and networks do.
"""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from mitoray.classifiers.layers import scaling, standardised
from mitoray.classifiers.settings import Parameters
from mitoray.common.curves import CurveRecorder


def roots(features: np.ndarray) -> np.ndarray:
    """Activations have long tails."""
    return np.asarray(np.copysign(np.sqrt(np.abs(features)), features))


class LinearLearner:
    def __init__(self, features: np.ndarray, labels: np.ndarray, threads: int) -> None:
        rows = roots(features)
        self.threads = threads
        self.arrays, self.labels = scaling(rows), labels
        self.inputs = standardised(self.arrays, rows)

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        curve: CurveRecorder | None = None,
    ) -> bytes:
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import threadpool_limits

        model = LogisticRegression(C=1 / float(parameters["penalty"]), max_iter=1000)
        with threadpool_limits(self.threads):  # BLAS ignores a container's quota
            model.fit(self.inputs, self.labels, weights)
        fitted = {"weights": model.coef_[0], "bias": model.intercept_}
        return safetensors.numpy.save(self.arrays | fitted)


def linear_scorer(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    arrays = safetensors.numpy.load(model)

    def score(rows: np.ndarray) -> np.ndarray:
        # `@` would wake BLAS's threads, which then spin on the networks' cores.
        products = np.einsum("rc,c", standardised(arrays, roots(rows)), arrays["weights"])
        return np.asarray(products + arrays["bias"])

    return score
