"""The deep belief network, as a scikit-learn estimator, and its restricted Boltzmann machines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch.nn import functional

from mitoray.classifiers.kinds import DBNParameters, Parameters
from mitoray.classifiers.linear import Arrays, class_logits, fit_scaling, standardise
from mitoray.numerics import History


@dataclass
class RBM:
    """Binary hidden units, over binary visible units or Gaussian ones of unit variance."""

    weights: torch.Tensor  # (visible, hidden)
    visible_bias: torch.Tensor
    hidden_bias: torch.Tensor
    gaussian: bool

    def hidden_mean(self, visible: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.hidden_bias, visible, self.weights).sigmoid()

    def visible_mean(self, hidden: torch.Tensor) -> torch.Tensor:
        drive = torch.addmm(self.visible_bias, hidden, self.weights.T)
        return drive if self.gaussian else drive.sigmoid()

    def gradient(
        self, data: torch.Tensor, generator: torch.Generator, steps: int = 1
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Estimates the log-likelihood's gradient for the weights and for both biases."""
        visible = data
        hidden = self.hidden_mean(data)
        data_hidden = hidden
        for _ in range(steps):
            visible = self.visible_mean(_sample(hidden, generator))
            if not self.gaussian:
                visible = _sample(visible, generator)
            hidden = self.hidden_mean(visible)
        return (
            (data.T @ data_hidden - visible.T @ hidden) / len(data),
            (data - visible).mean(dim=0),
            (data_hidden - hidden).mean(dim=0),
        )

    def learn(self, data: torch.Tensor, rate: float, generator: torch.Generator) -> None:
        """Takes one step of one-step contrastive divergence."""
        parts = self.weights, self.visible_bias, self.hidden_bias
        for part, change in zip(parts, self.gradient(data, generator), strict=True):
            part.add_(change, alpha=rate)


