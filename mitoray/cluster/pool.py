"""Runs jobs on Ray workers, which may start late and may die: item by item, or as one group."""

import heapq
import os
import socket
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from operator import call
from typing import Any

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mitoray.cluster.placement import Placement
from mitoray.cluster.ray_internals import fit_with_ray_train
from mitoray.errors import MitorayError
from mitoray.progress import log
from mitoray.storage import CheckpointStore

ATTEMPTS = 3
PATIENCE_S = 30


class _Worker:
    def start(self, job: Callable[[Any], Any], placement: Placement) -> None:
        placement.prepare_worker()
        self.job = job

    def run(self, item: Any) -> Any:
        return self.job(item)


def report_waiting(placement: Placement) -> None:
    log.info(
        f"Waiting for a node with {placement.cpus} CPUs and {placement.gpus:g} GPUs free."
        " The cluster is busy, or is still starting one."
    )


def dying_error(cause: str) -> MitorayError:
    return MitorayError(
        f"Workers keep dying ({cause}). If they lack memory, raise resources.cpus."
        " Repeat the command to resume."
    )


def map_on_actors(
    job: Callable[[Any], Any],
    items: Sequence[Any],
    placement: Placement,
    if_fatal: Callable[[Any, str], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yields `job` of each item, in order.

    An item goes only to a worker that is up, so none waits for a node, as it would in Ray's
    `ActorPool`. Once an item has killed `ATTEMPTS` workers, its result is `if_fatal(item, cause)`.
    """
    kind = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(_Worker)
    shared = ray.put(job)
    actors = []
    open_calls: dict[Any, tuple[Any, int | None]] = {}
    queue = list(range(len(items)))
    idle = []
    results: dict[int | None, Any] = {}
    deaths: Counter[int | None] = Counter()

    def start_worker() -> None:
        actors.append(kind.remote())
        open_calls[actors[-1].start.remote(shared, placement)] = actors[-1], None

    def note_death(index: int | None, error: Exception) -> None:
        """Counts a death, on the item `index` or, if that is None, while starting."""
        deaths[index] += 1
        cause = str(error).strip().splitlines()[-1]
        if isinstance(error, OutOfMemoryError):
            cause = "its node ran out of memory"
        if deaths[index] < ATTEMPTS * (placement.workers if index is None else 1):
            if index is not None:
                heapq.heappush(queue, index)
        elif index is not None and if_fatal:
            results[index] = if_fatal(items[index], cause)
        else:
            raise dying_error(cause) from error

    def collect(call: Any) -> None:
        actor, index = open_calls.pop(call)
        try:
            results[index] = ray.get(call)
            idle.append(actor)
        except (RayActorError, OutOfMemoryError) as error:
            ray.kill(actor)  # one that is only unreachable would keep its share
            note_death(index, error)
            start_worker()
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, MitorayError) else error from None

    try:
        for _ in range(placement.workers):
            start_worker()
        if not ray.wait(list(open_calls), timeout=PATIENCE_S, fetch_local=False)[0]:
            report_waiting(placement)
        for wanted in range(len(items)):
            while wanted not in results:
                collect(ray.wait(list(open_calls))[0][0])
                while idle and queue:
                    actor = idle.pop()
                    index = heapq.heappop(queue)
                    open_calls[actor.run.remote(items[index])] = actor, index
            yield results.pop(wanted)
    finally:
        for actor in actors:
            ray.kill(actor)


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

    rank = get_context().get_world_rank()
    size = get_context().get_world_size()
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
