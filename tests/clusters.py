"""Starts real Ray clusters that stay on loopback, for the tests and the benchmarks."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from mitoray.cluster.connection import set_environment
from mitoray.cluster.head import end
from tests.helpers import free_port, wait_for

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
ROOT = Path(__file__).parents[1]
HEAD_ID = "f" * 51 + "00000"
SIDECAR = """
import sys
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.autoscaler.v2.monitor import AutoscalerMonitor
AutoscalerMonitor(sys.argv[1], FileConfigReader(sys.argv[2], skip_content_hash=True)).run()
"""


@contextmanager
def private_ray():
    """Gives a home for Ray's daemons, and the environment in which they and their clients run."""
    from mitoray.cluster.ray_internals import forget_token

    private = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        set_environment(private),
    ):
        # Without this file, Ray asks cloud metadata servers where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        forget_token()
        yield home
    forget_token()


class Cluster(ExitStack):
    """Ends the processes that it started, and no others."""

    def __init__(self, home):
        super().__init__()
        self.home, self.roots = home, []
        self.dashboard_port = free_port()
        self.dashboard = f"127.0.0.1:{self.dashboard_port}"
        self.callback(lambda: end(self.processes()))

    def start(self, command, variables, **options):
        own = {"HOME": self.home, "RAY_TMPDIR": self.home}
        process = psutil.Popen(command, env=os.environ | own | variables, cwd=self.home, **options)
        self.roots.append(process)
        return process

    def processes(self):
        return [member for root in self.roots for member in (root, *root.children(recursive=True))]

    def actors(self):
        from ray.util.state import list_actors

        return list_actors(f"http://{self.dashboard}", detail=True, limit=1000)

    def get(self, route):
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        answer = httpx.get(f"http://{self.dashboard}/{route}", headers=headers, trust_env=False)
        return answer.raise_for_status().json()

    def submit(self, *words, timeout=600):
        command = [*RAY, "job", "submit", f"--address=http://{self.dashboard}", *map(str, words)]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)


class AutoscaledCluster(Cluster):
    """A head without CPUs, and up to two workers that Ray's own autoscaler starts on demand.

    `version` is the autoscaler's. A `sidecar` one runs apart from the head, as KubeRay's does.
    """

    def __init__(self, home, worker, version=2, sidecar=False):
        super().__init__(home)
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        config = Path(home, "autoscaling.yaml")
        config.write_text(json.dumps(self._config(worker, version)))
        variables = {
            "PYTHONPATH": str(ROOT),
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "RAY_enable_autoscaler_v2": str(int(version == 2)),
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_NODE_TYPE_NAME": "ray.head.default",
        }
        flags = [
            *("--head", "--block", "--num-cpus=0", "--num-gpus=0", f"--port={port}"),
            *(f"--dashboard-port={self.dashboard_port}", "--object-store-memory=300000000"),
            *(
                f"--dashboard-agent-listen-port={free_port()}",
                f"--ray-client-server-port={free_port()}",
            ),
            "--no-monitor" if sidecar else f"--autoscaling-config={config}",
        ]
        self.start([*RAY, "start", *flags], variables, stdout=subprocess.DEVNULL)
        wait_for(self._is_up)
        if sidecar:
            self.start([sys.executable, "-c", SIDECAR, self.address, config], variables)

    def workers(self):
        nodes = self.get("api/v0/nodes")["data"]["result"]["result"]
        return [node for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"]]

    def _is_up(self):
        with suppress(httpx.HTTPError):
            return self.get("api/v0/nodes")["data"]["result"]["result"]

    def _config(self, worker, version):
        provider = {
            "type": "external",
            "module": "tests.node_provider.LoopbackNodes",
            "gcs_address": self.address,
            "head_node_id": HEAD_ID,
            "launch_multiple": version == 2,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        }
        resources = worker | {"object_store_memory": 3 * 10**8}
        commands = (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        )
        return {
            "cluster_name": "test",
            "max_workers": 2,
            "idle_timeout_minutes": 10,
            "upscaling_speed": 100,
            "provider": provider,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {
                    "resources": resources,
                    "node_config": {},
                    "min_workers": 0,
                    "max_workers": 2,
                },
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "file_mounts_sync_continuously": False,
            **{f"{name}_commands": [] for name in commands},
        }