def _sample(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draws binary units.

    `torch.bernoulli` asserts on the NaN of a diverged machine, which on a GPU breaks every later
    call of the process.
    """
    uniform = torch.rand(probabilities.shape, generator=generator, device=probabilities.device)
    return (uniform < probabilities).to(probabilities.dtype)


_USUAL = DBNParameters()
SMOOTHING = 0.05
"""Bounds the logits. Left free, they shift between cases by more than a threshold can bear."""

MIN_BATCHES = 16
"""An epoch goes round a small data set again until it has made this many steps."""


class DBNClassifier(ClassifierMixin, BaseEstimator):
    """Stacked RBMs, pretrained one by one without labels, then trained by backpropagation.

    Layer k has `width * taper**k` units. The first RBM has Gaussian visible units over
    standardised inputs. `pretrain_rate` and `pretrain_epochs` govern contrastive divergence;
    `learning_rate`, `epochs`, `dropout` and `weight_decay` govern backpropagation (AdamW).

    After `fit(X, y)`, with X of shape (n_samples, n_features): `classes_`, `arrays_` (the layers)
    and `history_` (the loss and the accuracy of each epoch).

    Reference: Hinton, Osindero and Teh, A fast learning algorithm for deep belief nets, 2006.
    """

    def __init__(
        self,
        depth: int = _USUAL.depth,
        width: int = _USUAL.width,
        taper: float = _USUAL.taper,
        pretrain_rate: float = _USUAL.pretrain_rate,
        pretrain_epochs: int = _USUAL.pretrain_epochs,
        learning_rate: float = _USUAL.learning_rate,
        epochs: int = _USUAL.epochs,
        batch_size: int = _USUAL.batch_size,
        dropout: float = _USUAL.dropout,
        weight_decay: float = _USUAL.weight_decay,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.depth = depth
        self.width = width
        self.taper = taper
        self.pretrain_rate = pretrain_rate
        self.pretrain_epochs = pretrain_epochs
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.batch_size = batch_size
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float32)
        check_classification_targets(y)
        self.classes_, targets = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class. A classifier needs at least two.")
        return self.fit_prepared(*_prepare(X, self.device), targets, np.ones(len(y)))

    def fit_prepared(
        self, scales: Arrays, inputs: torch.Tensor, targets: np.ndarray, row_weights: np.ndarray
    ) -> Self:
        """Fits to standardised rows that are on the device, with classes numbered from 0."""
        seed = int(check_random_state(self.random_state).randint(2**31))
        generator = torch.Generator(self.device).manual_seed(seed)
        self.arrays_ = dict(scales)
        layers = [(rbm.weights, rbm.hidden_bias) for rbm in self._pretrain(inputs, generator)]
        prior = torch.tensor(np.log(np.bincount(targets, row_weights) / len(targets))).to(inputs)
        layers.append((self._initialise_weights(len(layers[-1][1]), len(prior), generator), prior))
        answers = torch.tensor(targets, device=self.device), torch.tensor(row_weights).to(inputs)
        self._backpropagate(layers, inputs, *answers, generator)
        for index, (weights, bias) in enumerate(layers):
            self.arrays_[f"weights{index}"] = weights.detach().cpu().numpy()
            self.arrays_[f"bias{index}"] = bias.detach().cpu().numpy()
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return np.asarray(softmax(class_logits(self.arrays_, X), axis=1))

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def _initialise_weights(
        self, rows: int, columns: int, generator: torch.Generator
    ) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator, device=self.device) / rows**0.5

    def _epoch(self, count: int, generator: torch.Generator) -> list[torch.Tensor]:
        batches: list[torch.Tensor] = []
        while len(batches) < MIN_BATCHES:
            order = torch.randperm(count, generator=generator, device=self.device)
            batches += order.tensor_split(math.ceil(count / self.batch_size))
        return batches

    def _pretrain(self, visible: torch.Tensor, generator: torch.Generator) -> Iterator[RBM]:
        for layer in range(self.depth):
            below = visible.shape[1]
            units = max(2, round(self.width * self.taper**layer))
            weights = self._initialise_weights(below, units, generator)
            rbm = RBM(weights, visible.new_zeros(below), visible.new_zeros(units), layer == 0)
            for _ in range(self.pretrain_epochs):
                for batch in self._epoch(len(visible), generator):
                    rbm.learn(visible[batch], self.pretrain_rate, generator)
            visible = rbm.hidden_mean(visible)
            yield rbm

    def _backpropagate(
        self,
        layers: list[tuple[torch.Tensor, torch.Tensor]],
        inputs: torch.Tensor,
        targets: torch.Tensor,
        row_weights: torch.Tensor,
        generator: torch.Generator,
    ) -> None:
        parts = [part.requires_grad_() for layer in layers for part in layer]
        optimiser = torch.optim.AdamW(parts, weight_decay=self.weight_decay, fused=True)
        self.history_ = []
        for epoch in range(self.epochs):
            optimiser.param_groups[0]["lr"] = self.learning_rate * (1 - epoch / self.epochs)
            figures = []
            for batch in self._epoch(len(inputs), generator):
                x = inputs[batch]
                for index, (weights, bias) in enumerate(layers):
                    kept = torch.rand(x.shape, generator=generator, device=x.device) >= self.dropout
                    x = (x.sigmoid() if index else x) * kept / (1 - self.dropout)
                    x = torch.addmm(bias, x, weights)
                losses = functional.cross_entropy(
                    x, targets[batch], reduction="none", label_smoothing=SMOOTHING
                )
                loss = (losses * row_weights[batch]).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                accuracy = (x.argmax(dim=1) == targets[batch]).float().mean()
                figures.append(torch.stack([loss.detach(), accuracy]))
            self.history_.append(torch.stack(figures).mean(dim=0).tolist())


def _prepare(features: np.ndarray, device: str) -> tuple[Arrays, torch.Tensor]:
    scales = fit_scaling(features)
    return scales, torch.from_numpy(standardise(scales, features)).to(device)


class DBNLearner:
    """Holds standardised rows on the device, for many fits."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, device: str, threads: int) -> None:
        self.rows = _prepare(features.astype(np.float32), device)
        self.targets = labels.astype(np.int64)
        self.device = device
        torch.set_num_threads(threads)

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        history: History | None = None,
    ) -> bytes:
        model = DBNClassifier(device=self.device, random_state=seed).set_params(**parameters)
        model.fit_prepared(*self.rows, self.targets, weights)
        if history is not None:
            history += model.history_
        return safetensors.numpy.save(model.arrays_)
