from collections import Counter

import pytest

import mitoray
from mitoray.evaluation.counts import ImageRow, compare_counts
from mitoray.inference.grading import ErrorRates


def test_the_rows_of_images_and_cells_add_up_to_the_totals(run, unseen, tmp_path):
    result = mitoray.evaluate(run, unseen, threshold=0.999, report=tmp_path / "report.html")
    expected = Counter({"hit": result.tp, "miss": result.fn, "false alarm": result.fp})
    assert Counter(row.outcome for row in result.detections) == +expected
    counted, true = (sum(getattr(row, n) for row in result.by_image) for n in ("count", "truth"))
    assert result.count_ratio == pytest.approx(counted / true)
    assert (len(result.by_image), result.mpp, result.score_agreement) == (6, [0.25], None)


def test_errors_of_cases_do_not_cancel_and_only_large_cases_have_scores():
    def row(case, truth, count, area):
        return ImageRow(image="", case=case, mpp=1, truth=truth, count=count, tp=0, tissue_mm2=area)

    rows = [row("a", 4, 6, 1), row("a", 2, 4, 1), row("b", 30, 26, 2), row("c", 4, 4, 0.5)]
    compared = compare_counts(rows)
    assert compared["count_error"] == 8 / 40
    assert dict(compared["score_agreement"]) == {"cases": 2, "agreeing": 1}


def test_false_alarms_in_busy_fields_are_put_down_to_their_mitoses():
    rates = ErrorRates(false_per_mm2=1).refit(hits=74, false_alarms=27, mitoses=98, area_mm2=2)
    assert (rates.recall, rates.false_per_mm2) == (0.75, 1)
    assert rates.false_per_mitosis == pytest.approx(25 / 98, abs=1e-4)
