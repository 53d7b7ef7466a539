"""Where the work runs."""

import ctypes
import functools
import os
import sys

_share: tuple[int, bool] | None = None


def reserve(cpus: int, gpu: bool) -> None:
    """Keeps this process, a cluster's worker, to what Ray has set aside for it."""
    global _share
    _share = cpus, gpu
    keep_freed_memory()


def keep_freed_memory() -> None:
    """For mitoray's own processes. glibc would return each large array to the system and fault
    the next one in again, which takes a fifth of the time of training or detecting."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**28)


@functools.cache
def gpu_count() -> int:
    """Asks for the driver first, so that a machine without one never pays for importing torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def best_device() -> str:
    return "cuda" if (_share is None or _share[1]) and gpu_count() else "cpu"


def cpu_count() -> int:
    if _share:
        return _share[0]
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
