import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.evaluation.metrics import Outcome, calibration_error, choose_threshold, count_metrics
from mitoray.evaluation.scores import Scores
from mitoray.geometry import nearest_distance
from mitoray.inference.bundle import open_bundle, write_bundle
from mitoray.inference.candidates import Cells
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.quality import QualityLimits
from mitoray.numerics import sigmoid
from mitoray.training import calibration
from tests.helpers import cli, edit_bundle, sample, write_slide
from tests.synthetic import write_fields


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    write_fields(folder, range(30, 35), fields=1, side_px=384)
    return folder


@pytest.fixture(scope="module")
def timid(run, tmp_path_factory):
    """The model as it would score in a lab whose mitoses look faint to it."""
    bundle = edit_bundle(
        run, {"ensemble.intercept": open_bundle(run).manifest.ensemble.intercept - 12}
    )
    return write_bundle(tmp_path_factory.mktemp("timid"), bundle.manifest, bundle.contents).folder


def as_reviewed(sheet, target, classes):
    """What QuPath exports once each class has been replaced."""
    features = json.loads(sheet.read_text())["features"]
    for index, feature in enumerate(features):
        kind = feature["properties"]["classification"]
        feature["id"], kind["name"] = str(index), classes.get(kind["name"], kind["name"])
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(features))


