"""Where a command's stages run: in this process, or on Ray."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mitoray.cluster.embedded import embedded_ray
from mitoray.cluster.settings import Resources
from mitoray.common.device import gpu_count
from mitoray.common.progress import bar, notice
from mitoray.common.threads import in_threads

if TYPE_CHECKING:
    from mitoray.cluster.placement import Placement

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers(ExitStack):
    """Stages run on Ray when there is a cluster, or when this machine has GPUs to share out.

    A worker gets all that it needs with its job, and answers through Ray. Only images are read
    where it runs.
    """

    def __init__(
        self, address: str | None, resources: Resources | None = None, all_gpus: bool = True
    ) -> None:
        super().__init__()
        self.address, self.resources = address, resources or Resources()
        asked = self.resources != Resources()
        self.on_ray = bool(address) or asked or (all_gpus and gpu_count() > 1)
        self._connected = False

    def check(self, images: Sequence[Path] = ()) -> None:
        """Refuses now what would fail or wait for ever in the middle of the work."""
        if self.on_ray:
            self.place(1, 1)
        if self.address:
            from mitoray.cluster.joining import check_nodes

            check_nodes([path.absolute() for path in images])

    def connect(self) -> None:
        """Starts or joins Ray, if that is still to do."""
        if not self._connected:
            if self.address:
                from mitoray.cluster.joining import joined

                self.enter_context(joined(self.address))
            else:
                self.enter_context(embedded_ray())
            self._connected = True

    def place(self, jobs: int, useful: int, most_cpus: int = 4) -> "Placement":
        self.connect()
        from mitoray.cluster.placement import Capacity

        return Capacity.of_cluster().place(self.resources, jobs, useful, most_cpus)

    def map(
        self, label: str, job: Callable[[Item], Result], items: Sequence[Item], worth: int = 16
    ) -> Iterator[Result]:
        """In order. A worker keeps `job` between items, and is started for every `worth`."""
        if not items:
            return iter(())
        if self.on_ray:
            results = self._on_ray(job, items, math.ceil(len(items) / worth), most_cpus=4)
        else:
            results = self.enter_context(closing(_here(job, items, threaded=worth > 1)))
        return iter(bar(label, len(items), results))

    def call(self, label: str, job: Callable[[], Result]) -> Result:
        """One long job, on a whole GPU if there is one."""
        if not self.on_ray:
            return job()
        notice(f"{label} on a worker.")
        (result,) = self._on_ray(call, [job], 1, most_cpus=8)
        return result

    def _on_ray(self, job: Any, items: Sequence[Any], useful: int, most_cpus: int) -> Any:
        placement = self.place(len(items), useful, most_cpus)
        from mitoray.cluster.pool import pool_map

        return self.enter_context(closing(pool_map(job, items, placement)))


def _here(job: Callable[[Any], Any], items: Sequence[Any], threaded: bool) -> Any:
    yield job(items[0])  # alone, since it opens the networks
    yield from (in_threads if threaded else map)(job, items[1:])
