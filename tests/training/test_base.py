"""Training from a base model. A small one, trained on generated tissue, serves as the base."""

import csv
import shutil
from unittest.mock import patch

import numpy as np
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.evaluation.metrics import Outcome, Ranking, match_outcome
from mitoray.evaluation.objectives import Metric
from mitoray.inference.bundle import open_bundle, write_bundle
from mitoray.training import network_stages
from mitoray.training.base import keep_unseen, measure_gain
from mitoray.training.config import read_config_file
from mitoray.training.flow import list_stages
from mitoray.training.plan import make_plan
from tests.helpers import OWN_LOGIT, QUICK, TINY_BACKBONE, edit_bundle, sample, write_patches
from tests.synthetic import write_fields


@pytest.fixture(scope="module")
def base(fields, tmp_path_factory):
    """Its head tells mitoses, as "atypical", from look-alikes."""
    folder = tmp_path_factory.mktemp("base")
    heads = {"heads.atypical.classes": ["look-alike", "mitosis"]}
    mitoray.train(fields, out=folder / "run", set=QUICK | OWN_LOGIT | heads)
    bundle = edit_bundle(folder / "run", {"heads.atypical.classes": ["normal", "atypical"]})
    return write_bundle(folder / "model", bundle.manifest, bundle.contents).folder


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    write_fields(folder, range(11, 16), fields=2, side_px=384)
    return folder


def list_stage_names(*folders, **settings):
    plan = make_plan({"data": [{"path": path} for path in folders]} | settings)
    return [stage.name for stage in list_stages(plan)]


def test_by_default_no_network_trains_on_a_few_fields(fields, patches):
    assert list_stage_names(fields) == list_stage_names(patches) == ["base", "features", "search"]


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({"from": "none"}, ["segmenter", "backbone"]),
        ({"preset": "ahbatl"}, ["segmenter", "backbone"]),
        ({"backbone.name": "resnet50.a1_in1k"}, ["base", "backbone"]),
        ({"finetune.epochs": 2}, ["base", "backbone"]),
        ({"segmenter.name": "unet"}, ["base", "segmenter"]),
        ({"segmenter.steps": 500}, ["base", "segmenter"]),
        ({"backbone.orientations": 1}, ["base"]),
    ],
)
def test_a_network_that_the_settings_describe_is_trained(fields, settings, first):
    assert list_stage_names(fields, **settings) == [*first, "features", "search"]


def test_enough_held_out_mitoses_bring_an_attempt_to_adapt(fields, monkeypatch):
    monkeypatch.setattr("mitoray.training.plan.FEWEST_TO_ADAPT", 3)
    assert list_stage_names(fields)[:3] == ["base", "segmenter", "backbone"]


def test_data_that_no_stage_will_use_is_named(fields, tmp_path):
    extra = write_patches(tmp_path, [0], ["mitosis"])
    plan = make_plan({"data": [{"path": fields}, {"path": extra}]})
    assert plan.list_notes()[0].startswith("6 patches or images of tissue went unused")


def test_a_run_of_the_last_release_goes_on_without_a_base(released, fields):
    for _ in range(2):
        with patch("mitoray.api.runs.train_run") as train_run:
            mitoray.train(fields, out=released / "run")
        assert train_run.call_args.args[1].config.base == "none"
        mitoray.rollback(released / "run", open_bundle(released / "run").manifest.model_id)


def test_a_referees_settings_become_the_backbones_or_are_refused_by_name(released, fields):
    values = read_config_file(released / "refereed/config.yaml")
    assert (values["from"], values["backbone"]["name"]) == ("none", "test_resnet")
    assert values["finetune"]["steps"] > 0
    with pytest.raises(MitorayError, match=r"Write finetune.steps for referee.steps"):
        mitoray.train(fields, out=released / "new", set={"referee.steps": 9})


def test_only_a_gain_that_most_images_share_is_clear():
    def rank(good_images):
        scores = (np.array([1.0, 0]) if i < good_images else np.array([0.0, 1]) for i in range(20))
        return Ranking([Outcome(sample(), None, own, np.array([0, -1]), 1) for own in scores])

    assert [
        measure_gain(rank(10), rank(good), Metric("average_precision"))[1] for good in (20, 10, 5)
    ] == [True, False, False]


def test_the_base_is_judged_on_images_that_it_has_not_trained_on():
    base = open_bundle("pretrained")
    known = base.manifest.origin.cases[0]

    def score(case, count):
        cells = [sample(case=case, mitoses=[(5, 5)] * own, patch=True) for own in (0, 1)] * count
        return [match_outcome(cell, cell.points_um, np.ones(1)) for cell in cells]

    assert len(keep_unseen(score(known, 30) + score("new", 20), base)) == 40
    assert len(keep_unseen(score(known, 30) + score("new", 19), base)) == 98


