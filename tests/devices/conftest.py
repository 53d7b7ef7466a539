"""Every path that a GPU takes, against the CPU's result.

`make gpu-test` runs these on CUDA. The ordinary suite runs them on the CPU, where inference takes
the GPU's route through torch. They download nothing, and need only pytest.
"""

import os
import time
from contextlib import contextmanager

import pytest

from mitoray.device import choose_device
from tests.synthetic import write_fields

_speeds = []


@pytest.fixture(scope="session")
def device():
    """Asking for a GPU that cannot be used is an error, not a skip."""
    return choose_device(os.environ.get("MITORAY_TEST_DEVICE", "cpu"))


@pytest.fixture(scope="session")
def torch_device(device):
    """Any name but "cpu" sends the networks through torch."""
    return "cpu:0" if device == "cpu" else device


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    write_fields(folder / "train", range(1, 5), fields=3, side_px=384)
    write_fields(folder / "test", range(7, 9), fields=3, side_px=384)
    return folder


@pytest.fixture(scope="session")
def timed():
    @contextmanager
    def measure(work, device):
        started = time.perf_counter()
        yield
        _speeds.append(f"{work:<44}{device:<7}{time.perf_counter() - started:8.2f} s")

    return measure


def pytest_terminal_summary(terminalreporter):
    if _speeds:
        terminalreporter.section("speeds")
        terminalreporter.write_line("\n".join(_speeds))
