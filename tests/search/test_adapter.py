import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.utils import flatten_dict

from mitoray.cluster.connection import start_embedded_ray
from mitoray.search import AHBASearch, CBOASearch, SwarmSearch
from mitoray.search.space import Space, domain_of
from mitoray.training.config import SWARMS

SPACE = {
    "rate": tune.loguniform(1e-4, 1),
    "net": {"depth": tune.randint(1, 4), "width": tune.qrandint(8, 64, 8), "fixed": 7},
    "drop": tune.quniform(0, 0.5, 0.1),
    "kind": tune.choice(["a", "b"]),
}


@given(st.just(Space(SPACE)), st.lists(st.floats(0, 1), min_size=5, max_size=5))
def test_any_point_is_a_valid_configuration_that_encodes_back(space, point):
    config = space.decode(point)
    assert 1e-4 <= config["rate"] <= 1
    assert config["net"]["depth"] in (1, 2, 3)
    assert config["net"]["width"] in range(8, 65, 8)
    assert round(config["drop"], 9) in (0, 0.1, 0.2, 0.3, 0.4, 0.5)
    again = space.decode(space.encode(config))
    assert again == config | {"rate": pytest.approx(config["rate"])}


@pytest.mark.parametrize(
    "domain", [tune.randn(), tune.grid_search([1, 2]), tune.choice([{"y": tune.randn()}])]
)
def test_a_space_without_bounds_is_refused(domain):
    with pytest.raises(ValueError, match="Use"):
        AHBASearch({"x": domain})


@pytest.mark.parametrize("kind", SWARMS.values(), ids=SWARMS)
def test_a_restored_searcher_goes_on_alike_after_failures(kind, tmp_path):
    first, second = (SwarmSearch(SPACE, "m", "max", seed, algorithm=kind) for seed in (0, 1))
    for index in range(12):
        result = {"m": first.suggest(str(index))["rate"]}
        first.on_trial_complete(str(index), result if index % 3 else None, error=index % 3 == 0)
    first.save(tmp_path / "state")
    second.restore(tmp_path / "state")
    assert [first.suggest(name) for name in "abc"] == [second.suggest(name) for name in "abc"]


def test_a_first_point_must_lie_in_the_space():
    with pytest.raises(ValueError, match="no valid 'net/depth'"):
        AHBASearch(SPACE, points_to_evaluate=[{"rate": 0.1}])


@pytest.mark.parametrize(
    "domain",
    [
        SPACE["net"]["depth"],
        SPACE["net"]["width"],
        SPACE["rate"],
        SPACE["drop"],
        SPACE["kind"],
        tune.lograndint(1, 9),
    ],
)
def test_an_axis_and_its_domain_hold_the_same_values(domain):
    (axis,) = Space({"x": domain}).axes
    assert Space({"x": domain_of(axis)}).axes == [axis]
    for value in (domain.sample(random_state=seed) for seed in range(30)):
        assert axis.decode(axis.encode(value)) == pytest.approx(value)


