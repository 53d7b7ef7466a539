"""Real clusters on loopback: one of three fixed nodes, and one that Ray's autoscaler grows."""

import shutil
import subprocess
import sys

import psutil
import pytest

from tests.clusters import Cluster, private_ray

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
THREE_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
small = {"object_store_memory": 3 * 10**8, "dashboard_agent_listen_port": 0}
head = {"include_dashboard": True, "dashboard_port": int(sys.argv[1])}
cluster.add_node(num_cpus=0, **head, **small)
# Nodes that unpack a job into one folder would spoil each other's copy.
nodes = [cluster.add_node(num_cpus=2, num_gpus=2, runtime_env_dir_name=n, **small) for n in "ab"]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
"""


class FixedCluster(Cluster):
    """The head takes no work. The others have two GPUs each that exist only in Ray's books.

    No node sees into `hidden`.
    """

    def __init__(self, home, hidden):
        super().__init__(home)
        self.hidden = hidden
        hide = ["sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "sh"]
        nodes = [sys.executable, "-c", THREE_NODES, str(self.dashboard_port)]
        process = self.start(
            [*OWN_MOUNTS, *hide, *nodes],
            {"CUDA_VISIBLE_DEVICES": "90,91"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address, *raylets = process.stdout.readline().split()
        self.raylets = [psutil.Process(int(pid)) for pid in raylets]

    def processes_of(self, worker):
        return [self.raylets[worker], *self.raylets[worker].children(recursive=True)]


def start_cluster(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("hiding a folder from the nodes needs mount namespaces")
    with private_ray() as home, FixedCluster(home, tmp_path_factory.mktemp("hidden")) as started:
        yield started


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket):
    yield from start_cluster(tmp_path_factory)


@pytest.fixture
def own_cluster(tmp_path_factory):
    """For a test that does it lasting harm."""
    yield from start_cluster(tmp_path_factory)
