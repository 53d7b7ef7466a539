"""How many workers a stage gets, and with what."""

import math
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pydantic import Field

from mitoray.cluster.connection import restore_home
from mitoray.device import require_gpu, reserve_cpus
from mitoray.errors import UsageError
from mitoray.settings import Settings
from mitoray.storage import compute_key


class Resources(Settings):
    """What each worker asks of the cluster. Whatever is left open is fitted to the cluster."""

    workers: int | None = Field(None, ge=1)
    cpus: int | None = Field(None, ge=1)
    gpus: float | None = Field(None, ge=0, le=1)
    train_workers: int | None = Field(None, ge=1)


GPU_SHARES = (1.0, 0.5, 0.3333, 0.25)
"""Ray counts resources in ten-thousandths."""


@cache
def code_key() -> str:
    """Returns a hash that tells this copy of mitoray's source from any other."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_key([file.read_text(encoding="utf-8") for file in files])


def version_error(node: str, answer: str) -> UsageError:
    return UsageError(
        f"The node {node} lacks this version of mitoray (it answered: {answer}). Install it"
        " on every node, or submit a job with a runtime environment from jobs/."
    )


@dataclass(frozen=True)
class Placement:
    """A number of workers, and what each reserves."""

    workers: int
    cpus: int
    gpus: float
    code: str = field(default_factory=code_key, repr=False)

    def prepare_worker(self) -> None:
        """Checks the worker's node, which may be new, and gives each library its threads."""
        import cv2
        from threadpoolctl import threadpool_limits

        restore_home()
        if code_key() != self.code:
            raise version_error(socket.gethostname(), code_key())
        if self.gpus:
            require_gpu(f"Ray reserved a GPU on the node {socket.gethostname()}")
        reserve_cpus(self.cpus)
        cv2.setNumThreads(self.cpus)
        threadpool_limits(self.cpus)


@dataclass(frozen=True)
class Node:
    """What a node can give. `gpus` is fractional where a service holds part of one."""

    cpus: int
    gpus: float

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> "Node":
        return cls(int(resources.get("CPU", 0) + 1e-6), round(resources.get("GPU", 0), 4))

    def gpu_room(self, share: float) -> int:
        """Returns how many such shares its GPUs hold. None spans two GPUs."""
        whole, part = divmod(self.gpus, 1)
        return int(whole) * int(1 / share + 1e-6) + int(part / share + 1e-6)

    def room(self, cpus: int, gpus: float) -> int:
        """Returns how many workers of this size it holds."""
        by_cpus = self.cpus // cpus
        return min(by_cpus, self.gpu_room(gpus)) if gpus else by_cpus


@dataclass(frozen=True)
class Capacity:
    """The nodes that are up and those that the autoscaler may add, less what services hold."""

    alive: Sequence[Node]
    planned: Sequence[Node] = ()
    holders: Sequence[str] = ()

    @property
    def nodes(self) -> list[Node]:
        return [*self.alive, *self.planned]

    def room(self, cpus: int, gpus: float) -> int:
        return sum(node.room(cpus, gpus) for node in self.nodes)

    def place(
        self, wanted: Resources, device: str, jobs: int, useful: int, most_cpus: int
    ) -> Placement:
        """Sizes the workers for `jobs`: `useful` of them, or more if a GPU would stay idle."""
        least_cpus = wanted.cpus or 1
        allowed = [0.0] if device == "cpu" else [wanted.gpus] if wanted.gpus else GPU_SHARES
        shares = [share for share in allowed if self.room(least_cpus, share)]
        if not shares:
            raise self._refusal(least_cpus, allowed[-1])
        if wanted.workers:
            workers = min(jobs, wanted.workers, self.room(least_cpus, shares[-1]))
            share = next(share for share in shares if self.room(least_cpus, share) >= workers)
        else:
            workers, share = self._fill_gpus(least_cpus, shares, jobs, useful)
        sizes = [wanted.cpus] if wanted.cpus else range(most_cpus, 0, -1)
        return Placement(workers, next(c for c in sizes if self.room(c, share) >= workers), share)

    def _fill_gpus(
        self, cpus: int, shares: Sequence[float], jobs: int, useful: int
    ) -> tuple[int, float]:
        """Returns the count of workers nearest `useful` that leaves no GPU idle, and their share.

        Ray packs fractions onto as few GPUs as it can, so GPUs are shared only by a number of
        workers that fills them all.
        """
        largest, *smaller = shares
        if largest:
            useful = max(useful, Capacity(self.alive).room(cpus, largest))
        options = [(min(jobs, useful, self.room(cpus, largest)), largest)]
        for share in smaller:
            full = sum(node.gpu_room(share) for node in self.nodes if node.cpus >= cpus)
            if full == self.room(cpus, share) <= jobs:
                options.append((full, share))
        return min(options, key=lambda option: abs(math.log(option[0] / useful)))

    def _refusal(self, cpus: int, gpus: float) -> UsageError:
        needs = f"A worker needs {cpus} CPUs and {gpus:g} GPUs on one node"
        nodes = "; ".join(sorted({f"{n.cpus} CPUs with {n.gpus:g} GPUs" for n in self.nodes}))
        remedy = "Lower resources.cpus or resources.gpus, give --device cpu, or add such a node."
        if self.holders:
            return UsageError(
                f"{needs}, more than this cluster's services leave ({nodes}). Stop one of them:"
                f" {', '.join(self.holders)}. {remedy}"
            )
        return UsageError(
            f"{needs}, which this cluster can never give (its nodes: {nodes}). {remedy}"
        )


def require_lasting(out: Path) -> Path:
    """Refuses a place in a job's copy of its working directory, which Ray deletes."""
    if {"runtime_resources", "working_dir_files"} <= set(out.resolve().parts):
        raise UsageError(
            f"{out}: is in the job's working directory, which Ray deletes after the job."
            " Give a storage URI (s3://), or an absolute path on a disk that lasts."
        )
    return out
