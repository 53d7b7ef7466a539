import numpy as np
import pytest

from mitoray.evaluation.metrics import Outcome, Ranking
from mitoray.evaluation.objectives import Metric


def make_outcome(scores, hits, positives):
    found = np.where(hits, np.cumsum(hits) - 1, -1)
    return Outcome(None, np.zeros((len(scores), 2)), np.array(scores), found, positives)


OUTCOMES = [
    make_outcome([0.9, 0.8, 0.7], [1, 1, 0], 2),
    make_outcome([0.6, 0.5, 0.1], [0, 1, 0], 2),
]


@pytest.mark.parametrize(
    ("metric", "best", "at_a_half"),
    [
        (Metric("average_precision"), (1 + 1 + 3 / 5) / 4, 6 / 9),
        (Metric("f1"), 6 / 9, 6 / 9),
        (Metric("recall_at_precision", 0.6), 3 / 4, 3 / 4),
        (Metric("recall_at_precision", 0.8), 2 / 4, -0.2),
        (Metric("count_error"), 1 - 2 / 4, 1 - 1 / 4),
    ],
)
def test_each_metric_has_the_value_worked_by_hand(metric, best, at_a_half):
    assert metric.score(Ranking(OUTCOMES)) == pytest.approx(best)
    assert metric.decide(OUTCOMES, 0.5) == pytest.approx(at_a_half)


def test_the_threshold_serves_the_metric():
    rng = np.random.default_rng(0)
    chances = rng.random(20_000) ** 2
    hits = rng.random(len(chances)) < chances

    def call(metric):
        return chances >= metric.choose_threshold(chances, hits.sum())

    assert hits[call(Metric("recall_at_precision", 0.8))].mean() == pytest.approx(0.8, abs=0.02)
    assert call(Metric("count_error")).sum() == hits.sum()
