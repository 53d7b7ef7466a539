import json
import shutil

import pytest

import mitoray
from mitoray import MitorayError
from mitoray.api.cross_validation import CrossValidation
from mitoray.cli import text
from mitoray.training.run import Run
from tests.helpers import TINY_BACKBONE, cli, set_flags

pytestmark = pytest.mark.slow
UNTUNED = TINY_BACKBONE | {"search.name": "none", "classifier.name": "xgboost"}
UNTUNED["backbone.orientations"] = 1


def test_each_case_is_scored_once_by_a_model_that_never_saw_it(patches, tmp_path):
    result = mitoray.crossval(patches, out=tmp_path, folds=2, set=UNTUNED)
    records = [Run(fold.run).record() for fold in result.folds]
    held_out = sorted(case for record in records for case in record.test.cases)
    assert held_out == [row.case for row in result.cases] and len(held_out) == 6
    assert all(len({*r.training.cases} - {*r.test.cases}) == 3 for r in records)
    assert [(row.tp, row.fp) for row in result.groups] == [
        (r.quality.tp, r.quality.fp) for r in records
    ]
    assert result.tp == sum(row.tp for row in result.groups) and result.seen_in_training == 0
    assert result.auc > 0.8 and "cross-validation" in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.glob("features/*/*"))) == result.images


def test_one_lab_is_left_out_at_a_time(patches, tmp_path):
    data = shutil.copytree(patches, tmp_path / "data")
    cases = [row.case for row in mitoray.inspect(data).by_case]
    rows = [f"{case},{'Utrecht' if n < 2 else 'Berlin'}" for n, case in enumerate(cases)]
    (data / "cases.csv").write_text("\n".join(["case,lab", *rows]))
    result = mitoray.crossval(data, out=tmp_path / "out", by="lab", set=UNTUNED)
    assert [(row.group, row.cases) for row in result.groups] == [("Berlin", 4), ("Utrecht", 2)]
    assert list(Run(result.folds[0].run).record().training.cases) == cases[:2]


def test_the_papers_split_gives_their_table_for_both_parts(patches, tmp_path):
    words = ["crossval", patches, "--out", tmp_path, "--split", "70:30", *set_flags(UNTUNED)]
    result = json.loads(cli(*words, "--json").stdout)
    assert "The training part" in text.cross_validation(CrossValidation(**result))
    assert len(result["cases"]) == 2
    assert result["papers"]["test"]["positive"]["accuracy"] == pytest.approx(100 * result["recall"])
    assert result["papers"]["training"]["average"]["accuracy"] > 90
    assert "the training part" in (tmp_path / "training-report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"folds": 1}, "2 or more"),
        ({"split": "75:25"}, "whole tens"),
        ({"split": "60:40", "folds": 3}, "Give one of them"),
        ({"by": "lab"}, "cases.csv"),
    ],
)
def test_what_cannot_divide_the_data_is_refused_before_any_work(patches, tmp_path, options, cause):
    with pytest.raises(MitorayError, match=cause):
        mitoray.crossval(patches, out=tmp_path / "out", set=UNTUNED, **options)
    assert not (tmp_path / "out").exists()
