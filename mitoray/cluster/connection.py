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
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mitoray.device import cpu_count
from mitoray.errors import MitorayError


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
    """Tells whether this process belongs to a Ray that `launch_embedded_ray` started."""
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
    with launch_embedded_ray(gpus) as join:
        join()
        yield


@contextmanager
def launch_embedded_ray(gpus: int = 0) -> Iterator[Callable[[], None]]:
    """Lets Ray start in the background. Gives the function that waits for it, and joins it."""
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
        _run_head(home, gpus) as read_address,
        ExitStack() as connection,
    ):
        yield lambda: connection.enter_context(_join(read_address, home))


@contextmanager
def _run_head(home: str, gpus: int) -> Iterator[Callable[[], bytes]]:
    """Runs the process that holds the daemons. Gives the function that waits for their address."""
    # Without this file in its home, Ray's dashboard asks cloud metadata servers where it runs,
    # even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    daemons_home = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
    program = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}\n"
        "from mitoray.cluster.head import hold_daemons\n"
        f"hold_daemons({home!r}, {cpu_count()}, {gpus})"
    )
    head = subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | daemons_home,
        start_new_session=True,  # out of Ctrl-C's reach
    )
    assert head.stdout
    try:
        yield head.stdout.readline
    finally:
        with defer_signals():
            head.communicate(b"\n")  # a fork of this process would keep the pipe open


@contextmanager
def _join(read_address: Callable[[], bytes], home: str) -> Iterator[None]:
    import ray

    from mitoray.cluster.ray_internals import configure_driver

    if not (address := read_address().decode().strip()):
        raise MitorayError(
            "Ray could not start on this machine, for the cause above. It needs room in /tmp and"
            " in shared memory, and free ports on 127.0.0.1."
        )
    with configure_driver(loopback=True):
        try:
            with defer_signals():
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, _temp_dir=home)
            yield
        finally:
            with defer_signals():
                ray.shutdown()
