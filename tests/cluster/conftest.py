"""A real three-node cluster on loopback."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from mitoray.cluster.embedded import environment
from mitoray.cluster.watchdog import end
from tests.helpers import free_port

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


THREE_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
small = {"object_store_memory": 3 * 10**8, "dashboard_agent_listen_port": 0}
head = {"include_dashboard": True, "dashboard_port": int(sys.argv[1])}
cluster.add_node(num_cpus=0, **head, **small)
# Nodes that unpack a job into one folder would spoil each other's copy.
nodes = [cluster.add_node(num_cpus=2, num_gpus=1, runtime_env_dir_name=n, **small) for n in "ab"]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
"""


class Cluster:
    """The head takes no work, and the others have a logical GPU each. None sees into `hidden`."""

    def __init__(self, home, hidden):
        port, self.hidden = free_port(), hidden
        self.dashboard = f"127.0.0.1:{port}"
        hide = ["sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "sh"]
        self.process = psutil.Popen(
            [*OWN_MOUNTS, *hide, sys.executable, "-c", THREE_NODES, str(port)],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home},
            cwd=home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address, *raylets = self.process.stdout.readline().split()
        self.raylets = [psutil.Process(int(pid)) for pid in raylets]

    def processes(self, worker=None):
        root = self.process if worker is None else self.raylets[worker]
        return [root, *root.children(recursive=True)]

    def actors(self):
        from ray.util.state import list_actors

        return list_actors(f"http://{self.dashboard}", detail=True, limit=1000)

    def submit(self, *words):
        command = [*RAY, "job", "submit", f"--address=http://{self.dashboard}", *map(str, words)]
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("hiding a folder from the nodes needs mount namespaces")
    from ray._raylet import AuthenticationTokenLoader

    private = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as home, environment(private):
        # Without this file, Ray asks cloud metadata servers where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        AuthenticationTokenLoader.instance().reset_cache()
        started = Cluster(home, tmp_path_factory.mktemp("hidden"))
        try:
            yield started
        finally:
            end(started.processes())
    AuthenticationTokenLoader.instance().reset_cache()
