"""Loaders, which draw a sampler's crops ahead of the network that wants them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import cv2
from joblib.externals.loky import ProcessPoolExecutor

from mitoray.device import cpu_count, keep_freed_memory
from mitoray.training.crops import CropSampler

MOST_LOADERS = 16
LOADER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_own_sampler: CropSampler | None = None


def count_loaders(device: str) -> int:
    """Returns how many loaders keep up with a network on `device`."""
    wanted = cpu_count() // 4 if device == "cpu" else cpu_count() - 1
    return max(1, min(wanted, MOST_LOADERS))


class Loaders:
    """One thread or, since most of a crop's time is the interpreter's, several processes.

    They keep the sampler as it was when they started. `DataLoader`'s processes would need a main
    guard in users' scripts, and shared memory that containers often lack.
    """

    def __init__(self, sampler: CropSampler, count: int) -> None:
        self.count = count
        self.pool: Executor
        self.call: Callable[..., Any]
        if count == 1:
            self.pool = ThreadPoolExecutor(1)
            self.call = partial(_call, sampler)
        else:
            self.pool = ProcessPoolExecutor(
                count, initializer=_keep_sampler, initargs=(sampler,), env=LOADER_ENVIRONMENT
            )
            self.call = _call_own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.pool.shutdown()

    def map[Result](
        self, method: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]
    ) -> Iterator[Result]:
        """Yields what a method of the sampler returns for each tuple of arguments, in order."""
        futures = (self.pool.submit(self.call, method, *own) for own in arguments)
        queue: deque[Future[Result]] = deque(itertools.islice(futures, 2 * self.count))
        while queue:
            result = queue.popleft().result()
            queue.extend(itertools.islice(futures, 1))
            yield result


def _keep_sampler(sampler: CropSampler) -> None:
    global _own_sampler
    _own_sampler = sampler
    cv2.setNumThreads(1)
    keep_freed_memory()


def _call(sampler: CropSampler | None, method: Callable[..., Any], *arguments: Any) -> Any:
    return method(sampler, *arguments)


def _call_own(method: Callable[..., Any], *arguments: Any) -> Any:
    return _call(_own_sampler, method, *arguments)
