"""The device that the work runs on, and the threads that share it."""

import ctypes
import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from mitoray.errors import MitorayError, UsageError
from mitoray.progress import log

DEVICES = ("cpu", "cuda")
_GPU_REMEDY = (
    "Install a torch build that suits this GPU and its driver (the default needs CUDA 13 and Turing"
    " or newer; see pytorch.org), and in Docker set NVIDIA_VISIBLE_DEVICES=all."
)

_reserved_cpus: int | None = None


class DeviceError(MitorayError):
    """A GPU that was asked for or reserved cannot be used. No later input would fare better."""


def reserve_cpus(count: int) -> None:
    """Keeps this process, a cluster's worker, to the CPUs that Ray has set aside for it."""
    global _reserved_cpus
    _reserved_cpus = count
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory. It is called only in mitoray's own processes.

    Otherwise each large array is returned to the system and the next one faulted in again, which
    takes a fifth of the time of training or detecting.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**28)


def release_freed_memory() -> None:
    """Frees what only reference cycles hold, and returns to the system what glibc has kept."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def cpu_count() -> int:
    """Returns the CPUs that this process may use, within its affinity and its container's quota."""
    import cv2

    return _reserved_cpus or cv2.getNumberOfCPUs()


def openmp_threads() -> int:
    """Returns the number of threads for torch and XGBoost.

    On macOS their wheels load two OpenMP runtimes, which crash when either starts a thread.
    """
    return 1 if sys.platform == "darwin" else cpu_count()


def check_device_name(device: str | None) -> None:
    if device is not None and device not in DEVICES:
        raise UsageError(f"There is no device '{device}'. Give --device cpu or cuda.")


def choose_device(wanted: str | None) -> str:
    """Returns `wanted` once it is known to work here. Without one, a GPU if that works."""
    check_device_name(wanted)
    if wanted == "cuda":
        require_gpu("A GPU was asked for")
    if wanted:
        return wanted
    if not _has_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "cpu"
    if fault := find_gpu_fault():
        log.warning(f"This machine's GPU cannot be used ({fault}). {_GPU_REMEDY}")
        return "cpu"
    return "cuda"


def require_gpu(reason: str) -> None:
    if fault := find_gpu_fault():
        raise DeviceError(
            f"{reason}, but none can be used ({fault}). {_GPU_REMEDY} Or give --device cpu."
        )


def find_gpu_fault() -> str | None:
    """Runs a kernel on the GPU, and returns the error if that fails.

    `torch.cuda.is_available` is true even for a GPU that this build of torch has no kernels for.
    """
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        return str(error).strip().splitlines()[0].partition(". ")[0]
    return None


def gpu_count(device: str) -> int:
    """Returns how many GPUs a command on `device` may spread over."""
    if device == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def announce_device(device: str) -> None:
    """Tells the user what this machine runs the networks on."""
    if device == "cpu":
        log.info(f"Device: cpu ({cpu_count()} available).")
        return
    import torch

    log.info(f"Device: cuda ({torch.cuda.get_device_name()}).")


def _has_driver() -> bool:
    """Tells whether NVIDIA's driver is installed, without the cost of importing torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


MOST_THREADS, MOST_THREADS_WITH_GPU = 6, 16
"""Each holds a tile in memory. On a CPU, the networks' own threads fill any further cores."""


class _Neighbours(threading.local):
    crowded = False
    """Other threads are filling the cores, so this one's networks should start none."""


this_thread = _Neighbours()


def thread_count(device: str) -> int:
    return min(MOST_THREADS if device == "cpu" else MOST_THREADS_WITH_GPU, cpu_count())


def split_chunks[Item](items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def map_in_threads[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], device: str = "cpu"
) -> Generator[Result, None, None]:
    """Yields `job` of each item, in order. Closing it drops the work that has not begun."""
    import cv2

    threads = min(thread_count(device), len(items))
    if threads < 2:
        yield from map(job, items)
        return
    crowded = threads == cpu_count()
    before = cv2.getNumThreads()
    pool = ThreadPoolExecutor(
        threads, initializer=setattr, initargs=(this_thread, "crowded", crowded)
    )
    cv2.setNumThreads(1)
    try:
        yield from pool.map(job, items)
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(before)
