import math

import numpy as np
import pytest
from ray import tune
from scipy.optimize import approx_fprime
from scipy.spatial.distance import pdist

from mitoray.search import AHBA, CBOA, AHBASearch, CBOASearch
from mitoray.search.adapter import Forecasts
from mitoray.search.surrogate import GaussianProcess
from mitoray.search.trials import Pruner

both = pytest.mark.parametrize("kind", [AHBA, CBOA])


def tried(swarm, function, trials):
    moves = []
    for _ in range(trials):
        moves.append(swarm.ask())
        swarm.tell(moves[-1], function(moves[-1].point))
    return np.array([move.point for move in moves])


def bowl(point):
    return float(np.sum((point - 0.7) ** 2))


def test_the_process_follows_its_own_gradient_and_learns_which_axis_matters():
    inputs = np.random.default_rng(0).random((40, 4))
    targets, process = np.sin(7 * inputs[:, 0]), GaussianProcess(np.array([0, 1, 2, 2]))
    measured = approx_fprime(
        process.logs, lambda x: process._negative_log_posterior(x, inputs, targets)[0], 1e-6
    )
    assert process._negative_log_posterior(process.logs, inputs, targets)[1] == pytest.approx(
        measured, abs=1e-3
    )
    for _ in range(3):
        process.fit(inputs[5:], targets[5:])
    process.condition(inputs[5:], targets[5:])
    assert process.logs[0] < process.logs[1:3].min() - 1
    assert process.predict(inputs[:5])[0] == pytest.approx(targets[:5], abs=0.1)


@both
def test_points_in_flight_keep_the_next_ones_away(kind):
    def spread(aware, seed):
        swarm = kind(3, seed)
        tried(swarm, bowl, 8)
        points = []
        for _ in range(6):
            points.append(swarm.ask().point)
            if not aware:
                swarm.surrogate.in_flight.clear()
        return min(pdist(points))

    aware, blind = (np.median([spread(a, seed) for seed in range(5)]) for a in (True, False))
    assert aware > 2 * blind


@both
@pytest.mark.parametrize("failure", [math.nan, -math.inf])
def test_a_region_that_fails_is_left_alone(kind, failure):
    points = tried(kind(3, seed=1), lambda x: failure if x[0] < 0.5 else bowl(x), 40)
    assert np.mean(points[10:, 0] < 0.5) < 0.2
    assert min(map(bowl, points)) < 0.005


@both
def test_agents_that_have_gathered_still_move_on_every_axis(kind):
    swarm = kind(4, seed=0)
    swarm.positions[:] = 0.5
    assert swarm._hops(0, 256).std(axis=0).min() > 0.02


@both
def test_the_scale_of_the_objective_does_not_matter(kind):
    small, large = (tried(kind(3, 0), lambda x, k=k: k * bowl(x), 12) for k in (2**-40, 2**40))
    assert small == pytest.approx(large)


@pytest.mark.parametrize("kind", [AHBASearch, CBOASearch])
def test_a_small_space_is_covered_before_anything_repeats(kind):
    space = {"n": tune.randint(0, 5), "c": tune.choice(["x", None, [1]])}
    searcher, configs = kind(space, "m", "max", 0, [{"n": 2, "c": None}]), []
    for number in range(17):
        configs.append(searcher.suggest(str(number)))
        if number > 1:
            searcher.on_trial_complete(str(number - 2), {"m": configs[number - 2]["n"]})
    assert len(set(map(str, configs[:15]))) == 15


def test_a_stopped_trial_counts_with_its_forecast_and_a_returned_one_as_it_is():
    searcher = AHBASearch({"x": tune.uniform(0, 1)}, "loss", "min", seed=0)

    def run(name, losses, returned):
        searcher.suggest(name)
        results = [{"loss": loss, "training_iteration": n + 1} for n, loss in enumerate(losses)]
        for result in results[: None if returned else -1]:
            searcher.on_trial_result(name, result)
        searcher.on_trial_complete(name, results[-1])
        return searcher._swarm.surrogate.values[-1]

    assert run("whole", [9, 5, 1], returned=False) == 1
    assert run("stopped", [10], returned=False) == 2
    assert run("short", [10], returned=True) == 10
    assert run("promising", [6], returned=False) == 1


def test_an_easy_first_fold_does_not_make_a_stopped_trial_the_best():
    forecasts = Forecasts()
    for step, loss in enumerate([0.1, 0.3, 0.4], start=1):
        forecasts.add("whole", step, loss)
    assert forecasts.final("stopped", 1, 0.15) == pytest.approx(0.45)
    assert math.isnan(forecasts.final("diverged", 1, math.nan))


def test_no_trial_is_stopped_until_there_are_some_to_compare_it_with():
    standings = Pruner()
    for scores in ([0.1, 0.1], [0.2, 0.2], [0.3, 0.3]):
        standings.add(scores)
    assert standings.prune_below() == []
    standings.add([0.4])
    (bar,) = standings.prune_below()
    assert 0.2 < bar < 0.4
