"""What every searcher promises."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitoray.search import AHBA, CBOA, RandomSearch
from mitoray.search.cboa import MAPS, Chaos
from mitoray.training.config import SWARMS

every_swarm = pytest.mark.parametrize("kind", SWARMS.values(), ids=SWARMS)


def search(swarm, trials, optimum=0.8):
    values = []
    for _ in range(trials):
        move = swarm.ask()
        values.append(float(np.sum((move.point - optimum) ** 2)))
        swarm.tell(move, values[-1])
    return values


@every_swarm
@given(
    st.integers(1, 5), st.lists(st.none() | st.floats(-1e6, 1e6) | st.just(math.nan), max_size=60)
)
def test_points_stay_in_the_cube_whatever_is_told_in_whatever_order(kind, dimensions, events):
    swarm, pending = kind(dimensions, seed=0, agents=3), []
    for value in events:
        pending.append(swarm.ask())
        assert pending[-1].point.shape == (dimensions,)
        assert ((pending[-1].point >= 0) & (pending[-1].point <= 1)).all()
        if value is not None:
            swarm.tell(pending.pop(len(pending) // 2), value)
    assert not np.isnan(swarm.values).any()


@every_swarm
def test_a_seed_fixes_the_search(kind):
    assert search(kind(3, seed=1), 40) == search(kind(3, seed=1), 40) != search(kind(3, seed=2), 40)


@every_swarm
def test_the_best_point_is_never_lost(kind):
    swarm = kind(3, seed=0, agents=3)
    assert min(search(swarm, 150)) == swarm.values.min()
    swarm.observe(np.full(3, 0.8), 0.0)
    search(swarm, 50)
    assert swarm.values.min() == 0


def median_best(kind, optimum):
    return np.median([min(search(kind(4, seed), 30, optimum)) for seed in range(9)])


@pytest.mark.parametrize("kind", [AHBA, CBOA])
def test_the_defaults_beat_random_search_and_do_not_lean_to_the_origin(kind):
    near, far = median_best(kind, 0.3), median_best(kind, 0.7)
    assert max(near, far) < median_best(RandomSearch, 0.7) / 30


@pytest.mark.parametrize("name", MAPS)
def test_a_chaotic_orbit_keeps_moving_inside_the_interval(name):
    chaos = Chaos(name, np.random.default_rng(0))
    orbit = np.array([chaos() for _ in range(3000)])
    assert ((orbit > 0) & (orbit < 1)).all()
    assert orbit[-500:].std() > 0.1
    assert orbit[1] == MAPS[name](orbit[0])
