"""Cleans up after a command that was killed outright, which Ray's agents outlive by minutes.

Run as `python watchdog.py FOLDER PID...`. It acts when its standard input closes.
"""

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def end(processes: Iterable[psutil.Process]) -> None:
    """Kills processes. psutil checks that each id still belongs to the same one."""
    processes = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)


if __name__ == "__main__":
    watched = []
    for pid in sys.argv[2:]:
        with suppress(psutil.NoSuchProcess):
            watched.append(psutil.Process(int(pid)))
    sys.stdin.read()
    end(watched)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
