"""The process that holds a private Ray's daemons, so that they can start beside other work.

It prints their address, and ends them when its standard input brings a line or closes. It closes
when the command is killed outright, which Ray's agents would otherwise outlive by minutes.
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


def hold_daemons(folder: str, cpus: int, gpus: int) -> None:
    """Runs a Ray of one node, with its files in `folder`, and deletes that afterwards."""
    from mitoray.cluster.ray_internals import start_daemons

    try:
        print(start_daemons(folder, cpus, gpus), flush=True)
        sys.stdin.readline()
    finally:
        end(psutil.Process().children(recursive=True))
        shutil.rmtree(folder, ignore_errors=True)
