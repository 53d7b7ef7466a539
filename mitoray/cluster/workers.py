"""Where a command's stages run: in this process, or on Ray."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from operator import call
from pathlib import Path
from typing import Any

from mitoray.cluster.connection import is_ray_running, launch_embedded_ray
from mitoray.cluster.placement import GPU_SHARES, Capacity, Node, Placement, Resources
from mitoray.device import (
    announce_device,
    check_device_name,
    choose_device,
    gpu_count,
    map_in_threads,
)
from mitoray.errors import UsageError
from mitoray.progress import log, show_progress
from mitoray.storage import CheckpointStore


class Workers(ExitStack):
    """Runs jobs: on Ray if there is a cluster or several GPUs, and else in this process.

    A worker gets all that it needs with its job, and answers through Ray. Only images are read
    where it runs. `device` is the user's choice, and overrules `resources.gpus`.
    """

    def __init__(
        self,
        address: str | None,
        resources: Resources | None = None,
        device: str | None = None,
        all_gpus: bool = True,
    ) -> None:
        super().__init__()
        check_device_name(device)
        self.address, self.resources, self.all_gpus = address, resources or Resources(), all_gpus
        if device is None and self.resources.gpus is not None:
            device = "cuda" if self.resources.gpus else "cpu"
        self._wanted_device = device
        self._callers_ray = is_ray_running()
        self._connected = False
        self._join_embedded: Callable[[], None] | None = None

    @cached_property
    def device(self) -> str:
        """What the jobs run on. Left to itself, a cluster with any GPU uses its GPUs."""
        if self.address:
            return self._wanted_device or ("cuda" if self._has_gpus() else "cpu")
        if self._callers_ray and not self._wanted_device and not self._has_gpus():
            return "cpu"
        return choose_device(self._wanted_device)

    @cached_property
    def on_ray(self) -> bool:
        asked = self.address or self.resources != Resources()
        return bool(asked) or (self.all_gpus and gpu_count(self.device) > 1)

    def check(self, images: Sequence[Path] = (), scratch_bytes: int = 0) -> None:
        """Refuses now what would fail or wait for ever in the middle of the work."""
        if not self.on_ray:
            return
        least = self.place(1, 1, most_cpus=1)
        if self.resources.train_workers:
            self._place_group(1)
        if self.address:
            from mitoray.cluster.nodes import ensure_node

            ensure_node(least.cpus, least.gpus)
            self.check_nodes(images, scratch_bytes)
            if least.gpus:  # a worker tries its GPU as it starts
                list(_map_on_ray(str, [None], least))

    def check_nodes(self, images: Sequence[Path] = (), scratch_bytes: int = 0) -> None:
        """Refuses a cluster with a node that lacks this code, `images` or the temporary space."""
        from mitoray.cluster.nodes import check_nodes

        self.connect()
        check_nodes([path.absolute() for path in images], scratch_bytes)

    def announce_device(self) -> None:
        if self.address:
            log.info(f"Device: {self.device}, on the cluster's workers.")
        else:
            announce_device(self.device)

    def launch(self) -> None:
        """Lets a private Ray start beside this process's work, if there is no other to join."""
        if not (self.address or self._callers_ray or self._join_embedded):
            self._join_embedded = self.enter_context(launch_embedded_ray(gpu_count(self.device)))

    def connect(self) -> None:
        """Starts or joins Ray, if that is still to do."""
        if self._connected:
            return
        self.launch()
        if self.address:
            from mitoray.cluster.nodes import join_cluster

            self.enter_context(join_cluster(self.address))
        elif self._join_embedded:
            self._join_embedded()
        self._connected = True

    def take_turn(self) -> None:
        """Waits for a cluster's earlier commands, and keeps later ones waiting until this ends.

        A command claims the whole cluster, unless its resources bound its workers and their size.
        """
        if not self.address:
            return
        from mitoray.cluster.turns import take_turn

        self.connect()
        wanted, share = self.resources, 1.0
        if wanted.workers and wanted.cpus:
            gpus = (wanted.gpus or 1) if self.device == "cuda" else 0
            most = max(wanted.workers, wanted.train_workers or 1)
            share = min(1, most / max(1, self.capacity().room(wanted.cpus, gpus)))
        self.enter_context(take_turn(share))

    def capacity(self) -> Capacity:
        self.connect()
        from mitoray.cluster.nodes import read_capacity

        return read_capacity(self._node_types)

    def place(self, jobs: int, useful: int, most_cpus: int = 4) -> Placement:
        return self.capacity().place(self.resources, self.device, jobs, useful, most_cpus)

    def map[Item, Result](
        self,
        label: str,
        job: Callable[[Item], Result],
        items: Sequence[Item],
        worth: int = 16,
        if_fatal: Callable[[Item, str], Result] | None = None,
    ) -> Iterator[Result]:
        """Yields `job` of each item, in order. A worker is started for every `worth` items.

        An item that keeps killing its worker stops the work, unless `if_fatal` gives its result.
        """
        if not items:
            return iter(())
        if self.on_ray:
            placement = self.place(len(items), math.ceil(len(items) / worth))
            results = _map_on_ray(job, items, placement, if_fatal)
        else:
            results = _map_here(job, items, self.device, threaded=worth > 1)
        return iter(show_progress(label, len(items), self.enter_context(closing(results))))

    def call[Result](self, label: str, job: Callable[[], Result]) -> Result:
        """Runs one long job, on a whole GPU if there is one."""
        if not self.on_ray:
            return job()
        log.info(f"{label} on a worker.")
        (result,) = _map_on_ray(call, [job], self.place(1, 1, most_cpus=8))
        return result

    def train(
        self, job: Callable[[CheckpointStore], None], checkpoints: CheckpointStore, useful: int
    ) -> None:
        """Calls `job` with its checkpoints, here or on a group of up to `useful` GPUs."""
        if not self.on_ray:
            return job(checkpoints)
        from mitoray.cluster.pool import run_group

        run_group(job, self._place_group(useful), checkpoints)

    def _place_group(self, useful: int) -> Placement:
        """Sizes a group. All of it must run at once, and NCCL needs a whole GPU for each."""
        capacity = self.capacity()
        on_gpus = self.device == "cuda"
        room = capacity.room(self.resources.cpus or 1, int(on_gpus))
        count = self.resources.train_workers or min(useful if on_gpus else 1, room)
        if count <= 1:
            alone = self.resources.model_copy(update={"workers": 1})
            return capacity.place(alone, self.device, 1, 1, most_cpus=8)
        if count > room:
            raise UsageError(
                f"resources.train_workers is {count}, but there is room for {room} at once."
                " Lower it or resources.cpus, or add nodes."
            )
        wanted = Resources(workers=count, cpus=self.resources.cpus, gpus=1)
        return capacity.place(wanted, self.device, count, count, most_cpus=8)

    @cached_property
    def _node_types(self) -> Counter[Node]:
        if not (self.address or self._callers_ray):
            return Counter()
        from mitoray.cluster.nodes import find_node_types

        gpus = self.resources.gpus or GPU_SHARES[-1]
        return find_node_types(
            self.resources.cpus or 1, gpus if self._wanted_device == "cuda" else 0
        )

    def _has_gpus(self) -> bool:
        return any(node.gpu_room(GPU_SHARES[-1]) for node in self.capacity().nodes if node.cpus)


def _map_on_ray(*arguments: Any) -> Generator[Any, None, None]:
    from mitoray.cluster.pool import map_on_actors

    return map_on_actors(*arguments)


def _map_here(
    job: Callable[[Any], Any], items: Sequence[Any], device: str, threaded: bool
) -> Generator[Any, None, None]:
    yield job(items[0])  # alone, since it opens the networks
    yield from map_in_threads(job, items[1:], device) if threaded else map(job, items[1:])
