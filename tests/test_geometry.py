import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mitoray.geometry import (
    MATCH_RADIUS_UM,
    as_points,
    distances,
    match_points,
    nearest_distance,
    plan_spans,
    suppress_non_maxima,
)

points = st.lists(st.tuples(st.floats(0, 40), st.floats(0, 40)), max_size=25).map(as_points)


def test_the_better_detection_takes_the_mitosis_and_the_radius_is_included():
    found = as_points([(1, 0), (5, 0), (100, 7.5), (200, 7.6)])
    truth = as_points([(0, 0), (100, 0), (200, 0)])
    assert match_points(found, np.array([0.2, 0.9, 0.5, 0.5]), truth).tolist() == [-1, 0, 1, -1]


@given(points, points, st.floats(0, 1))
def test_matches_are_near_unique_and_the_same_at_any_threshold(found, truth, threshold):
    scores = np.random.default_rng(0).random(len(found))
    matched = match_points(found, scores, truth)
    hits = np.flatnonzero(matched >= 0)
    assert len(set(matched[hits])) == len(hits)
    assert (distances(found, truth)[hits, matched[hits]] <= MATCH_RADIUS_UM).all()
    kept = scores >= threshold
    assert match_points(found[kept], scores[kept], truth).tolist() == matched[kept].tolist()


@given(points)
def test_thinning_keeps_points_apart_and_leaves_no_gap(spots):
    kept = spots[suppress_non_maxima(spots, np.arange(len(spots), dtype=float), 6)]
    assert (distances(kept, kept)[np.triu_indices(len(kept), 1)] >= 6 - 1e-9).all()
    assert (nearest_distance(spots, kept) < 6 + 1e-9).all()


@given(st.integers(1, 500), st.integers(1, 100), st.integers(0, 50))
def test_tile_cores_cover_every_pixel_once(length, core, margin):
    pixels = np.arange(length)
    cores = [pixels[s.core_start : s.core_stop] for s in plan_spans(length, core, margin)]
    assert np.concatenate(cores).tolist() == pixels.tolist()
