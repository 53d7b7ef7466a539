"""Runs and bundles that mitoray 0.3.0 wrote, of which one has a second stage."""

import json
import shutil

import pytest

import mitoray
from mitoray.cluster.workers import Workers
from mitoray.training.ensembles import Blend
from mitoray.training.run import Run
from mitoray.training.selection import ModelSelection, SearchStage
from mitoray.training.stages import Context
from mitoray.training.trials import Objective

pytestmark = pytest.mark.parametrize("name", ["run", "refereed"])


def read_all(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def point_at_its_images(run):
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record.replace("/tmp/project", run.parent.as_posix()))


def test_it_opens_whole_detects_alike_and_is_not_touched(released, name):
    run, before = released / name, read_all(released / name)
    status = mitoray.status(run)
    assert (all(status.stages.values()), status.quality.images) == (True, 2)
    assert status.trials == 4 and "0.3.0 measured" in status.quality.notes[-1]
    found = mitoray.load(run).detect(released / "unseen/case07/case07_0.png", 0.25)
    expected = json.loads((released / "found.json").read_bytes())[name]["detections"]
    assert [(cell.x, cell.y, cell.probability) for cell in found.detections] == [
        pytest.approx((cell["x"], cell["y"], cell["probability"]), abs=0.11) for cell in expected
    ]
    assert [(row.model, row.current) for row in mitoray.models(run)] == [(status.model, True)]
    assert read_all(run) == before


def test_tune_goes_on_from_its_features_and_trials_without_its_images(released, name, monkeypatch):
    monkeypatch.setattr(Blend, "beats", lambda *_: False)
    run, before = released / name, mitoray.status(released / name)
    report = before.report.read_text()
    after = mitoray.tune(run, searcher="none")
    assert (after, after.report.read_text()) == (before, report)
    assert not list(run.glob("config-edited-*"))
    context = Context(Run(run), record := Run(run).record(), Workers(None))
    inputs = context.read_outputs(SearchStage.inputs)
    selection = ModelSelection(inputs, context, record.config)
    stored = selection.journal.trials[0]
    old_scores = [
        selection.table.score_fold(selection.journal.read_logits(stored), fold)
        for fold in selection.table.folds
    ]
    assert old_scores == pytest.approx(stored.fold_scores)
    again = Objective(selection.table).run_trial(stored.classifier, stored.parameters)
    assert again.fold_scores == pytest.approx(stored.fold_scores, abs=0.1)


def test_a_better_model_replaces_its_bundle_which_can_come_back(released, name, monkeypatch):
    run, before = released / name, mitoray.status(released / name)
    point_at_its_images(run)
    monkeypatch.setattr(Blend, "beats", lambda *_: True)
    after = mitoray.tune(run, searcher="none", classifier="dbn")
    assert after.trials == before.trials + 1
    assert mitoray.evaluate(run, released / "unseen").tp == after.quality.tp > 0
    assert "Segmenter" in after.report.read_text()
    assert [row.command for row in mitoray.models(run)] == [None, "tune"]
    assert mitoray.rollback(run).quality == before.quality


def test_deleted_features_are_computed_again(released, name):
    point_at_its_images(released / name)
    shutil.rmtree(released / name / "features")
    status = mitoray.tune(released / name, searcher="none")
    assert (status.trials, status.quality.images) == (1, 2)