@pytest.mark.ray
def test_they_work_in_anyones_tuner_under_asha_with_failures(tmp_path):
    def objective(config):
        x = config["net"]["x"]
        if x > 9:
            raise ValueError("too far")
        for epoch in range(4):
            tune.report({"gain": float("nan") if x < 2 else epoch - abs(x - 7) - config["fixed"]})

    with start_embedded_ray():
        for kind in AHBASearch, CBOASearch:
            first = [{"net": {"x": x}} for x in (1.0, 9.5)]
            results = tune.Tuner(
                objective,
                param_space={"net": {"x": tune.uniform(0, 10)}, "fixed": 0},
                tune_config=tune.TuneConfig(
                    metric="gain",
                    mode="max",
                    search_alg=kind(seed=0, points_to_evaluate=first),
                    scheduler=ASHAScheduler(max_t=4, reduction_factor=2),
                    num_samples=20,
                    max_concurrent_trials=1,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
            ).fit()
            assert (len(results), results[0].config["net"]["x"]) == (20, 1)
            assert 1 <= results.num_errors <= 3
            assert any(result.metrics.get("training_iteration") == 1 for result in results)
            assert results.get_best_result().config["net"]["x"] == pytest.approx(7, abs=0.15)


BRANCHES = {
    "model": tune.choice(
        [
            {"kind": "line", "slope": tune.uniform(0, 1)},
            {"kind": "tree", "cut": tune.choice([None, {"depth": tune.randint(1, 9)}])},
            "nothing",
        ]
    )
}


def draw_layers(trial):
    for layer in range(trial.suggest_int("layers", 1, 3)):
        trial.suggest_int(f"width/{layer}", 3, 12, step=4)
    trial.suggest_float("share", 0, trial.suggest_float("most", 0.1, 1))
    return {"fixed": 7}


def search(searcher, objective, count):
    configs = []
    for name in map(str, range(count)):
        configs.append(searcher.suggest(name))
        searcher.on_trial_complete(name, objective(configs[-1]))
    return configs


@pytest.mark.parametrize("spec", [BRANCHES, draw_layers])
def test_a_conditional_configuration_encodes_back(spec):
    space = Space(spec)
    for point in np.random.default_rng(0).random((50, len(space.axes))):
        config = space.decode(point)
        again = space.decode(space.encode(config))
        assert flatten_dict(again) == pytest.approx(flatten_dict(config))


@pytest.mark.parametrize("kind", [AHBASearch, CBOASearch])
def test_a_branch_is_searched_without_repeats_and_has_only_its_own_parameters(kind):
    def objective(config):
        cut = isinstance(config["model"], dict) and config["model"].get("cut")
        return {"loss": abs(cut["depth"] - 6) if cut else 9}

    models = [own["model"] for own in search(kind(BRANCHES, "loss", "min", 0), objective, 25)]
    assert {"kind": "tree", "cut": {"depth": 6}} in models
    assert len(set(map(str, models))) == 25
    assert all(own == "nothing" or len(own) == 2 for own in models)


def test_a_function_draws_as_from_an_optuna_trial():
    searcher = CBOASearch(draw_layers, "gain", "max", 0)
    configs = search(searcher, lambda config: {"gain": sum(config["width"].values())}, 30)
    assert all(len(own["width"]) == own["layers"] and own["fixed"] == 7 for own in configs)
    assert all(own["share"] <= own["most"] for own in configs)
    assert {width for own in configs for width in own["width"].values()} == {3, 7, 11}
    assert max(sum(own["width"].values()) for own in configs) == 33


def test_evaluated_rewards_guide_the_search_and_are_not_tried_again():
    xs = np.linspace(0, 10, 8)
    known = {"points_to_evaluate": [{"x": x} for x in xs], "evaluated_rewards": -abs(xs - 6.4)}
    searcher = AHBASearch(seed=0, **known)
    searcher.set_search_properties(None, "max", {"x": tune.uniform(0, 10)})
    assert searcher.suggest("a")["x"] == pytest.approx(6.4, abs=0.5)
    with pytest.raises(ValueError, match="one of evaluated_rewards for each"):
        AHBASearch(points_to_evaluate=[{"x": 1}], evaluated_rewards=[1, 2])


@pytest.mark.parametrize("kind", [AHBASearch, CBOASearch])
def test_several_objectives_spread_along_their_front(kind):
    def objective(config):
        x, waste = config["x"], (config["y"] - 0.3) ** 2 + (config["z"] - 0.6) ** 2
        return None if x > 0.97 else {"cost": x * x + waste, "gain": -1000 * ((1 - x) ** 2 + waste)}

    space = dict.fromkeys("xyz", tune.uniform(0, 1))
    configs = search(kind(space, ["cost", "gain"], ["min", "max"], 0), objective, 50)
    front = [own["x"] for own in configs if np.hypot(own["y"] - 0.3, own["z"] - 0.6) < 0.12]
    assert len(front) >= 20 and min(front) < 0.3 and max(front) > 0.7


@pytest.mark.ray
def test_a_tuner_takes_a_bare_number_a_function_and_several_objectives(tmp_path):
    def fit(objective, space=None, **settings):
        return tune.Tuner(
            objective,
            param_space=space,
            tune_config=tune.TuneConfig(
                num_samples=8, max_concurrent_trials=1, reuse_actors=True, **settings
            ),
            run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
        ).fit()

    with start_embedded_ray():
        bare = fit(lambda own: len(own["model"]), BRANCHES, mode="max", search_alg=AHBASearch())
        assert bare.get_best_result().config == {"model": "nothing"}
        searcher = CBOASearch(draw_layers, ["a", "b"], ["min", "max"])
        several = fit(lambda own: {"a": own["layers"], "b": own["share"]}, search_alg=searcher)
        assert (len(several), several.num_errors) == (8, 0)
