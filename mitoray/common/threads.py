"""Work spread over this process's cores. Decoders and networks release the interpreter."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mitoray.common.device import best_device, cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_THREADS = {"cpu": 6, "cuda": 16}
"""Each holds a tile in memory. On a CPU, the networks' own threads fill any further cores."""


def thread_count() -> int:
    return min(MOST_THREADS[best_device()], cpu_count())


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def in_threads(
    job: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result, None, None]:
    """The results in order. Closing it drops the work that has not begun."""
    threads = min(thread_count(), len(items))
    if threads < 2:
        yield from map(job, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)
