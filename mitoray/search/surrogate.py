"""A Gaussian process that predicts the value of points that nobody has tried."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from mitoray.search.swarm import UNUSED, Axis

LENGTH = 0.22
"""The usual length scale, per square root of the number of axes."""

FIT_STEPS = 8


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Matérn 5/2 correlation, and its slope against the squared distance."""
    r = np.sqrt(5 * np.maximum(squared, 0))
    decay = np.exp(-r)
    near = (1 + r) * decay
    return near + r * r / 3 * decay, near * (-5 / 6)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T)


class GaussianProcess:
    """A Gaussian process with a Matérn 5/2 kernel, a length scale for each axis and mean zero.

    `axis_of` names the axis of each input column. Each fit takes a few steps on from the last one's
    hyperparameters, which bounds its time.
    """

    def __init__(self, axis_of: np.ndarray) -> None:
        self.axis_of, axes = axis_of, int(axis_of.max()) + 1
        # Logarithms of the length scales, the signal's variance and the noise's.
        self.usual = np.append(np.full(axes, np.log(LENGTH * axes**0.5)), [0.0, -5.0])
        self.spread = np.append(np.full(axes, 0.6), [1.0, 2.0])
        self.logs = self.usual.copy()

    def fit(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.logs = minimize(
            self._negative_log_posterior,
            self.logs,
            (inputs, targets),
            "L-BFGS-B",
            jac=True,
            bounds=[(-4, 4)] * (len(self.logs) - 1) + [(-11, 1)],
            options={"maxfun": FIT_STEPS, "maxls": 4},
        ).x

    def condition(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Takes these observations, under the hyperparameters of the last fit."""
        self._inputs = self._scale(inputs, self.logs)
        correlation, _ = _matern(_squared_distances(self._inputs, self._inputs))
        self._whitening = _whitening(correlation, self.logs)
        self._whitened = self._whitening @ targets

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the standard deviation, without the noise."""
        signal = np.exp(self.logs[-2])
        correlation, _ = _matern(_squared_distances(self._scale(inputs, self.logs), self._inputs))
        whitened = correlation @ (signal * self._whitening.T)
        variance = signal - np.einsum("ij,ij->i", whitened, whitened)
        return whitened @ self._whitened, np.sqrt(np.maximum(variance, 1e-12))

    def _scale(self, inputs: np.ndarray, logs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs * np.exp(-logs[self.axis_of]))

    def _negative_log_posterior(
        self, logs: np.ndarray, inputs: np.ndarray, targets: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Returns that of the hyperparameters, and its gradient."""
        scaled = self._scale(inputs, logs)
        (signal, noise) = np.exp(logs[-2:])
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
    """Returns the inverse of the covariance's Cholesky factor."""
    covariance = np.exp(logs[-2]) * correlation + np.exp(logs[-1]) * np.eye(len(correlation))
    return np.asarray(lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0])


Acquisition = Callable[[np.ndarray], np.ndarray]
"""From points (n, axes) to how much each is worth trying."""

MODELLED, BEST_MODELLED = 128, 96
"""The process sees the best trials and the latest others, so a suggestion's time is bounded."""

REFIT_GROWTH = 1.04
"""The hyperparameters are fitted again when the trials have grown by this factor."""

OPTION_WEIGHT = 0.3

_thread_pools = functools.cache(ThreadpoolController)


class Surrogate:
    """Models the objective from every point that was tried or is in flight."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes
        self.points: list[np.ndarray] = []
        self.values: list[float] = []
        self.in_flight: list[np.ndarray] = []
        self.taken: set[bytes] = set()
        # A choice has a column for each option, so any two options are equally far apart.
        widths = [len(axis.options or (0,)) for axis in axes]
        self._axis_of = np.repeat(np.arange(len(axes)), widths)
        self._option = np.concatenate([np.arange(width) for width in widths])
        self._options = np.repeat([len(axis.options or ()) for axis in axes], widths)
        self.process = GaussianProcess(self._axis_of)
        self._fitted_to = 0

    def one_thread(self) -> AbstractContextManager[Any]:
        """Keeps BLAS to one thread. Small matrices gain nothing, and other cores run trials."""
        return _thread_pools().limit(limits=1, user_api="blas")

    def snap(self, points: np.ndarray) -> np.ndarray:
        """Moves points so that those of one configuration meet."""
        snapped, is_used = np.empty_like(points), np.ones(points.shape, bool)
        for index, axis in enumerate(self.axes):
            if axis.needs:
                other, numbers = axis.needs
                is_chosen = np.isin(self.axes[other].to_numbers(points[..., other]), numbers)
                is_used[..., index] = is_used[..., other] & is_chosen
            snapped[..., index] = axis.snap(points[..., index])
        return np.where(is_used, snapped, UNUSED)

    def is_new(self, point: np.ndarray) -> bool:
        return _name(point) not in self.taken

    def send(self, point: np.ndarray) -> None:
        self.taken.add(_name(point))
        self.in_flight.append(point)

    def record(self, point: np.ndarray, value: float) -> None:
        self.taken.add(_name(point))
        self.in_flight = [other for other in self.in_flight if other is not point]
        self.points.append(point)
        self.values.append(value)

    def acquisition(self) -> Acquisition | None:
        """Returns the expected improvement as a function, or None until two trials differ."""
        values = np.nan_to_num(self.values, nan=np.inf, posinf=np.inf, neginf=np.inf)
        if len(set(values)) < 2:
            return None
        order = np.argsort(values, kind="stable")
        latest = np.sort(order[BEST_MODELLED:])[BEST_MODELLED - MODELLED :]
        kept = np.append(order[:BEST_MODELLED], latest)
        inputs = self._inputs(np.array([self.points[index] for index in kept]))
        targets = _warp(values[kept])
        process = self.process
        if len(values) >= REFIT_GROWTH * self._fitted_to:
            process.fit(inputs, targets)
            self._fitted_to = len(values)
        process.condition(inputs, targets)
        best = process.predict(inputs)[0].min()
        if self.in_flight:
            # Taken to end as forecast, they leave nothing to hope for nearby.
            flying = self._inputs(np.array(self.in_flight[-MODELLED // 2 :]))
            believed = np.maximum(process.predict(flying)[0], best)
            process.condition(np.vstack([inputs, flying]), np.append(targets, believed))

        def improvement(points: np.ndarray) -> np.ndarray:
            mean, deviation = process.predict(self._inputs(points))
            z = (best - mean) / deviation
            return np.asarray(deviation * (z * ndtr(z) + np.exp(-z * z / 2) / (2 * np.pi) ** 0.5))

        return improvement

    def _inputs(self, points: np.ndarray) -> np.ndarray:
        shares = points[:, self._axis_of]
        chosen = (shares * self._options).astype(int) == self._option
        return np.where(self._options, OPTION_WEIGHT * chosen, shares)


def _name(point: np.ndarray) -> bytes:
    return point.astype(np.float32).tobytes()


def _warp(values: np.ndarray) -> np.ndarray:
    """Turns values into gaps to the best, with the wide ones shrunk.

    Zero, the prior mean, is the worst trial. A failed trial counts as the worst too.
    """
    finite = values[np.isfinite(values)]
    gaps = np.minimum(values, finite.max()) - finite.min()
    if not gaps.any():
        return np.where(np.isfinite(values), -1.0, 0.0)
    shrunk = np.log1p(gaps / (2 * np.median(gaps[gaps > 0])))
    return np.asarray((shrunk - shrunk.max()) / shrunk.std())
