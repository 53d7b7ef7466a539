"""What a user can choose of a search: its space, its metric, its time and its parts."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from ray import tune
from ray.tune.schedulers import HyperBandScheduler
from ray.tune.search.optuna import OptunaSearch

import mitoray
from mitoray import MitorayError
from mitoray.cluster.connection import start_embedded_ray
from mitoray.training.config import DEFAULT_SPACE
from mitoray.training.variants import Avenue
from tests.helpers import TINY_BACKBONE, wait_for

pytestmark = pytest.mark.ray
DEPTH, GAMMA = "classifier.xgboost.max_depth", "classifier.xgboost.gamma"
BLIND = {"backbone.mpp": 1.1, "backbone.pool_um": [1000], "backbone.orientations": 1}
"""A backbone that sees mostly what lies around a cell."""


@pytest.fixture(scope="module", autouse=True)
def one_ray():
    with start_embedded_ray():
        yield


def test_a_file_sets_the_space_and_the_metric_and_tunes_own_parts_run_it(
    own_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    assert yaml.safe_load((own_run / "config.yaml").read_text())["search"]["space"] == DEFAULT_SPACE
    (file := tmp_path / "search.yaml").write_text(f"""
        search:
          metric: count_error
          space:
            {DEPTH}: {{randint: [7, 10]}}
            {GAMMA}: {{loguniform: [1e-1, 1e2]}}
            classifier.xgboost.max_bin: {{choice: [8, 64]}}
    """)
    parts = {"searcher": "optuna", "scheduler": "asha", "callbacks": ["tensorboard", "mlflow"]}
    status = mitoray.tune(own_run, config=file, trials=10, **parts)
    assert (status.state, status.trials, status.metric) == ("done", 11, "1 less the count's error")
    table = mitoray.trials(own_run)
    tuned = table[table.searcher == "optuna"]
    assert len(tuned) == 10 and set(tuned[DEPTH]) <= {7, 8, 9} and tuned[GAMMA].nunique() == 10
    assert set(tuned["classifier.xgboost.trees"]) == {120}
    assert set(tuned.state) == {"done", "stopped"}
    assert len({path.parent for path in own_run.glob("tune/*/xgboost-*/events.*")}) == 11
    client = mlflow.MlflowClient(f"sqlite:///{own_run}/mlflow.db")
    logged = client.search_runs([client.get_experiment_by_name("run").experiment_id])
    means = table.filter(like="fold_").mean(axis=1)
    assert sorted(own.data.metrics["score"] for own in logged) == pytest.approx(sorted(means))


def test_a_callers_own_searcher_scheduler_and_callback_plug_in(own_run):
    names = []

    class Note(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            names.append(str(trial))

    pausing = HyperBandScheduler(max_t=3, reduction_factor=3)
    parts = {"searcher": OptunaSearch(seed=0), "scheduler": pausing, "callbacks": [Note()]}
    status = mitoray.tune(
        own_run, trials=3, set={"search.space": {DEPTH: tune.randint(1, 9)}}, **parts
    )
    assert (status.trials, status.failed_trials) == (4, 0)
    assert sorted(names) == ["xgboost-2", "xgboost-3", "xgboost-4"]
    with pytest.raises(MitorayError, match="says nothing of fields"):
        mitoray.tune(own_run, metric="balanced_accuracy")


def test_a_timed_search_tells_its_state_and_packs_when_it_is_stopped(own_run):
    with ThreadPoolExecutor(1) as pool:

        def watch():
            try:
                wait_for(lambda: mitoray.status(own_run).trials > 22)  # past the usual number
                return mitoray.status(own_run)
            finally:
                mitoray.stop(own_run)

        watching, started = pool.submit(watch), time.monotonic()
        ended = mitoray.tune(own_run, minutes=10)
    during = watching.result()
    assert (during.state, during.trials_planned) == ("running", None)
    assert 0 < during.seconds_left < 600 and time.monotonic() - started < 550
    assert (ended.state, ended.trials_planned, ended.seconds_left) == ("done", ended.trials, None)
    with pytest.raises(MitorayError, match="no command is at work"):
        mitoray.stop(own_run)
    assert mitoray.tune(own_run, minutes=1e-6).trials == ended.trials


def test_a_search_of_stages_shares_them_and_takes_a_clearly_better_backbone(
    patches, unseen_patches, tmp_path
):
    options = {"out": tmp_path / "run", "test": unseen_patches, "classifier": "xgboost"}
    blind = mitoray.train(patches, set=TINY_BACKBONE | BLIND, searcher="none", **options)
    shutil.copytree(tmp_path / "run", tmp_path / "again")
    views = [
        {"mpp": 0.25, "pool_um": [8]},
        {"mpp": 1.1, "pool_um": [1000]},
        {"name": "no_such_net"},
    ]
    space = {"backbone": {"choice": views}, DEPTH: {"randint": [1, 3]}}
    tuned = mitoray.tune(blind.run, trials=8, set={"search.space": space})
    table = mitoray.trials(blind.run)
    assert list(table.number) == list(range(1, 10))
    assert table.error.dropna().str.contains("no_such_net").tolist() == [True]
    assert set(table[table.searcher == "ahba"]["backbone.mpp"]) == {0.25}
    assert len(list(blind.run.glob("backbone/*"))) == 2
    assert mitoray.load(blind.run).manifest.networks.backbone.config.mpp == 0.25
    assert tuned.quality.auc == mitoray.evaluate(blind.run, unseen_patches).auc

    repeated = mitoray.train(patches, set=TINY_BACKBONE | BLIND, searcher="none", **options)
    assert (repeated.model, repeated.trials) == (tuned.model, 9)
    assert mitoray.tune(blind.run, searcher="none").model == tuned.model
    assert mitoray.rollback(blind.run).model == blind.model

    settings = TINY_BACKBONE | BLIND | {"search.space.backbone": {"choice": views[:2]}}
    trained = mitoray.train(patches, set=settings, **options | {"out": tmp_path / "again"})
    assert (trained.state, trained.trials) == ("done", 2)
    assert mitoray.load(trained.run).manifest.networks.backbone.config.mpp == 0.25


def test_time_goes_where_a_second_gains_most():
    scores = np.random.default_rng(0).normal(size=8)
    slow, quick = Avenue(list(0.1 * scores), [60]), Avenue(list(0.005 * scores), [1])
    assert quick.worth > slow.worth
    assert Avenue(list(0.005 * np.tile(scores, 8)), [1]).worth < slow.worth < Avenue().worth
