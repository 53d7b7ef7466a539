"""A run keeps every model that it has had."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.training.ensembles import is_clear_gain
from tests.helpers import cli


def retrain(run, **options):
    return mitoray.train(config=run / "config.yaml", out=run, searcher="none", **options)


def own_files(run):
    paths = [
        *run.glob("bundle/*"),
        *(run / name for name in ("run.json", "config.yaml", "report.html")),
    ]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.slow
def test_a_replaced_model_is_listed_usable_and_comes_back_whole(own_run, field, caplog):
    first, files = mitoray.status(own_run), own_files(own_run)
    found = mitoray.load(own_run).detect(field, 0.25)
    second = retrain(own_run, classifier="dbn")
    assert f"earlier model, {first.model}, is kept. On the held-out" in caplog.text
    old, new = mitoray.models(own_run)
    assert (old.model, old.current, old.quality) == (first.model, False, first.quality)
    assert (new.model, new.current, new.classifiers) == (second.model, True, ["dbn"])
    assert mitoray.load(old.folder).detect(field, 0.25) == found
    assert f"* {second.model}" in cli("models", own_run).stdout
    assert cli("rollback", own_run).returncode == 0
    status = mitoray.status(own_run)
    assert (own_files(own_run), status.model, status.quality) == (files, first.model, first.quality)
    with pytest.raises(MitorayError, match="no earlier model"):
        mitoray.rollback(own_run)
    with pytest.raises(MitorayError, match="0 models named"):
        mitoray.rollback(own_run, "../bundle")
    assert mitoray.rollback(own_run, second.model[:6]) == second
    assert len(json.loads(cli("models", own_run, "--json").stdout)) == 2


def test_a_damaged_model_does_not_replace_a_whole_one(own_run):
    second = retrain(own_run, classifier="dbn")
    next(mitoray.models(own_run)[0].folder.glob("xgboost-*")).unlink()
    with pytest.raises(MitorayError, match="missing or damaged"):
        mitoray.rollback(own_run)
    assert mitoray.status(own_run) == second


def test_an_unfinished_training_leaves_the_finished_run_as_it_was(own_run, monkeypatch):
    before, files = mitoray.status(own_run), own_files(own_run)
    segmenter = {path: path.stat().st_mtime_ns for path in own_run.glob("segmenter/*/*")}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "mitoray.inference.extractor.Extractor._run_backbone",
            Mock(side_effect=KeyboardInterrupt),
        )
        retrain(own_run, set={"backbone.orientations": 2})
    status = mitoray.status(own_run)
    assert (own_files(own_run), status.model, status.quality) == (
        files,
        before.model,
        before.quality,
    )
    assert [name for name, done in status.stages.items() if done] == ["segmenter", "backbone"]
    assert "has not finished" in status.notes[-1]
    assert mitoray.tune(own_run, searcher="none").model == before.model
    assert all(retrain(own_run, set={"backbone.orientations": 2}).stages.values())
    assert {path: path.stat().st_mtime_ns for path in segmenter} == segmenter


def test_an_edited_configuration_is_set_aside_not_lost(own_run, fields):
    path = own_run / "config.yaml"
    path.write_text(mine := "# Why I chose this\n" + path.read_text())
    mitoray.tune(own_run, searcher="none")
    assert path.read_text() == mine
    retrain(own_run, classifier="dbn")
    assert [kept.read_text() for kept in own_run.glob("config-edited-*.yaml")] == [mine]


@pytest.mark.parametrize(
    ("gains", "clear"),
    [
        ([0.0002] * 3, False),
        ([0.1, -0.08, 0.01], False),
        ([0.02, 0.01, 0.015], True),
        ([0.01], True),
    ],
)
def test_only_a_gain_beyond_the_folds_noise_counts(gains, clear):
    assert is_clear_gain(np.array(gains)) == clear
