"""Where the work runs."""

import ctypes
import functools
import os
import sys


@functools.cache
def has_cuda() -> bool:
    """Asks for the driver first, so that a machine without one never pays for importing torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def best_device() -> str:
    return "cuda" if has_cuda() else "cpu"


def cpu_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
