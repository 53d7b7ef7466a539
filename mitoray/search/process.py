"""A Gaussian process: Matérn 5/2, with a length scale for each axis."""

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

LENGTH = 0.22
"""The usual length scale, per square root of the number of axes."""

FIT_STEPS = 8


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation, and its slope against the squared distance."""
    r = np.sqrt(5 * np.maximum(squared, 0))
    decay = np.exp(-r)
    near = (1 + r) * decay
    return near + r * r / 3 * decay, near * (-5 / 6)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T)


class GaussianProcess:
    """Has a prior mean of zero. `axis_of` names the axis of each input column.

    Each fit takes a few steps on from the last one's hyperparameters, which bounds its time.
    """

    def __init__(self, axis_of: np.ndarray) -> None:
        self.axis_of, axes = axis_of, int(axis_of.max()) + 1
        # Logarithms of the length scales, the signal's variance and the noise's.
        self.usual = np.append(np.full(axes, np.log(LENGTH * axes**0.5)), [0.0, -5.0])
        self.spread = np.append(np.full(axes, 0.6), [1.0, 2.0])
        self.logs = self.usual.copy()

    def fit(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.logs = minimize(
            self._surprise,
            self.logs,
            (inputs, targets),
            "L-BFGS-B",
            jac=True,
            bounds=[(-4, 4)] * (len(self.logs) - 1) + [(-11, 1)],
            options={"maxfun": FIT_STEPS, "maxls": 4},
        ).x

    def condition(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Takes these observations, under the hyperparameters of the last fit."""
        self._inputs = self._scaled(inputs, self.logs)
        correlation, _ = _matern(_squared_distances(self._inputs, self._inputs))
        self._whitening = _whitening(correlation, self.logs)
        self._whitened = self._whitening @ targets

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, without the noise."""
        signal = np.exp(self.logs[-2])
        correlation, _ = _matern(_squared_distances(self._scaled(inputs, self.logs), self._inputs))
        whitened = correlation @ (signal * self._whitening.T)
        variance = signal - np.einsum("ij,ij->i", whitened, whitened)
        return whitened @ self._whitened, np.sqrt(np.maximum(variance, 1e-12))

    def _scaled(self, inputs: np.ndarray, logs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs * np.exp(-logs[self.axis_of]))

    def _surprise(
        self, logs: np.ndarray, inputs: np.ndarray, targets: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The negative log posterior of the hyperparameters, and its gradient."""
        scaled, (signal, noise) = self._scaled(inputs, logs), np.exp(logs[-2:])
        correlation, slope = _matern(_squared_distances(scaled, scaled))
        whitening = _whitening(correlation, logs)
        precision = whitening.T @ whitening
        weights = precision @ targets
        unusual = (logs - self.usual) / self.spread
        value = (targets @ weights + unusual @ unusual) / 2 - np.log(whitening.diagonal()).sum()
        pull = (precision - np.outer(weights, weights)) / 2  # against each covariance
        along = signal * pull * slope
        by_column = 4 * ((along @ scaled) * scaled).sum(axis=0) - 4 * along.sum(axis=0) @ scaled**2
        by_variance = signal * np.vdot(pull, correlation), noise * pull.trace()
        gradient = np.append(np.bincount(self.axis_of, by_column), by_variance)
        return float(value), gradient + unusual / self.spread


def _whitening(correlation: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The inverse of the covariance's Cholesky factor."""
    covariance = np.exp(logs[-2]) * correlation + np.exp(logs[-1]) * np.eye(len(correlation))
    return np.asarray(lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0])
