import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitoray import MitorayError
from mitoray.cluster.placement import Capacity, Node, Placement, Resources

nodes = st.lists(st.builds(Node, st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=4)


def place(capacity, jobs=20, useful=5, device=None, **wanted):
    device = device or ("cuda" if capacity.room(1, 0.25) else "cpu")
    return capacity.place(Resources(**wanted), device, jobs, useful, 4)


@given(nodes, st.integers(1, 200), st.integers(1, 50))
def test_the_workers_fit_and_even_when_packed_leave_no_gpu_idle(alive, jobs, useful):
    capacity = Capacity(alive)
    placed = place(capacity, jobs, useful)
    assert 1 <= placed.workers <= min(jobs, capacity.room(placed.cpus, placed.gpus))
    gpus = sum(min(node.gpus, node.cpus) for node in alive)
    assert round(placed.workers * placed.gpus) == min(jobs, gpus)


@pytest.mark.parametrize(
    ("capacity", "wanted", "placed"),
    [
        (Capacity([Node(2, 0)]), {}, Placement(2, 1, 0)),
        (Capacity([Node(16, 1)]), {}, Placement(4, 4, 0.25)),
        (Capacity([Node(32, 4)]), {}, Placement(4, 4, 1)),
        (Capacity([Node(64, 8)]), {}, Placement(8, 4, 1)),
        (Capacity([Node(16, 1)]), {"device": "cpu", "gpus": 0.5}, Placement(5, 3, 0)),
        (Capacity([Node(16, 0)]), {"workers": 16}, Placement(16, 1, 0)),
        (Capacity([Node(0, 0)], [Node(8, 1)] * 2), {}, Placement(6, 2, 0.3333)),
        (Capacity([Node(7, 0.5)]), {"jobs": 1}, Placement(1, 4, 0.5)),
    ],
)
def test_twenty_trials_on_usual_machines(capacity, wanted, placed):
    assert place(capacity, **wanted) == placed


def test_what_no_node_can_give_is_refused_with_its_cause():
    with pytest.raises(MitorayError, match="can never give"):
        place(Capacity([Node(32, 0), Node(4, 1)]), cpus=8, gpus=1)
    with pytest.raises(MitorayError, match="Stop one of them: detector"):
        place(Capacity([Node(0, 0)], holders=["detector"]))


def test_a_worker_with_other_code_is_refused():
    with pytest.raises(MitorayError, match="lacks this version"):
        Placement(1, 1, 0, code="another").prepare_worker()
