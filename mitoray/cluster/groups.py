"""Runs one job on a group of workers that train together, and brings their checkpoints home."""

import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from operator import call
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mitoray.cluster.placement import Placement
from mitoray.cluster.pool import ATTEMPTS, dying_error, map_on_actors
from mitoray.cluster.ray_internals import fit_with_ray_train
from mitoray.errors import MitorayError
from mitoray.progress import log
from mitoray.storage import CheckpointStore

RELAY_S = 0.2
PEER_TIMEOUT = timedelta(hours=2)
"""How long a worker waits for the others, which may still be filling their tile caches."""


class _Mailbox:
    """An actor beside the command. The workers need not see the run folder, but can reach this."""

    def __init__(self, content: bytes | None) -> None:
        self.content = content
        self.is_new = False

    def read(self) -> bytes | None:
        return self.content

    def write(self, content: bytes) -> None:
        self.content = content
        self.is_new = True

    def take_new(self) -> bytes | None:
        was_new, self.is_new = self.is_new, False
        return self.content if was_new else None


@dataclass(frozen=True)
class _RemoteCheckpoints:
    mailbox: Any

    def read(self) -> bytes | None:
        return ray.get(self.mailbox.read.remote())

    def write(self, content: bytes) -> None:
        ray.get(self.mailbox.write.remote(content))


def run_group(
    job: Callable[[CheckpointStore], None], placement: Placement, checkpoints: CheckpointStore
) -> None:
    """Calls `job` on every worker. If one dies, all start again from the latest checkpoint.

    Several workers run under Ray Train, in one `torch.distributed` process group. A single one is
    a plain actor, which starts sooner.
    """
    with _relay(checkpoints) as remote:
        if placement.workers == 1:
            list(map_on_actors(call, [partial(job, remote)], placement))
        else:
            _run_with_ray_train(partial(job, remote), placement)


@contextmanager
def _relay(checkpoints: CheckpointStore) -> Iterator[CheckpointStore]:
    """Yields checkpoints that a worker can use, and copies what it writes into `checkpoints`."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(_Mailbox).remote(checkpoints.read())
    done = threading.Event()

    def copy_new() -> None:
        while not done.wait(RELAY_S):
            with suppress(RayError):  # the workers report a mailbox that has died
                content = ray.get(mailbox.take_new.remote())
                try:
                    if content:
                        checkpoints.write(content)
                except MitorayError as error:
                    log.warning(f"Training goes on without this checkpoint. {error}")

    thread = threading.Thread(target=copy_new)
    thread.start()
    try:
        yield (remote := _RemoteCheckpoints(mailbox))
        last = remote.read()
    finally:
        done.set()
        ray.kill(mailbox)
        thread.join()
    if last:
        checkpoints.write(last)


def _run_with_ray_train(job: Callable[[], None], placement: Placement) -> None:
    from ray import train

    def work() -> None:
        placement.prepare_worker()
        with _join_process_group("nccl" if placement.gpus else "gloo"):
            job()

    resources = {"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {})
    scaling = train.ScalingConfig(
        num_workers=placement.workers, use_gpu=bool(placement.gpus), resources_per_worker=resources
    )
    with tempfile.TemporaryDirectory(prefix="mitoray-train-") as storage:
        retries = train.FailureConfig(max_failures=ATTEMPTS - 1)
        run = train.RunConfig(storage_path=storage, failure_config=retries)
        try:
            fit_with_ray_train(work, scaling_config=scaling, run_config=run)
        except train.TrainingFailedError as error:
            for cause in getattr(error, "worker_failures", {}).values():
                if isinstance(cause, MitorayError):
                    raise cause from None
            raise dying_error(str(error).strip().splitlines()[-1]) from error


@contextmanager
def _join_process_group(backend: str) -> Iterator[None]:
    """Joins the workers on their nodes' Ray addresses.

    Ray Train's torch backend would listen on every interface, even for a Ray on loopback.
    """
    from ray.train import collective, get_context
    from torch import distributed

    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", interface)
    address = descriptor = None
    if rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        address = listener.getsockname()[:2]
        descriptor = listener.detach()
    host, port = collective.broadcast_from_rank_zero(address)
    store = distributed.TCPStore(host, port, size, rank == 0, master_listen_fd=descriptor)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=PEER_TIMEOUT
    )
    yield
    distributed.destroy_process_group()