def test_calibration_recovers_the_count_on_other_fields(timid, lab, unseen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = json.loads(cli("calibrate", timid, lab, "--out", "new", "--json").stdout)
    assert (result["folds"], result["folds_by"]) == (5, "case")
    assert result["after"] > result["before"] + 0.15
    assert mitoray.evaluate("new", unseen).f1 > mitoray.evaluate(timid, unseen).f1 + 0.15
    assert result["count_before"]["ratio"] < 0.75 < result["count_after"]["ratio"] < 1.25
    assert mitoray.evaluate("new", lab).seen_in_training == 5


def test_an_unbiased_count_is_worth_a_little_f1():
    def weigh(tp, fp, fn):
        values = {name: float(value) for name, value in count_metrics(tp, fn, fp, 0).items()}
        scores = Scores(images=10, tp=tp, fp=fp, fn=fn, intervals={}, **values)
        return scores.f1, calibration.weigh_option(scores, "f1")

    timid, even = weigh(75, 6, 58), weigh(91, 42, 42)
    assert timid[0] > even[0] and timid[1] < even[1]


def test_a_refit_that_would_be_worse_leaves_the_model_as_it_was(run, lab, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "choose_threshold", lambda *_: 1 - 1e-12)
    result = mitoray.calibrate(run, lab, out=tmp_path / "new")
    assert (result.refitted, result.after) == ("nothing", result.before)
    assert result.before == pytest.approx(mitoray.evaluate(run, lab, report=tmp_path / "r.html").f1)
    old, new = (open_bundle(model).manifest for model in (run, result.out))
    assert (new.ensemble, new.threshold) == (old.ensemble, old.threshold)


def test_calibration_overwrites_no_model_and_measures_on_nothing_seen(
    own_run, lab, fields, tmp_path
):
    for data, out, cause in [
        (lab, own_run / "bundle", "is not empty"),
        (fields, tmp_path / "new", "has seen 12"),
        (lab / "case30", tmp_path / "new", "too little"),
    ]:
        with pytest.raises(MitorayError, match=cause):
            mitoray.calibrate(own_run, data, out=out, mpp=0.25)


def test_a_calibration_may_be_repeated_but_replaces_no_other(timid, run, lab, unseen, tmp_path):
    first = mitoray.calibrate(timid, lab, out=tmp_path)
    assert mitoray.calibrate(timid, lab, out=tmp_path) == first
    for model, data in (timid, unseen), (run, lab):
        with pytest.raises(MitorayError, match="is not empty"):
            mitoray.calibrate(model, data, out=tmp_path)
    assert mitoray.load(tmp_path).model_id == first.model


@given(st.integers(0, 99), st.floats(-3, 3))
def test_a_refit_undoes_a_shift_of_the_logits(run, seed, shift):
    rng = np.random.default_rng(seed)
    logits, points = rng.normal(-2, 2.5, 2000), np.c_[20.0 * np.arange(2000), np.zeros(2000)]
    field = sample(mitoses=points[rng.random(2000) < sigmoid(logits)])
    cells = Cells(points, {"segmenter": logits}, features=np.empty((2000, 0)))
    alone = {"members": [], "network_weights.segmenter": 1, "slope": 1, "intercept": shift}
    shifted = Pipeline(edit_bundle(run, {"ensemble": alone}))
    lab = calibration.LabImages([field], [cells], [None], -9, QualityLimits())
    refitted = calibration.refit(shifted, lab, [0], None).manifest.ensemble
    assert refitted.intercept == pytest.approx(0, abs=0.35)


def test_calibrated_probabilities_show_no_gap_and_give_the_best_threshold():
    rng = np.random.default_rng(0)
    chances = rng.beta(0.4, 1.2, 20_000)
    hits = rng.random(len(chances)) < chances
    honest, boastful = ([Outcome(None, None, c, hits - 1, 0)] for c in (chances, np.sqrt(chances)))
    assert calibration_error(honest) < 0.02 < 0.15 < calibration_error(boastful)

    def f1(cut):
        return 2 * hits[chances >= cut].sum() / (hits.sum() + (chances >= cut).sum())

    assert f1(choose_threshold(chances, hits.sum(), "f1")) > max(map(f1, np.linspace(0, 1))) - 0.005


def test_another_stain_or_a_wrong_resolution_is_told_and_its_own_kind_is_not(run, unseen, field):
    model, pixels = mitoray.load(run), np.asarray(Pillow.open(field))
    assert not any(model.detect(path, 0.25).unfamiliar for path in unseen.glob("*/*.png"))
    assert not model.detect(np.tile(pixels, (3, 3, 1)), 0.25).unfamiliar
    brown = model.detect(pixels[..., [0, 2, 1]] // np.uint8([1, 2, 2]), 0.25)
    assert brown.unfamiliar and "colours" in brown.notes[0] and "calibrate" in brown.notes[0]
    assert "too large" in model.detect(np.tile(pixels, (2, 2, 1)), 0.5).notes[0]


def test_missing_labels_are_found_and_once_confirmed_are_trained_on(run, unseen, tmp_path):
    data = shutil.copytree(unseen, tmp_path / "data")
    whole, table = read_folders(data, None).samples[0], data / "case07/case07_0.csv"
    table.write_text(
        "".join(row for row in table.read_text().splitlines(True) if "mitosis" not in row)
    )
    sheets = mitoray.review(run, data, out=tmp_path / "out", annotated=True, count=1).results
    assert list(sheets) == [whole.path]
    target = data / "reviewed/case07/case07_0.geojson"
    as_reviewed(sheets[whole.path].file, target, {})
    with pytest.raises(MitorayError, match="'unmarked' is unknown"):
        mitoray.inspect(data)
    as_reviewed(sheets[whole.path].file, target, {"unmarked": "mitosis"})
    mended = read_folders(data, None).samples[0]
    assert nearest_distance(mended.positives_um, whole.positives_um) == pytest.approx([0], abs=5)
    assert mended.negatives_um.tolist() == whole.negatives_um.tolist()
    with pytest.raises(MitorayError, match="could hold corrections"):
        mitoray.review(run, out=tmp_path / "out")


def test_doubtful_cells_of_a_slide_come_with_the_regions_to_check(timid, field, tmp_path):
    pixels = np.tile(np.asarray(Pillow.open(field)), (4, 4, 1))
    slide = write_slide(tmp_path / "data/a.svs", pixels, mpp=0.3)
    (sheet,) = mitoray.review(timid, slide, out=tmp_path / "out", count=2).results.values()
    shutil.copy(sheet.file, slide.with_suffix(".geojson"))
    with pytest.raises(MitorayError, match="model's detections"):
        mitoray.inspect(slide.parent)
    as_reviewed(sheet.file, slide.with_suffix(".geojson"), {"doubtful": "look-alike"})
    summary = mitoray.inspect(slide.parent)
    assert summary.lookalikes == sheet.questions == 2
    assert 0.01 <= summary.area_mm2 <= 0.0801
