"""Real problems to minimise: the validation loss of models on scikit-learn's tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

from problems import Config, Problem
from sklearn import datasets
from sklearn.base import is_classifier
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingClassifier
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from xgboost import XGBClassifier, XGBRegressor

from mitoray.classifiers.dbn import DBNClassifier
from mitoray.search.swarm import Axis

Model = tuple[Callable[..., Any], dict[str, Axis]]

TREES = {
    "n_estimators": Axis.integers(10, 150, log=True),
    "max_depth": Axis.integers(1, 8),
    "learning_rate": Axis(0.01, 1.0, log=True),
    "subsample": Axis(0.3, 1.0),
    "colsample_bytree": Axis(0.1, 1.0),
    "min_child_weight": Axis(0.1, 30.0, log=True),
    "reg_lambda": Axis(0.01, 100.0, log=True),
}
DBN = {
    "depth": Axis.integers(1, 3),
    "width": Axis.integers(16, 128, log=True),
    "pretrain_rate": Axis(1e-4, 1e-2, log=True),
    "learning_rate": Axis(3e-4, 3e-2, log=True),
    "epochs": Axis.integers(2, 10),
    "dropout": Axis(0.0, 0.6),
    "weight_decay": Axis(1e-3, 1.0, log=True),
}
MLP = {
    "hidden_layer_sizes": Axis.integers(8, 128, log=True),
    "activation": Axis.choice(["relu", "tanh", "logistic"]),
    "alpha": Axis(1e-5, 10.0, log=True),
    "learning_rate_init": Axis(1e-4, 0.3, log=True),
    "max_iter": Axis.integers(3, 30, log=True),
}
KERNEL = {
    "kernel": Axis.choice(["rbf", "sigmoid", "poly"]),
    "C": Axis(0.01, 100.0, log=True),
    "gamma": Axis(1e-4, 1.0, log=True),
    "epsilon": Axis(0.01, 1.0, log=True),
    "coef0": Axis(-1.0, 1.0),
}
BOOSTING = {
    "learning_rate": Axis(0.01, 1.0, log=True),
    "max_depth": Axis.integers(1, 6),
    "min_samples_leaf": Axis.integers(1, 60, log=True),
    "max_features": Axis(0.1, 1.0),
}
XGB_CLASSES: Model = partial(XGBClassifier, n_jobs=1), TREES
XGB_VALUES: Model = partial(XGBRegressor, n_jobs=1), TREES
NETWORK: Model = partial(DBNClassifier, pretrain_epochs=1, random_state=0), DBN
MODELS: dict[str, dict[str, tuple[Model, str]]] = {
    "models": {
        "XGBoost, breast cancer": (XGB_CLASSES, "breast_cancer"),
        "XGBoost, diabetes": (XGB_VALUES, "diabetes"),
        "DBN, digits": (NETWORK, "digits"),
        "DBN, breast cancer": (NETWORK, "breast_cancer"),
        "MLP, digits": ((partial(MLPClassifier, random_state=0), MLP), "digits"),
        "SVR, diabetes": ((partial(SVR, max_iter=20_000), KERNEL), "diabetes"),
    },
    "settling-models": {
        "XGBoost, wine": (XGB_CLASSES, "wine"),
        "DBN, wine": (NETWORK, "wine"),
        "MLP, diabetes": ((partial(MLPRegressor, random_state=0), MLP), "diabetes"),
        "MLP, breast cancer": ((partial(MLPClassifier, random_state=0), MLP), "breast_cancer"),
        "Boosting, diabetes": (
            (partial(GradientBoostingRegressor, n_estimators=40, random_state=0), BOOSTING),
            "diabetes",
        ),
        "Boosting, breast cancer": (
            (partial(HistGradientBoostingClassifier, max_iter=20, random_state=0), BOOSTING),
            "breast_cancer",
        ),
    },
}
MOST_TRAINING_ROWS = 400


def problem(group: str, name: str) -> Problem:
    """Every seed meets the same split, so that their losses can be compared."""
    (build, space), table = MODELS[group][name]
    x, y = getattr(datasets, f"load_{table}")(return_X_y=True)
    y = y if is_classifier(build()) else (y - y.mean()) / y.std()
    rows = min(MOST_TRAINING_ROWS, len(y) // 2)
    x_fit, x_held, y_fit, y_held = train_test_split(x, y, train_size=rows, random_state=0)
    scaler = StandardScaler().fit(x_fit)
    x_fit, x_held = scaler.transform(x_fit), scaler.transform(x_held)

    def loss(config: Config) -> float:
        model = build(**config).fit(x_fit, y_fit)
        if is_classifier(model):
            return float(log_loss(y_held, model.predict_proba(x_held)))
        return float(mean_squared_error(y_held, model.predict(x_held)))

    return Problem(space, loss)
