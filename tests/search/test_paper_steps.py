"""Steps of the printed algorithms, worked out by hand."""

import numpy as np
import pytest

from mitoray.search import PaperAHBA, PaperBOA, PaperCBOA


class Dice:
    """Stands in for the generator: gives the scripted numbers, in order."""

    def __init__(self, *draws):
        self.draws = list(draws)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.draws.pop(0)


def seated(kind):
    swarm = kind(2, seed=0, agents=3, budget=30)
    swarm.positions[:] = [[0.2, 0.4], [0.6, 0.8], [0.5, 0.1]]
    for value in (4.0, 1.0, 2.0):
        swarm.tell(swarm.ask(), value)
    return swarm


def flight(kind, z, forage):
    """The diagonal's r, the kind of flight, the axes' order, z, the foraging, and spare points."""
    return Dice(
        np.array([0.5]), np.array([kind]), np.array([[0.9, 0.1]]), z, forage, np.array([0.11, 0.22])
    )


def test_hummingbirds():
    birds = seated(PaperAHBA)
    # Guided and omnidirectional. The table is all zero, so the fittest bird, 1, is the target.
    birds.rng = flight(2, z=0.5, forage=0.1)
    move = birds.ask()
    assert move.point == pytest.approx([0.6 + 0.5 * (0.2 - 0.6), 0.8 + 0.5 * (0.4 - 0.8)])
    birds.tell(move, 3.0)
    assert birds.visits.tolist() == [[0, 0, 1], [1, 0, 0], [1, 0, 0]]
    # Territorial along y: 0.8 + 0.5 * 0.8 leaves the box and is redrawn. It is no better.
    birds.rng = flight(0, z=0.5, forage=0.9)
    move = birds.ask()
    assert move.point == pytest.approx([0.6, 0.22])
    birds.tell(move, 5.0)
    assert birds.positions[1].tolist() == [0.6, 0.8]
    assert birds.visits.tolist() == [[0, 0, 1], [2, 0, 1], [1, 0, 0]]
    # Guided: bird 0 is the longest unvisited, although bird 1 is fitter.
    birds.rng = flight(2, z=-1.0, forage=0.1)
    assert birds.ask().point == pytest.approx([0.4 - (0.5 - 0.4), 0.22])
    assert birds.visits[2].tolist() == [0, 1, 0]


def test_the_worst_bird_migrates_every_2n_iterations():
    birds = seated(PaperAHBA)
    moves = [birds.ask() for _ in range(40)]
    assert [index for index, move in enumerate(moves) if move.forced] == [18, 37]
    birds.tell(moves[18], 99.0)
    assert birds.values.tolist() == [99, 1, 2]


def test_butterflies():
    flies = seated(PaperBOA)
    flies.rng = Dice(0.1, 0.5)  # toward the best, r = 0.5; fragrance 0.01 * 4^0.1 = 0.011487
    assert flies.ask().point == pytest.approx([0.199426, 0.397703], abs=1e-6)
    flies.rng = Dice(0.9, (0, 2), 0.5)  # between 0 and 2; fragrance 0.01
    assert flies.ask().point == pytest.approx([0.5955, 0.8])
    # In iteration 1 of 10: c = 0.26, a = 0.1 + 0.2 sin(pi / 200) = 0.103141, fragrance 0.299966.
    flies.rng = Dice(0.1, 0.5, 0.1, 1.0)
    flies.ask()
    assert flies.ask().point == pytest.approx([0.319986, 0.519986], abs=1e-5)


def test_chaotic_butterflies_take_r_from_the_logistic_map():
    flies = seated(PaperCBOA)
    flies.rng, flies.chaos.value = Dice(0.1), 0.7  # r = 0.84, and r^2 = 0.7056
    assert flies.ask().point == pytest.approx([0.202566, 0.401889], abs=1e-6)
