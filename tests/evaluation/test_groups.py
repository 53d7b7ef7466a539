import json
import shutil
from unittest.mock import Mock

import pytest

import mitoray
from tests.helpers import cli
from tests.synthetic import write_fields

MARKUP = "<img src=x onerror=document.title=1>&"


@pytest.fixture(scope="module")
def model(released_as_stored):
    return released_as_stored / "refereed"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grouped")
    write_fields(folder, range(20, 26), fields=2, side_px=256)
    rows = [f"case{case},{'lung' if case < 25 else MARKUP}" for case in range(20, 26)]
    (folder / "cases.csv").write_text("\n".join(["case,<b>tumour", *rows]))
    return folder


def test_a_group_scores_as_its_cases_alone_do(model, data, tmp_path):
    report = tmp_path / "report.html"
    whole = mitoray.evaluate(model, data, by="<b>tumour", report=report)
    rows = [(row.group, row.cases, row.images, row.resampled) for row in whole.groups]
    assert rows == [(MARKUP, 1, 2, "images"), ("lung", 5, 10, "cases")]
    shutil.copytree(data, tmp_path / "lung", ignore=shutil.ignore_patterns("case25"))
    alone = mitoray.evaluate(model, tmp_path / "lung", report=report)
    figures = {"tp", "fp", "fn", "f1", "average_precision", "intervals"}
    assert whole.groups[1].model_dump(include=figures) == alone.model_dump(include=figures)
    assert alone.tp > 0
    assert (alone.by, alone.groups) == (None, [])


@pytest.mark.slow
def test_the_text_the_json_and_the_report_agree(page, model, data, tmp_path):
    words = "evaluate", model, data, "--by", "<b>tumour", "--report", tmp_path / "report.html"
    result = json.loads(cli(*words, "--json").stdout)
    f1 = f"{result['groups'][1]['f1']:.3f}"
    assert f"\n  lung: F1 {f1}" in cli(*words).stdout.partition("\nBy <b>tumour")[2]
    page.goto((tmp_path / "report.html").as_uri())
    assert "By <b>tumour" in page.locator("h2").all_inner_texts()
    assert page.locator(".groups tbody th").all_inner_texts() == [MARKUP, "lung"]
    assert page.locator(".groups tbody tr").last.locator("td").nth(6).inner_text() == f1


def test_a_missing_column_is_found_before_any_image_is_scored(model, data, monkeypatch):
    monkeypatch.setattr("mitoray.api.evaluation.predict", predict := Mock())
    with pytest.raises(mitoray.MitorayError, match="has no column 'scanner'"):
        mitoray.evaluate(model, data, by="scanner")
    predict.assert_not_called()
