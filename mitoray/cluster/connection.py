"""A private Ray that stays on this machine and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mitoray.cluster import watchdog
from mitoray.device import cpu_count


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collects stop signals, and delivers the first when the block ends.

    Ray can swallow Ctrl-C, or leave a process behind. This also undoes what the block does to the
    signals' handlers.
    """
    arrived: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for stop in (signal.SIGINT, signal.SIGTERM):
            handlers[stop] = signal.getsignal(stop)
            if handlers[stop] != signal.SIG_IGN:
                signal.signal(stop, lambda number, _: arrived.append(number))
    try:
        yield arrived
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def is_embedded() -> bool:
    """Tells whether this process belongs to a Ray that `start_embedded_ray` started."""
    return "MITORAY_EMBEDDED" in os.environ


def restore_home() -> None:
    """Gives a worker of the embedded Ray the user's home back, where storage credentials lie."""
    if is_embedded():
        os.environ["HOME"] = os.environ["USERPROFILE"] = os.environ["MITORAY_EMBEDDED"]


def is_ray_running() -> bool:
    """Tells whether this program has started or joined Ray, without importing it."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def start_embedded_ray(gpus: int = 0) -> Iterator[None]:
    """Runs Ray for the block, with this process's CPUs and so many GPUs."""
    private = {
        "MITORAY_EMBEDDED": str(Path.home()),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: bind to loopback alone
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` Ray would copy the working folder
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    # Ray's socket paths must stay under 104 bytes, which a long TMPDIR would break.
    short = "/tmp" if os.name == "posix" else None
    with (
        tempfile.TemporaryDirectory(
            prefix="mitoray-", dir=short, ignore_cleanup_errors=True
        ) as home,
        set_environment(private),
        _run_ray(Path(home), gpus),
    ):
        yield


@contextmanager
def _run_ray(home: Path, gpus: int) -> Iterator[None]:
    import ray

    from mitoray.cluster.ray_internals import configure_driver

    # Without this file in its home, Ray asks cloud metadata servers where it runs, even with
    # usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    daemons_home = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    others = set(psutil.Process().children())
    daemons: set[psutil.Process] = set()
    with configure_driver(loopback=True):
        try:
            with set_environment(daemons_home), defer_signals():
                try:
                    ray.init(
                        address="local",
                        num_cpus=cpu_count(),
                        num_gpus=gpus,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _temp_dir=str(home),
                    )
                finally:
                    daemons = set(psutil.Process().children()) - others
            with _watch(home, daemons):
                yield
        finally:
            with defer_signals():
                started = _with_descendants(daemons)
                ray.shutdown()
                watchdog.end(started)  # workers outlive the shutdown for as long as they compute


@contextmanager
def _watch(home: Path, daemons: set[psutil.Process]) -> Iterator[None]:
    pids = [str(process.pid) for process in _with_descendants(daemons)]
    command = [sys.executable, "-P", watchdog.__file__, str(home), *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()


def _with_descendants(processes: set[psutil.Process]) -> list[psutil.Process]:
    family = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    return family
