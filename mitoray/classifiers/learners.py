"""One way to fit and to load every kind of classifier. Each imports its library when first used."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from mitoray.classifiers.layers import layer_scorer
from mitoray.classifiers.linear import LinearLearner, linear_scorer
from mitoray.classifiers.settings import MemberKind, Parameters
from mitoray.common.curves import CurveRecorder

Scorer = Callable[[np.ndarray], np.ndarray]
"""From features (n, width) to logits (n,)."""

SUFFIXES = {"xgboost": ".ubj", "dbn": ".safetensors", "linear": ".safetensors"}


class Learner(Protocol):
    """Holds training rows in the form that its classifier wants, for many fits."""

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        curve: CurveRecorder | None = None,
    ) -> bytes:
        """The fitted model, as the content of its file."""


def learner(
    kind: MemberKind, rows: Callable[[], np.ndarray], labels: np.ndarray, device: str, threads: int
) -> Learner:
    """`rows` gives the features, so that no learner need keep a copy beside its own form."""
    if kind == "xgboost":
        from mitoray.classifiers.trees import TreeLearner

        return TreeLearner(rows, labels, device, threads)
    if kind == "linear":
        return LinearLearner(rows(), labels, threads)
    from mitoray.classifiers.dbn import DBNLearner

    return DBNLearner(rows(), labels, device, threads)


def load_scorer(kind: MemberKind, model: bytes, threads: int) -> Scorer:
    if kind == "xgboost":
        from mitoray.classifiers.trees import tree_scorer

        return tree_scorer(model, threads)
    return (linear_scorer if kind == "linear" else layer_scorer)(model)
