"""The shipped model, on the demo's real tissue."""

import shutil

import pytest

import mitoray
from mitoray.api.demo import TISSUE
from mitoray.inference.bundle import open_bundle


def test_it_is_small_and_a_path_of_its_name_comes_first(run, tmp_path, monkeypatch):
    shipped = open_bundle("pretrained")
    assert sum(path.stat().st_size for path in shipped.folder.iterdir()) <= 25e6
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "bundle", "pretrained")
    assert mitoray.load("pretrained").model_id == mitoray.load(run).model_id


@pytest.mark.slow
def test_it_finds_the_mitoses_of_a_real_case_and_another_threshold_is_another_model(tmp_path):
    usual, strict = (
        mitoray.evaluate("pretrained", TISSUE, threshold=own, report=tmp_path / "report.html")
        for own in (None, 0.9)
    )
    assert usual.f1 >= 0.7 and usual.average_precision >= 0.75 and usual.candidate_recall >= 0.93
    assert strict.tp + strict.fp < usual.tp + usual.fp and strict.model != usual.model


@pytest.mark.slow
def test_calibrating_it_keeps_the_atypical_head(tmp_path):
    result = mitoray.calibrate("pretrained", TISSUE, out=tmp_path / "model")
    assert abs(result.count_after.ratio - 1) < 0.25 < result.count_before.ratio - 1
    assert result.after > 0.65
    found = mitoray.load(result.out).detect(TISSUE / "094/x500_y4000.jpg", 0.23)
    assert found.count and all(0 <= cell.atypical <= 1 for cell in found.detections)
