"""How many workers a stage gets, and with what."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray._private.state import state

from mitoray.cluster.embedded import come_home
from mitoray.cluster.settings import Resources
from mitoray.common.device import reserve
from mitoray.common.errors import UsageError

WORKERS_PER_GPU = 4
UNBOUNDED_NODES = 64


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpus: float

    def settle(self) -> None:
        """Called in a worker: its libraries get a thread for each CPU reserved."""
        import cv2
        from threadpoolctl import threadpool_limits

        come_home()
        reserve(self.cpus, self.gpus > 0)
        cv2.setNumThreads(self.cpus)
        threadpool_limits(self.cpus)


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> "Node":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))

    def room(self, cpus: int, gpus: float) -> int:
        by_cpus = self.cpus // cpus
        return min(by_cpus, self.gpus * int(1 / gpus + 1e-6)) if gpus else by_cpus


@dataclass(frozen=True)
class Capacity:
    """The nodes that are up, and all that the autoscaler may run."""

    alive: Sequence[Node]
    planned: Sequence[Node] = ()

    @classmethod
    def of_cluster(cls) -> "Capacity":
        config, planned = state.get_cluster_config(), []
        for group in config.node_group_configs if config else ():
            count = UNBOUNDED_NODES if group.max_count < 0 else min(group.max_count, 1024)
            planned += [Node.of(group.resources)] * count
        return cls([Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]], planned)

    def room(self, cpus: int, gpus: float) -> int:
        return max(sum(n.room(cpus, gpus) for n in nodes) for nodes in (self.alive, self.planned))

    def place(self, wanted: Resources, jobs: int, useful: int, most_cpus: int) -> Placement:
        """`useful` workers share the `jobs` well. There are more only if a GPU would stay idle."""
        least_cpus, gpus = wanted.cpus or 1, self.room(1, 1)
        least_gpus = (1 / WORKERS_PER_GPU if gpus else 0) if wanted.gpus is None else wanted.gpus
        room = self.room(least_cpus, least_gpus)
        if not room:
            nodes = {f"{n.cpus} CPUs with {n.gpus} GPUs" for n in (*self.alive, *self.planned)}
            raise UsageError(
                f"A worker needs {least_cpus} CPUs and {least_gpus:g} GPUs on one node, which this"
                f" cluster can never give (its nodes: {'; '.join(sorted(nodes))})."
                " Lower resources.cpus or resources.gpus, or add such a node."
            )
        idle = Capacity(self.alive).room(1, 1) if least_gpus else 0
        workers = min(jobs, room, wanted.workers or max(useful, idle))
        # The largest shares that leave room for all, so that workers spread over the GPUs.
        shares = [least_gpus]
        if wanted.gpus is None and gpus:
            shares = [math.floor(1e4 / n) / 1e4 for n in range(1, WORKERS_PER_GPU + 1)]
        share = next(s for s in shares if self.room(least_cpus, s) >= workers)
        sizes = [wanted.cpus] if wanted.cpus else range(most_cpus, 0, -1)
        return Placement(workers, next(c for c in sizes if self.room(c, share) >= workers), share)
