import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from mitoray.geometry import as_points
from mitoray.inference.grading import ErrorRates, infer_score, mitotic_score
from mitoray.inference.hotspots import find_hotspot
from mitoray.inference.scanning import Thumbnail

RATES = ErrorRates(recall=0.75, false_per_mitosis=0.2, false_per_mm2=1.0)


def lay_tissue(size_um, *boxes_um):
    thumbnail = Thumbnail.start(np.array([(0.0, 0.0), size_um]), None, 20)
    for box_um in boxes_um:
        thumbnail.tissue[thumbnail.window(np.reshape(box_um, (2, 2)))] = 1
    return thumbnail


def join(window):
    return shapely.union_all(list(map(shapely.Polygon, window.outlines_um)))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 2000)), max_size=15).map(as_points))
def test_no_slightly_smaller_square_holds_more_than_the_hotspot(points):
    window = find_hotspot(points, lay_tissue((3000, 2000), (0, 0, 3000, 2000)), 2.0)
    assert join(window).area == pytest.approx(2e6, rel=0.01)
    assert shapely.intersects_xy(join(window).buffer(0.01), *points.T).sum() == window.count
    corners = np.random.default_rng(0).random((200, 1, 2)) * (1620, 620)
    assert ((points >= corners) & (points <= corners + 1380)).all(axis=2).sum(
        1
    ).max() <= window.count


@pytest.mark.parametrize(
    ("boxes_um", "parts"),
    [
        ([(1000, 3000, 9000, 3500)], 1),
        ([(1000, 1000, 2000, 2000), (3000, 1000, 4000, 2000), (8000, 6000, 9000, 7000)], 2),
    ],
    ids=["core", "fragments"],
)
def test_the_hotspot_holds_its_area_of_tissue_and_no_glass(boxes_um, parts):
    tissue = shapely.union_all([shapely.box(*box) for box in boxes_um])
    lattice = np.stack(np.meshgrid(*[np.arange(50, 10_000, 100)] * 2), axis=-1).reshape(-1, 2)
    points = lattice[shapely.contains_xy(tissue, *lattice.T)]  # 100 per mm²
    window = find_hotspot(points, lay_tissue((10_000, 8000), *boxes_um), 2.0)
    assert 200 <= window.count <= 210
    assert (join(window) & tissue).area == pytest.approx(2e6, rel=0.02)
    assert join(window).area < 2.25e6
    assert sum(shapely.Polygon(own).area > 1e5 for own in window.outlines_um) == parts


def test_the_mitotic_score_follows_nottingham_in_any_window():
    assert [mitotic_score(count, 2.0) for count in (0, 7, 8, 14, 15)] == [1, 1, 2, 2, 3]
    assert [mitotic_score(count, 2.37) for count in (8, 9, 17, 18)] == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("count", "tissue_mm2", "hotspot", "score"),
    [
        (240, 200, 9, 1),  # false alarms alone
        (240, 200, 30, 3),  # as many, but with one busy place
        (12, 2.5, 11, 2),
        (0, 300, 0, 1),
        (9000, 300, 110, 3),
        (500, 300, 500, 3),
    ],
)
def test_the_score_tells_a_busy_place_from_the_maximum_of_false_alarms(
    count, tissue_mm2, hotspot, score
):
    grade = infer_score(count, tissue_mm2, hotspot, 2.0, RATES)
    assert grade.lowest <= grade.score == score <= grade.highest


def test_a_model_that_finds_half_has_its_count_doubled():
    timid = ErrorRates(recall=0.45, false_per_mitosis=0, false_per_mm2=0.1)
    assert [infer_score(12, 2, 12, 2.0, rates).score for rates in (RATES, timid)] == [2, 3]


@settings(max_examples=15)
@given(st.floats(2, 300), st.integers(1, 40))
def test_a_fuller_hotspot_never_lowers_the_score(tissue_mm2, hotspot):
    rest = round(tissue_mm2 - 2)
    lower, higher = (
        infer_score(rest + own, tissue_mm2, own, 2.0, RATES) for own in (hotspot, hotspot + 4)
    )
    assert lower.score <= higher.score
