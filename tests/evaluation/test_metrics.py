import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from mitoray.evaluation.metrics import Ranking, match_outcome, papers_table
from mitoray.evaluation.scores import Scores, compute_figures
from mitoray.geometry import as_points
from tests.helpers import sample


@pytest.mark.parametrize(
    ("counts", "printed"),
    [
        ((39, 5, 4, 42), (89.97, 90.03, 89.99, 80.00, 89.99)),
        ((29, 2, 0, 29), (96.77, 96.77, 96.67, 93.55, 96.72)),
        ((42, 8, 0, 55), (92.00, 93.65, 92.26, 85.63, 92.54)),
        ((22, 3, 1, 19), (91.50, 91.01, 91.07, 82.51, 91.16)),
        ((43, 1, 3, 43), (95.60, 95.60, 95.56, 91.21, 95.58)),
        ((30, 1, 0, 29), (98.39, 98.33, 98.33, 96.72, 98.35)),
        ((47, 7, 3, 48), (90.58, 90.64, 90.48, 81.21, 90.54)),
        ((21, 0, 1, 23), (97.92, 97.73, 97.77, 95.64, 97.80)),
    ],
)
def test_the_papers_tables(counts, printed):
    assert list(papers_table(*counts)["average"].values()) == pytest.approx(printed, abs=0.0051)


def patch_outcomes(labels, scores):
    centre = as_points([(5, 5)])
    return [
        match_outcome(
            sample(mitoses=centre[: int(label)], patch=True), centre, np.array([float(score)])
        )
        for label, score in zip(labels, scores, strict=True)
    ]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6)), max_size=30))
def test_figures_agree_with_scikit_learn_ties_included(rows):
    labels, scores = np.array([*rows, (1, 4), (0, 1)]).T
    outcomes = patch_outcomes(labels, scores)
    ranking = Ranking(outcomes)
    assert ranking.auc() == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert ranking.average_precision() == pytest.approx(
        metrics.average_precision_score(labels, scores)
    )
    found = compute_figures(outcomes, 3, range(len(labels)), ranked=False)
    assert found["mcc"] == pytest.approx(metrics.matthews_corrcoef(labels, scores >= 3))
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, scores >= 3)
    )


def test_counts_are_pooled_and_a_mitosis_without_a_candidate_is_missed():
    outcomes = [
        match_outcome(
            sample(mitoses=[(0, 0), (50, 50)]), as_points([(1, 1), (20, 20)]), np.array([0.9, 0.8])
        ),
        match_outcome(sample(mitoses=[(0, 0)]), as_points([(2, 2)]), np.array([0.7])),
        match_outcome(sample(mitoses=[(0, 0)]), as_points(), np.empty(0)),
    ]
    found = compute_figures(outcomes, 0.5, range(3), ranked=False)
    assert (found["tp"], found["fp"], found["fn"], found["f1"]) == (2, 1, 2, pytest.approx(4 / 7))
    assert Ranking(outcomes).average_precision() == pytest.approx((1 + 2 / 3) / 4)


def test_nothing_detected_leaves_precision_undefined():
    outcomes = [match_outcome(sample(mitoses=[(0, 0)]), as_points(), np.empty(0))]
    scores = Scores.model_validate(compute_figures(outcomes, 0.5, [0], ranked=True))
    assert (scores.f1, scores.precision, scores.intervals) == (0, None, {})


def test_intervals_widen_when_whole_cases_differ():
    outcomes = patch_outcomes([1] * 100, [0] * 40 + [1] * 60)
    by_image, by_case = (
        np.ptp(compute_figures(outcomes, 0.5, units, ranked=False)["intervals"]["recall"])
        for units in (range(100), [index // 20 for index in range(100)])
    )
    assert by_image == pytest.approx(2 * 1.96 * (0.24 / 100) ** 0.5, abs=0.02)
    assert by_case > 3 * by_image


def test_a_few_perfect_patches_get_no_interval_of_zero_width():
    perfect = compute_figures(patch_outcomes([1, 0], [1, 0]), 0.5, range(2), ranked=True)
    assert (perfect["balanced_accuracy"], perfect["intervals"]) == (1, {})
    mixed = compute_figures(
        patch_outcomes([1, 0, 1, 0] * 5, [3, 2, 1, 0] * 5), 1.5, range(20), ranked=True
    )
    for name in ("balanced_accuracy", "recall", "auc", "mcc", "average_precision"):
        assert mixed["intervals"][name][0] < mixed[name] < mixed["intervals"][name][1]
