"""XGBoost."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost

from mitoray.classifiers.kinds import SHARDS, Parameters, XGBoostParameters
from mitoray.device import DeviceError
from mitoray.numerics import History, sigmoid

BINS = 32
"""A fifth of the time of XGBoost's usual 256 on pooled features, for about the same score."""

NARROWEST_SHARD = 32
OF_ONE_TREE = {
    *XGBoostParameters.model_fields,
    *("gamma", "reg_alpha", "max_delta_step", "max_leaves", "grow_policy"),
    *("colsample_bylevel", "colsample_bynode"),
}
"""Parameters that boosting by shards honours. With any other, `xgboost.train` does the work."""


class TreeLearner:
    """Boosts on shards of the columns in turn, when a tree may see no more than a shard's worth.

    `xgboost.train` builds histograms of every column, however few `colsample_bytree` lets a tree
    use, and so takes four times as long on pooled features.
    """

    def __init__(
        self, rows: Callable[[], np.ndarray], labels: np.ndarray, device: str, threads: int
    ) -> None:
        self.rows, self.labels, self.threads = rows, labels, threads
        self.width = rows().shape[1]
        self.fixed = {"objective": "binary:logistic", "max_bin": BINS, "device": device}
        self.quantised: dict[int, list[xgboost.QuantileDMatrix]] = {}

    def fit(
        self,
        parameters: Parameters,
        weights: np.ndarray,
        seed: int,
        history: History | None = None,
    ) -> bytes:
        chosen: dict[str, Any] = {**self.fixed, **parameters, "nthread": self.threads}
        trees = chosen.pop("trees")
        if parameters.keys() - OF_ONE_TREE:
            return self._fit_plainly(chosen | {"seed": seed}, trees, weights)
        width = self.width
        sharded = chosen["colsample_bytree"] * SHARDS <= 1 and width >= SHARDS * NARROWEST_SHARD
        shards = self._shards(SHARDS if sharded else 1)
        chosen["colsample_bytree"] *= len(shards)
        chosen["base_score"] = base_rate = float(np.average(self.labels, weights=weights))
        boosters = [
            xgboost.Booster(chosen | {"seed": seed + index}, [shard])
            for index, shard in enumerate(shards[:trees])
        ]
        start = np.full(len(self.labels), np.log(base_rate / (1 - base_rate)), np.float32)
        logits = start.copy()
        own = [start] * len(shards)
        weights = weights.astype(np.float32)
        for tree in range(trees):
            turn, index = divmod(tree, len(shards))
            probabilities = sigmoid(logits)
            gradient, hessian = (
                weights * (probabilities - self.labels),
                weights * probabilities * (1 - probabilities),
            )
            boosters[index].boost(shards[index], turn, grad=gradient, hess=hessian)
            logits -= own[index]
            own[index] = boosters[index].predict(
                shards[index], output_margin=True, validate_features=False
            )
            logits += own[index]
            if history is not None:
                loss = np.mean(np.logaddexp(0, logits) - logits * self.labels)
                history.append((float(loss), float(np.mean((logits > 0) == self.labels))))
        _check_device(boosters[0], self.fixed["device"])
        return _join(boosters, len(shards), width)

    def _fit_plainly(self, chosen: dict[str, Any], trees: int, weights: np.ndarray) -> bytes:
        rows = xgboost.DMatrix(self.rows(), self.labels, weight=weights, nthread=self.threads)
        booster = xgboost.train(chosen, rows, trees)
        _check_device(booster, self.fixed["device"])
        return bytes(booster.save_raw("ubj"))

    def _shards(self, count: int) -> list[xgboost.QuantileDMatrix]:
        if count not in self.quantised:
            features = self.rows()
            parts = (features[:, first::count].astype(np.float32) for first in range(count))
            self.quantised[count] = [
                xgboost.QuantileDMatrix(part, self.labels, max_bin=BINS, nthread=self.threads)
                for part in parts
            ]
        return self.quantised[count]


def _check_device(booster: xgboost.Booster, wanted: object) -> None:
    """Raises if XGBoost has moved to the CPU, which it does with no more than a warning."""
    used = json.loads(booster.save_config())["learner"]["generic_param"]["device"]
    if wanted == "cuda" and not used.startswith("cuda"):
        raise DeviceError(
            "XGBoost cannot use the GPU. Install the package 'xgboost' in place of 'xgboost-cpu',"
            " and a driver that it supports. Or give --device cpu."
        )


def _join(boosters: Sequence[xgboost.Booster], shards: int, width: int) -> bytes:
    """Joins the shards' boosters into one ordinary model, by way of XGBoost's JSON schema."""
    trees: list[dict[str, Any]] = []
    for first, booster in enumerate(boosters):
        document = json.loads(booster.save_raw("json"))
        forest = document["learner"]["gradient_booster"]["model"]
        for tree in forest["trees"]:
            tree["tree_param"]["num_feature"] = str(width)
            columns = [first + shards * column for column in tree["split_indices"]]
            trees.append(tree | {"id": len(trees), "split_indices": columns})
    document["learner"]["learner_model_param"]["num_feature"] = str(width)
    forest["gbtree_model_param"]["num_trees"] = str(len(trees))
    forest |= {"trees": trees, "tree_info": [0] * len(trees)}
    forest["iteration_indptr"] = list(range(len(trees) + 1))
    whole = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    return bytes(whole.save_raw("ubj"))


def load_tree_scorer(model: bytes, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    booster = xgboost.Booster({"nthread": threads}, model_file=bytearray(model))
    return lambda features: np.asarray(booster.inplace_predict(features, predict_type="margin"))
