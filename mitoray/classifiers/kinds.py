"""The kinds of classifier: their parameters and search ranges, and how to fit and load each."""

from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np
from pydantic import Field

from mitoray.classifiers.linear import LinearLearner, load_dbn_scorer, load_linear_scorer
from mitoray.numerics import History
from mitoray.search.swarm import Axis
from mitoray.settings import Settings

Kind = Literal["xgboost", "dbn"]
MemberKind = Literal[Kind, "linear"]
Parameters = dict[str, int | float | str]
SHARDS = 6
"""Trees are fitted several times faster with a `colsample_bytree` of at most 1 / SHARDS."""


class XGBoostParameters(Settings):
    trees: int = Field(120, ge=1)
    max_depth: int = Field(3, ge=1)
    learning_rate: float = Field(0.1, gt=0)
    subsample: float = Field(0.6, gt=0, le=1)
    colsample_bytree: float = Field(0.15, gt=0, le=1)
    min_child_weight: float = Field(3.0, ge=0)
    reg_lambda: float = Field(5.0, ge=0)


class DBNParameters(Settings):
    depth: int = Field(2, ge=1)
    width: int = Field(128, ge=1)
    taper: float = Field(0.5, gt=0)
    pretrain_rate: float = Field(1e-3, gt=0)
    pretrain_epochs: int = Field(2, ge=0)
    learning_rate: float = Field(2e-3, gt=0)
    epochs: int = Field(8, ge=1)
    batch_size: int = Field(128, ge=1)
    dropout: float = Field(0.3, ge=0, lt=1)
    weight_decay: float = Field(0.05, ge=0)


SPACES: dict[Kind, dict[str, Axis]] = {
    "xgboost": {
        "trees": Axis.integers(50, 250, log=True),
        "max_depth": Axis.integers(1, 6),
        "learning_rate": Axis(0.02, 0.3, log=True),
        "subsample": Axis(0.3, 0.9),
        "colsample_bytree": Axis(0.02, 0.16, log=True),
        "min_child_weight": Axis(0.5, 20.0, log=True),
        "reg_lambda": Axis(0.5, 100.0, log=True),
    },
    "dbn": {
        "depth": Axis.integers(1, 3),
        "width": Axis.integers(32, 256, log=True),
        "taper": Axis(0.25, 1.0),
        "pretrain_rate": Axis(1e-4, 3e-3, log=True),
        "pretrain_epochs": Axis.integers(1, 4),
        "learning_rate": Axis(3e-4, 1e-2, log=True),
        "epochs": Axis.integers(3, 16, log=True),
        "batch_size": Axis.integers(64, 256, log=True),
        "dropout": Axis(0.0, 0.6),
        "weight_decay": Axis(1e-3, 1.0, log=True),
    },
}


class ClassifierSettings(Settings):
    name: Literal["xgboost", "dbn", "ensemble"] = "xgboost"
    segmenter_weight: float = Field(1.0, ge=0)
    copies: int = Field(1, ge=0, le=16)
    max_rows: int = Field(40_000, ge=1)
    xgboost: XGBoostParameters = XGBoostParameters()
    dbn: DBNParameters = DBNParameters()

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("xgboost", "dbn") if self.name == "ensemble" else (self.name,)

    def untuned(self, kind: Kind) -> Parameters:
        return (self.xgboost if kind == "xgboost" else self.dbn).model_dump()


Scorer = Callable[[np.ndarray], np.ndarray]
"""From features (n, width) to logits (n,)."""

TITLES = {"xgboost": "XGBoost", "dbn": "DBN", "linear": "Linear"}
SUFFIXES = {"xgboost": ".ubj", "dbn": ".safetensors", "linear": ".safetensors"}


class Learner(Protocol):
    """Holds training rows in the form that its classifier wants, for many fits."""

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        history: History | None = None,
    ) -> bytes:
        """Fits the classifier, and returns the content of its file."""


def make_learner(
    kind: MemberKind, rows: Callable[[], np.ndarray], labels: np.ndarray, device: str, threads: int
) -> Learner:
    """Prepares rows for fitting. `rows` returns the features, so that no learner keeps a copy."""
    if kind == "xgboost":
        from mitoray.classifiers.trees import TreeLearner

        return TreeLearner(rows, labels, device, threads)
    if kind == "linear":
        return LinearLearner(rows(), labels, threads)
    from mitoray.classifiers.dbn import DBNLearner

    return DBNLearner(rows(), labels, device, threads)


def load_scorer(kind: MemberKind, model: bytes, threads: int) -> Scorer:
    """Loads a fitted classifier as a function from features to logits."""
    if kind == "xgboost":
        from mitoray.classifiers.trees import load_tree_scorer

        return load_tree_scorer(model, threads)
    return (load_linear_scorer if kind == "linear" else load_dbn_scorer)(model)
