import itertools

import numpy as np
import pytest
import torch
import xgboost
from scipy.special import expit
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from mitoray.classifiers.dbn import RBM, DBNClassifier
from mitoray.classifiers.kinds import SPACES, ClassifierSettings, load_scorer, make_learner
from mitoray.domains import holds


@pytest.mark.slow
def test_the_dbn_is_a_scikit_learn_estimator():
    results = check_estimator(DBNClassifier(width=32, epochs=4, learning_rate=0.02), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def states(count):
    return torch.tensor(list(itertools.product((0.0, 1.0), repeat=count)))


def small_machine(gaussian):
    generator = torch.Generator().manual_seed(0)
    parts = [0.6 * torch.randn(size, generator=generator) for size in ((3, 2), (3,), (2,))]
    return RBM(*parts, gaussian), parts, generator


def log_likelihood(weights, b, c, data, gaussian):
    """Exact: sums over every hidden state, and sums or integrates over the visible ones."""
    hidden = states(2)
    drive = b + hidden @ weights.T
    visible_sum = drive.square() / 2 if gaussian else torch.nn.functional.softplus(drive)
    partition = torch.logsumexp(hidden @ c + visible_sum.sum(dim=1), dim=0)
    return torch.logsumexp(data @ drive.T + hidden @ c, dim=1).mean() - partition


DATA = torch.tensor([[1.0, 0, 1], [1, 1, 0], [1, 0, 0]])


def test_a_long_chain_gives_the_exact_gradient_of_the_likelihood():
    rbm, parts, generator = small_machine(gaussian=False)
    estimate = rbm.gradient(DATA.repeat(20_000, 1), generator, steps=15)
    exact = torch.autograd.grad(
        log_likelihood(*(p.requires_grad_() for p in parts), DATA, False), parts
    )
    for found, expected in zip(estimate, exact, strict=True):
        assert (found - expected).abs().max() < 0.01


@pytest.mark.parametrize("gaussian", [False, True])
def test_one_step_equals_its_enumerated_expectation(gaussian):
    rbm, (w, b, c), generator = small_machine(gaussian)

    def chance(state, means):
        return (state * means + (1 - state) * (1 - means)).prod()

    expected = torch.zeros(3, 2)
    for v in DATA:
        expected += torch.outer(v, (c + v @ w).sigmoid())
        for h in states(2):
            drive = b + w @ h
            options = (
                [(drive, 1)] if gaussian else [(s, chance(s, drive.sigmoid())) for s in states(3)]
            )
            for again, weight in options:
                path = chance(h, (c + v @ w).sigmoid()) * weight
                expected -= path * torch.outer(again, (c + again @ w).sigmoid())
    found = rbm.gradient(DATA.repeat(20_000, 1), generator)[0]
    assert (found - expected / len(DATA)).abs().max() < 0.01


@pytest.mark.parametrize("gaussian", [False, True])
def test_contrastive_divergence_raises_the_likelihood(gaussian):
    rbm, parts, generator = small_machine(gaussian)
    before = log_likelihood(*parts, DATA, gaussian)
    for _ in range(100):
        rbm.learn(DATA.repeat(30, 1), 0.05, generator)
    assert log_likelihood(*parts, DATA, gaussian) > before + 0.3


@pytest.mark.parametrize("kind", ["xgboost", "dbn"])
def test_a_stored_classifier_separates_new_rows_and_repeats_with_its_seed(kind):
    features = np.random.default_rng(0).normal(size=(900, 12)).astype(np.float32)
    labels = features[:, 0] + features[:, 1] > 0
    parameters = ClassifierSettings().untuned(kind)
    assert all(holds(domain, parameters[name]) for name, domain in SPACES[kind].items())
    assert parameters.keys() == SPACES[kind].keys()
    rows = make_learner(kind, lambda: features[:700], labels[:700], "cpu", 2)
    model = rows.fit(parameters, np.ones(700), seed=1)
    assert (
        model
        == rows.fit(parameters, np.ones(700), seed=1)
        != rows.fit(parameters, np.ones(700), seed=2)
    )
    assert np.mean((load_scorer(kind, model, 1)(features[700:]) > 0) == labels[700:]) > 0.85


@pytest.mark.parametrize("trees", [1, 5, 40])
def test_trees_boosted_on_shards_join_into_one_model_of_the_right_columns(trees):
    features = np.random.default_rng(0).normal(size=(600, 200)).astype(np.float32)
    labels, history = features[:, 0] + features[:, 199] - features[:, 100] > 0, []
    parameters = ClassifierSettings().untuned("xgboost") | {"trees": trees}
    rows = make_learner("xgboost", lambda: features, labels, "cpu", 1)
    logits = load_scorer("xgboost", rows.fit(parameters, np.ones(600), 0, history), 1)(features)
    assert list(rows.quantised) == [6]
    assert log_loss(labels, expit(logits)) == pytest.approx(history[-1][0], abs=1e-5)
    assert trees < 40 or history[-1][1] > 0.85


def test_our_boosting_loop_gives_what_xgboosts_own_gives():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(300, 8)).astype(np.float32), rng.uniform(0.5, 2, 300)
    labels, chosen = features[:, 0] > 0.8, {"max_depth": 3, "colsample_bytree": 1.0}
    model = make_learner("xgboost", lambda: features, labels, "cpu", 1).fit(
        chosen | {"trees": 9}, weights, 0
    )
    rows = xgboost.QuantileDMatrix(features, labels, max_bin=32)
    rows.set_weight(weights)
    stock = xgboost.train(chosen | {"objective": "binary:logistic", "max_bin": 32}, rows, 9)
    expected = stock.inplace_predict(features, predict_type="margin")
    assert load_scorer("xgboost", model, 1)(features) == pytest.approx(expected, abs=1e-3)
