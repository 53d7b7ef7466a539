"""A review's arithmetic and its log, on a slide of 3 x 2 mm at 1 µm per pixel."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mitoray.errors import ConflictError, MitorayError
from mitoray.inference.counting import Basis
from mitoray.inference.results import Detection, Detections
from mitoray.inference.review import Review
from mitoray.inference.scanning import Thumbnail
from mitoray.io.review_log import ReviewLog, Source

CLUSTER = [(100.0 + 40 * n, 100.0) for n in range(9)]
FAR, DOUBTFUL = (2900.0, 1900.0), (100.0, 300.0)
SOURCE = Source(path="a", relative="a", fingerprint="f", mpp=1, case="c")
LEFT = [[(0, 0), (1500, 0), (1500, 2000), (0, 2000)]]


def open_review(folder):
    tissue = np.ones((100, 150), np.float32)
    thumbnail = Thumbnail(np.array([[0, 0], [3000, 2000]]), None, tissue, None)
    cells = [Detection(x=x, y=y, probability=0.95, outline=[]) for x, y in [FAR, *CLUSTER]]
    values = dict.fromkeys(["density_per_mm2", "hotspot"]) | {"model": "m", "unfamiliar": False}
    values |= {"tissue_mm2": 6, "mpp": 1, "origin": (0, 0), "threshold": 0.5, "notes": []}
    result = Detections(count=10, detections=cells, mitotic_score=1, score_range=(1, 2), **values)
    basis = Basis(thumbnail, 2.0, [], [], [(*DOUBTFUL, 0.4)])
    return Review(result, basis, ReviewLog(folder / "a.jsonl"), SOURCE)


@pytest.fixture
def review(tmp_path):
    return open_review(tmp_path)


def figures(review):
    tally = review.tally()
    return tally.count, tally.hotspot.count, tally.mitotic_score, tally.score_range, tally.confirmed


def test_the_score_is_confirmed_once_no_open_cell_could_change_it(review):
    assert figures(review) == (10, 9, 1, (1, 2), False)
    assert (review.tally().queue[0], review.tally().queue[-1], review.tally().deciding) == (
        10,
        0,
        10,
    )
    for place in CLUSTER[:2]:
        review.decide("Ann", *place, "rejected", None)
    assert figures(review) == (8, 7, 1, (1, 2), False)
    review.decide("Ann", *DOUBTFUL, "rejected", None)
    assert figures(review) == (8, 7, 1, (1, 1), True)
    review.decide("Ann", 200, 500, "atypical", None)
    assert figures(review) == (9, 8, 2, (1, 2), False)
    for place in CLUSTER[2:]:
        review.decide("Ann", *place, "mitosis", None)
    assert figures(review) == (9, 8, 2, (2, 2), True)
    assert (review.tally().atypical_count, review.result.count) == (1, 10)


def test_nobody_overrules_a_decision_unseen_or_undoes_anothers(review, tmp_path):
    other = open_review(tmp_path)
    review.decide("Ann", *FAR, "rejected", None)
    with pytest.raises(ConflictError, match="Ann has just decided"):
        other.decide("Bob", FAR[0] + 3, FAR[1], "mitosis", None)
    with pytest.raises(ConflictError, match="nothing to undo"):
        other.withdraw("Bob")
    other.decide("Bob", *FAR, "mitosis", replaces=1)
    assert [(own.reviewer, own.cell) for own in review.tally().decisions] == [("Bob", 0)]
    other.withdraw("Bob")
    assert [own.reviewer for own in review.tally().decisions] == ["Ann"]


def test_decisions_made_at_once_are_all_kept_also_after_a_torn_line(review, tmp_path):
    review.decide("Ann", *FAR, "mitosis", None)
    with review.log.path.open("a") as file:
        file.write('{"kind": "deci')
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda at: open_review(tmp_path).decide(str(at), *at, "mitosis", None), CLUSTER
            )
        )
    lines = list(map(json.loads, review.log.path.read_text().splitlines()))
    assert [line["number"] for line in lines[1:]] == list(range(1, 11))


def test_the_count_keeps_to_the_tumour(review):
    review.outline("Ann", "tumour", LEFT)
    assert (review.tally().count, review.tally().tissue_mm2) == (9, pytest.approx(3, 0.02))
    review.outline("Ann", "tumour", [[(1500, 0), (3000, 0), (3000, 2000), (1500, 2000)]])
    review.withdraw("Bob", area=1)
    assert figures(review) == (1, 1, 1, (1, 1), False)
    review.withdraw("Ann")
    review.outline("Ann", "tumour", [[(0, 0), (500, 0), (0, 500)]])
    assert review.tally().mitotic_score is None and "2 mm²" in review.tally().notes[-1]
    with pytest.raises(MitorayError, match="covers no part"):
        review.outline("Ann", "tumour", [[(-9, 0), (-5, 0), (-9, 5)]])


def test_an_area_is_complete_only_once_its_marks_are_decided(review):
    with pytest.raises(ConflictError, match="9 of the model's marks undecided"):
        review.outline("Ann", "complete", LEFT)
    for place in CLUSTER:
        review.decide("Ann", *place, "mitosis", None)
    review.outline("Ann", "complete", LEFT)
    assert review.tally().queue == [0]


STEPS = st.tuples(
    st.sampled_from([*CLUSTER[:3], DOUBTFUL, (50, 900)]),
    st.sampled_from(["mitosis", "atypical", "rejected"]),
)


@settings(max_examples=8)
@given(st.lists(STEPS, max_size=5))
def test_undoing_every_step_restores_each_earlier_tally(tmp_path_factory, steps):
    review, tallies = open_review(tmp_path_factory.mktemp("log")), []
    for place, verdict in steps:
        tallies.append(review.tally().model_dump(exclude={"revision"}))
        review.decide("Ann", *place, verdict, None)
    for before in reversed(tallies):
        review.withdraw("Ann")
        assert review.tally().model_dump(exclude={"revision"}) == before
