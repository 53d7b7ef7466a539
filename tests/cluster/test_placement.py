import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitoray import MitorayError
from mitoray.cluster.placement import Capacity, Node, Placement
from mitoray.cluster.settings import Resources

nodes = st.lists(st.builds(Node, st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=4)


@given(nodes, st.integers(1, 200), st.integers(1, 50))
def test_the_workers_fit_and_leave_no_gpu_idle(alive, jobs, useful):
    capacity = Capacity(alive)
    placed = capacity.place(Resources(), jobs, useful, 4)
    assert 1 <= placed.workers <= min(jobs, capacity.room(placed.cpus, placed.gpus))
    gpus = sum(min(node.gpus, node.cpus) for node in alive)
    assert placed.workers >= min(jobs, gpus)
    assert bool(placed.gpus) == bool(gpus)


@pytest.mark.parametrize(
    ("capacity", "wanted", "placed"),
    [
        (Capacity([Node(2, 0)]), {}, Placement(2, 1, 0)),
        (Capacity([Node(16, 1)]), {}, Placement(4, 4, 0.25)),
        (Capacity([Node(64, 8)]), {}, Placement(8, 4, 1)),
        (Capacity([Node(16, 1)]), {"gpus": 0}, Placement(5, 3, 0)),
        (Capacity([Node(16, 0)]), {"workers": 16}, Placement(16, 1, 0)),
        (Capacity([Node(0, 0)], [Node(8, 1)] * 2), {}, Placement(5, 2, 0.3333)),
    ],
)
def test_twenty_trials_on_usual_machines(capacity, wanted, placed):
    assert capacity.place(Resources(**wanted), 20, 5, 4) == placed


def test_cpus_and_gpus_must_be_on_one_node():
    with pytest.raises(MitorayError, match="can never give"):
        Capacity([Node(32, 0), Node(4, 1)]).place(Resources(cpus=8, gpus=1), 1, 1, 4)
