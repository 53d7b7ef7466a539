import os
import shutil
import subprocess

import httpx
import psutil
import pytest

from tests.helpers import MITORAY, as_in_a_terminal

TOKEN = "a-secret"


@pytest.fixture(scope="module")
def served(run, tmp_path_factory):
    return shutil.copytree(run / "bundle", tmp_path_factory.mktemp("served") / "bundle")


@pytest.fixture(scope="module")
def server(served):
    yield from start_server(served)


@pytest.fixture
def own_server(run):
    """For a test that stops it."""
    yield from start_server(run)


def start_server(model):
    process = psutil.Popen(
        [*MITORAY, "serve", model, "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=as_in_a_terminal,
        env=os.environ | {"MITORAY_TOKEN": TOKEN},
    )
    yield process
    if process.poll() is None:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def client(server):
    url, headers = server.stdout.readline().strip(), {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
        yield client
