import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from mitoray.cluster.embedded import embedded_ray
from mitoray.search import AHBASearch, CBOASearch, SwarmSearch
from mitoray.search.settings import SWARMS
from mitoray.search.space import Space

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


@pytest.mark.parametrize("domain", [tune.randn(), tune.grid_search([1, 2])])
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


def test_they_work_in_anyones_tuner(tmp_path):
    def objective(config):
        return {"gain": -abs(config["x"] - 7) - config["fixed"]}

    with embedded_ray():
        for kind in AHBASearch, CBOASearch:
            searcher = kind(metric="gain", mode="max", seed=0, points_to_evaluate=[{"x": 1.0}])
            results = tune.Tuner(
                objective,
                param_space={"x": tune.uniform(0, 10), "fixed": 0},
                tune_config=tune.TuneConfig(
                    search_alg=searcher, num_samples=30, max_concurrent_trials=1, reuse_actors=True
                ),
                run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
            ).fit()
            assert (len(results), results[0].config["x"]) == (30, 1)
            assert results.get_best_result("gain", "max").config["x"] == pytest.approx(7, abs=0.3)
