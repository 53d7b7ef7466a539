import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.cluster.connection import start_embedded_ray
from mitoray.cluster.placement import Placement
from mitoray.device import cpu_count
from mitoray.training.features import FeaturesStage
from tests.helpers import MITORAY, as_in_a_terminal, running, socket_hosts, wait_for

pytestmark = pytest.mark.ray


def test_ray_stays_on_loopback_asks_no_cloud_and_leaves_nothing():
    environment, others = dict(os.environ), set(psutil.Process().children(recursive=True))
    with start_embedded_ray():
        import ray

        settled = ray.remote(
            lambda: Placement(1, 1, 0).prepare_worker() or (Path.home(), cpu_count())
        )
        assert ray.get(settled.remote()) == (Path.home(), 1)
        started = set(psutil.Process().children(recursive=True)) - others
        assert socket_hosts(started) == {"127.0.0.1"}
        # The dashboard holds the code that probes cloud metadata, unless it finds the file.
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
        (head,) = (process for process in started if process.name() == "gcs_server")
        assert head.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        home = Path(head.environ()["HOME"])
        assert (home / "ray_bootstrap_config.yaml").read_text() == "{}"
        assert os.environ.get("HOME") == environment.get("HOME")
    assert not running(started)
    assert not home.exists()
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_ray_starts_behind_the_features_and_ends_if_they_fail(own_run, monkeypatch):
    others, started = set(psutil.Process().children(recursive=True)), []

    def find_raylet():
        started[:] = set(psutil.Process().children(recursive=True)) - others
        return any(process.name() == "raylet" for process in running(started))

    def fail(*_):
        wait_for(find_raylet, 60)
        raise MitorayError("No features.")

    monkeypatch.setattr(FeaturesStage, "run", fail)
    changes = {"searcher": "ahba", "set": {"classifier.copies": 2}}
    with pytest.raises(MitorayError, match="No features"):
        mitoray.train(config=own_run / "config.yaml", out=own_run, **changes)
    assert not running(started)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_leaves_no_process_and_resumes_its_trials(own_run, stop):
    command = [*MITORAY, "tune", own_run, "--searcher", "random", "--trials", "60"]
    process = psutil.Popen(command, preexec_fn=as_in_a_terminal, stderr=subprocess.PIPE)
    try:
        wait_for(lambda: len(list(own_run.glob("search/*/trial-*.json"))) > 11)
        family = process.children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; a kill hits the command alone.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        process.wait(60)
    finally:
        if process.poll() is None:
            process.kill()
    assert len(family) > 4
    if stop == signal.SIGINT:
        assert (process.returncode, running(family)) == (130, [])
        assert b"Traceback" not in process.stderr.read()
    wait_for(lambda: not running(family), 20)
    kept = {path: path.read_bytes() for path in own_run.glob("search/*/trial-*.json")}
    assert 11 < len(kept) < 61
    stopped = mitoray.status(own_run)
    assert (stopped.state, stopped.trials_planned, stopped.stages["search"]) == (
        "stopped",
        61,
        False,
    )
    status = mitoray.tune(own_run, searcher="random", trials=60)
    assert (status.trials, status.failed_trials) == (61, 0)
    assert all(path.read_bytes() == content for path, content in kept.items())
