import shutil

import httpx
import pytest

from tests.helpers import run_server

TOKEN = "a-secret"


@pytest.fixture(scope="module")
def served(run, tmp_path_factory):
    return shutil.copytree(run / "bundle", tmp_path_factory.mktemp("served") / "bundle")


@pytest.fixture(scope="module")
def server(served):
    with run_server(served, token=TOKEN) as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    url, headers = server.stdout.readline().strip(), {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def own_server(run):
    """For a test that stops it."""
    with run_server(run) as process:
        yield process