@pytest.mark.slow
def test_a_run_keeps_the_bases_networks_and_head_and_outlives_it(base, lab, fields, tmp_path):
    copy, out = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    status = mitoray.train(lab, base=copy, out=out, searcher="none")
    own, theirs = open_bundle(out).manifest, open_bundle(base).manifest
    assert (own.networks, own.heads) == (theirs.networks, theirs.heads)
    assert mitoray.train(config=out / "config.yaml", out=out).model == status.model
    assert mitoray.evaluate(out, fields).seen_in_training == 12
    shutil.rmtree(copy)
    assert mitoray.tune(out, classifier="dbn", searcher="none").trials == 2


@pytest.mark.slow
def test_a_classifier_that_does_worse_than_the_base_is_not_handed_back(
    base, lab, unseen, tmp_path, monkeypatch
):
    def load_noise(kind, model, threads):
        return lambda features: 50 * np.random.default_rng(0).normal(size=len(features))

    monkeypatch.setattr("mitoray.training.trials.load_scorer", load_noise)
    status = mitoray.train(lab, base=base, test=unseen, out=tmp_path, searcher="none")
    assert "The base model stands" in status.notes[0]
    expected = mitoray.evaluate(base, unseen, report=tmp_path / "base.html")
    assert status.quality.average_precision == pytest.approx(expected.average_precision)
    assert mitoray.tune(tmp_path, searcher="none").model == status.model


@pytest.mark.slow
def test_adapting_stays_only_if_it_gains_and_leaves_the_head_its_backbone(
    base, lab, field, tmp_path, monkeypatch
):
    def adapt(name, rate):
        settings = {"finetune.steps": 20, "finetune.learning_rate": rate, "finetune.batch_size": 8}
        status = mitoray.train(lab, base=base, out=tmp_path / name, set=settings, searcher="none")
        return status.notes[0], open_bundle(status.run).manifest

    before = open_bundle(base).manifest.networks.backbone
    note, manifest = adapt("harmed", 1.0)
    assert "no clear gain" in note and manifest.networks.backbone == before

    monkeypatch.setattr(network_stages, "measure_gain", lambda *_: (0.1, True))
    monkeypatch.setattr("mitoray.training.selection.choose_fallback", lambda *_: None)
    _, manifest = adapt("kept", 1e-3)
    assert manifest.networks.backbone != before == manifest.heads["atypical"].backbone
    old, new = (
        {(d.x, d.y): d.atypical for d in mitoray.load(model).detect(field, 0.25).detections}
        for model in (base, tmp_path / "kept")
    )
    shared = old.keys() & new.keys()
    assert shared and [old[at] for at in shared] == pytest.approx(
        [new[at] for at in shared], abs=2e-4
    )


@pytest.mark.slow
def test_a_labs_patch_model_takes_the_place_of_the_atypical_head(base, run, field, tmp_path):
    data = write_patches(tmp_path / "patches", range(4), classes=("normal", "atypical"))
    with (data / "dataset.yaml").open("a") as file:
        file.write("positive: [atypical]\nnegative: [normal]\n")
    assert mitoray.evaluate(base, data, report=tmp_path / "r.html").auc < 0.3  # the reverse of its
    own = mitoray.train(data, out=tmp_path / "own", set=TINY_BACKBONE, searcher="none").run

    before = mitoray.detect(base, field, out=tmp_path / "a").results[field]
    after = mitoray.detect(base, field, out=tmp_path / "b", atypical=own).results[field]
    assert before.count == after.count and before.model != after.model
    assert before.atypical_count > after.atypical_count
    with pytest.raises(MitorayError, match="is no model of atypical patches"):
        mitoray.load(base, atypical=run)


@pytest.mark.slow
def test_atypical_mitoses_reach_every_file_and_come_back_from_qupath(base, field, tmp_path):
    result = mitoray.detect(base, field, out=tmp_path / "out").results[field]
    files = {
        kind: (tmp_path / "out" / f"{field.stem}.{kind}").read_text() for kind in ("csv", "geojson")
    }
    first = result.detections[0]
    assert files["csv"].splitlines()[:2] == [
        "x,y,probability,atypical",
        f"{first.x},{first.y},{first.probability},{first.atypical}",
    ]
    assert files["geojson"].count('"mitosis: atypical"') == result.atypical_count > 0
    (row,) = csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())
    assert row["atypical_count"] == str(result.atypical_count)

    exported = (
        files["geojson"].replace('"Feature",', '"Feature", "id": "a",').replace("mitoray", "x")
    )
    (tmp_path / "data").mkdir()
    shutil.copy(field, tmp_path / "data")
    (tmp_path / "data" / f"{field.stem}.geojson").write_text(exported)
    data = read_folders(tmp_path / "data", 0.25)
    assert (data.positive, len(data.samples[0].positives_um)) == (("mitosis",), result.count)
