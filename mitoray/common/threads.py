"""Work spread over this process's cores. Decoders and networks release the interpreter."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2

from mitoray.common.device import cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_THREADS, MOST_THREADS_WITH_GPU = 6, 16
"""Each holds a tile in memory. On a CPU, the networks' own threads fill any further cores."""


class _Neighbours(threading.local):
    crowded = False
    """Other threads are filling the cores, so this one's networks should start none."""


this_thread = _Neighbours()


def thread_count(device: str) -> int:
    return min(MOST_THREADS if device == "cpu" else MOST_THREADS_WITH_GPU, cpu_count())


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def in_threads(
    job: Callable[[Item], Result], items: Sequence[Item], device: str = "cpu"
) -> Generator[Result, None, None]:
    """The results in order. Closing it drops the work that has not begun."""
    threads = min(thread_count(device), len(items))
    if threads < 2:
        yield from map(job, items)
        return
    crowded, before = threads == cpu_count(), cv2.getNumThreads()
    pool = ThreadPoolExecutor(
        threads, initializer=setattr, initargs=(this_thread, "crowded", crowded)
    )
    cv2.setNumThreads(1)
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(before)
