"""The kinds of classifier: their parameters and search ranges, and how to fit and load each."""

import inspect
from collections.abc import Callable
from typing import Literal, Protocol, Self

import numpy as np
from pydantic import ConfigDict, Field, PositiveFloat, model_validator

from mitoray.classifiers.linear import LinearLearner, load_dbn_scorer, load_linear_scorer
from mitoray.domains import CACHED, Space
from mitoray.numerics import History
from mitoray.settings import Settings

Kind = Literal["xgboost", "dbn"]
MemberKind = Literal[Kind, "linear"]
Parameters = dict[str, int | float | str]
SHARDS = 6
"""Trees are fitted several times faster with a `colsample_bytree` of at most 1 / SHARDS."""


NOT_BOOSTING = {
    *("objective", "base_score", "device", "n_jobs", "random_state", "n_estimators", "verbosity"),
    *("callbacks", "early_stopping_rounds", "eval_metric", "importance_type", "missing"),
    *("enable_categorical", "feature_types", "feature_weights", "validate_parameters"),
}
"""XGBoost's parameters that mitoray sets itself, or that only its scikit-learn wrapper has."""

DART = {"rate_drop", "skip_drop", "one_drop", "sample_type", "normalize_type"}


class XGBoostParameters(Settings):
    """These, and any other of XGBoost's booster parameters."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: Parameters = Field(init=False)

    trees: int = Field(120, ge=1)
    max_depth: int = Field(3, ge=1)
    learning_rate: float = Field(0.1, gt=0)
    subsample: float = Field(0.6, gt=0, le=1)
    colsample_bytree: float = Field(0.15, gt=0, le=1)
    min_child_weight: float = Field(3.0, ge=0)
    reg_lambda: float = Field(5.0, ge=0)

    @model_validator(mode="after")
    def _check_others(self) -> Self:
        if self.model_extra:
            from xgboost import XGBModel

            known = {*inspect.signature(XGBModel).parameters, *type(self).model_fields, *DART}
            known -= {"kwargs", *NOT_BOOSTING}
            if unknown := sorted(self.model_extra.keys() - known):
                raise ValueError(f"'{unknown[0]}' is not one of {', '.join(sorted(known))}")
        return self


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


SPACES: dict[Kind, Space] = {
    "xgboost": {
        "trees": {"lograndint": [50, 251]},
        "max_depth": {"randint": [1, 7]},
        "learning_rate": {"loguniform": [0.02, 0.3]},
        "subsample": {"uniform": [0.3, 0.9]},
        "colsample_bytree": {"loguniform": [0.02, 0.16]},
        "min_child_weight": {"loguniform": [0.5, 20.0]},
        "reg_lambda": {"loguniform": [0.5, 100.0]},
    },
    "dbn": {
        "depth": {"randint": [1, 4]},
        "width": {"lograndint": [32, 257]},
        "taper": {"uniform": [0.25, 1.0]},
        "pretrain_rate": {"loguniform": [1e-4, 3e-3]},
        "pretrain_epochs": {"randint": [1, 5]},
        "learning_rate": {"loguniform": [3e-4, 1e-2]},
        "epochs": {"lograndint": [3, 17]},
        "batch_size": {"lograndint": [64, 257]},
        "dropout": {"uniform": [0.0, 0.6]},
        "weight_decay": {"loguniform": [1e-3, 1.0]},
    },
}
ROW_SPACE: Space = {
    "positive_weight": {"loguniform": [0.3, 4.0]},
    "case_balance": {"uniform": [0.0, 1.0]},
    "layer": {"choice": CACHED},
    "pool_um": {"choice": CACHED},
}
"""What a trial varies beside its classifier's parameters: its rows' weights, and its columns."""


class ClassifierSettings(Settings):
    name: Literal["xgboost", "dbn", "ensemble"] = "xgboost"
    segmenter_weight: float = Field(1.0, ge=0)
    copies: int = Field(1, ge=0, le=16)
    max_rows: int = Field(40_000, ge=1)
    layer: int | Literal["all"] = "all"
    pool_um: PositiveFloat | Literal["all"] = "all"
    positive_weight: float = Field(1.0, gt=0)
    case_balance: float = Field(0.0, ge=0, le=1)
    xgboost: XGBoostParameters = XGBoostParameters()
    dbn: DBNParameters = DBNParameters()

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("xgboost", "dbn") if self.name == "ensemble" else (self.name,)

    def untuned(self, kind: Kind) -> Parameters:
        return (self.xgboost if kind == "xgboost" else self.dbn).model_dump()

    def first_trial(self, kind: Kind) -> Parameters:
        """Returns the untuned parameters, with the untuned columns and weights of rows."""
        return self.untuned(kind) | self.model_dump(include=set(ROW_SPACE))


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
