import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from mitoray.cluster.connection import start_embedded_ray
from mitoray.search import AHBASearch, CBOASearch, SwarmSearch
from mitoray.search.adapter import Space, domain_of
from mitoray.training.config import SWARMS

SPACE = {
    "rate": tune.loguniform(1e-4, 1),
    "net": {"depth": tune.randint(1, 4), "width": tune.qrandint(8, 64, 8), "fixed": 7},
    "drop": tune.quniform(0, 0.5, 0.1),
    "kind": tune.choice(["a", "b"]),
}


@given(st.lists(st.floats(0, 1), min_size=5, max_size=5))
def test_any_point_is_a_valid_configuration_that_encodes_back(point):
    space = Space(SPACE)
    config = space.decode(point)
    assert 1e-4 <= config["rate"] <= 1
    assert config["net"]["depth"] in (1, 2, 3)
    assert config["net"]["width"] in range(8, 65, 8)
    assert round(config["drop"], 9) in (0, 0.1, 0.2, 0.3, 0.4, 0.5)
    again = space.decode(space.encode(config))
    assert again == config | {"rate": pytest.approx(config["rate"])}


@pytest.mark.parametrize(
    "domain", [tune.randn(), tune.grid_search([1, 2]), tune.choice([{"y": tune.uniform(0, 1)}])]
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
