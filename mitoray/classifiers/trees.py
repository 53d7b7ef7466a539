"""XGBoost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost

from mitoray.classifiers.settings import Parameters
from mitoray.common.curves import CurveRecorder

BINS = 32
"""A fifth of the time of XGBoost's usual 256 on pooled features, for about the same score."""


class TreeLearner:
    def __init__(self, features: np.ndarray, labels: np.ndarray, device: str, threads: int) -> None:
        self.rows = xgboost.QuantileDMatrix(features, labels, max_bin=BINS, nthread=threads)
        self.fixed = {
            "objective": "binary:logistic",
            "eval_metric": ["logloss", "error"],
            "max_bin": BINS,
            "device": device,
            "nthread": threads,
        }

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        curve: CurveRecorder | None = None,
    ) -> bytes:
        chosen = dict(parameters)
        trees = int(chosen.pop("trees"))
        self.rows.set_weight(weights)
        history: dict[str, Any] = {}
        booster = xgboost.train(
            {**self.fixed, **chosen, "seed": seed},
            self.rows,
            trees,
            evals=[(self.rows, "training")] if curve else None,
            evals_result=history,
            verbose_eval=False,
        )
        if curve:
            for loss, error in zip(*history["training"].values(), strict=True):
                curve.add(loss, 1 - error)
        return bytes(booster.save_raw("ubj"))


def tree_scorer(model: bytes, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    booster = xgboost.Booster({"nthread": threads}, model_file=bytearray(model))
    return lambda features: np.asarray(booster.inplace_predict(features, predict_type="margin"))
