import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

import mitoray
from mitoray.cluster.connection import set_environment
from tests.helpers import QUICK, TINY_BACKBONE, free_port, wait_for, write_patches
from tests.synthetic import write_fields

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(autouse=True)
def refuse_unmarked_ray(request, monkeypatch):
    """Keeps `make quick` free of Ray."""
    if not request.node.get_closest_marker("ray"):
        refuse = Mock(side_effect=AssertionError("mark this test with `ray`"))
        monkeypatch.setattr("mitoray.cluster.workers.launch_embedded_ray", refuse)


@pytest.fixture
def page():
    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS, NO_LOOKUPS])
        yield browser.new_page()


@pytest.fixture(scope="session")
def fields(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    write_fields(folder, range(1, 5), fields=3, side_px=384)
    return folder


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    write_fields(folder, range(7, 9), fields=3, side_px=384)
    return folder


@pytest.fixture(scope="session")
def field(unseen):
    return unseen / "case07" / "case07_0.png"


@pytest.fixture(scope="session")
def patches(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("patches"), range(6))


@pytest.fixture(scope="session")
def unseen_patches(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("unseen_patches"), range(20, 23))


@pytest.fixture(scope="session")
def run_as_trained(tmp_path_factory, fields, unseen):
    folder = tmp_path_factory.mktemp("run_as_trained")
    mitoray.train(fields, test=unseen, out=folder, set=QUICK)
    return folder


@pytest.fixture(scope="session")
def run(run_as_trained, tmp_path_factory):
    """An untuned detector, which gathers evaluations. Tests that change it use `own_run`."""
    return shutil.copytree(run_as_trained, tmp_path_factory.mktemp("run"), dirs_exist_ok=True)


@pytest.fixture
def own_run(run_as_trained, tmp_path):
    return shutil.copytree(run_as_trained, tmp_path / "run")


@pytest.fixture(scope="session")
def released_as_stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("released-0.3.0.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(released_as_stored, tmp_path):
    """Two runs and a results folder as mitoray 0.3.0 left them, with their synthetic data."""
    return shutil.copytree(released_as_stored, tmp_path / "released")


@pytest.fixture(scope="session")
def patch_run(tmp_path_factory, patches, unseen_patches):
    folder = tmp_path_factory.mktemp("patch_run")
    mitoray.train(patches, test=unseen_patches, out=folder, set=TINY_BACKBONE, searcher="none")
    return folder


@pytest.fixture(scope="session")
def bucket():
    """The URI of a bucket on a local S3 server, which this process and its children then use."""
    port = free_port()
    access = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def created():
        with suppress(httpx.ConnectError):
            return httpx.put(f"{access['AWS_ENDPOINT_URL']}/lab", trust_env=False).is_success

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, set_environment(access):
        try:
            wait_for(created)
            yield "s3://lab"
        finally:
            server.kill()
