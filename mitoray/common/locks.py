"""One command at a time in a folder, on a disk or in an object store."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from mitoray.common.errors import MitorayError
from mitoray.common.files import taken_over, write_atomically
from mitoray.common.progress import notice
from mitoray.common.storage import is_remote, make_folder, read_whole

LOCK = ".lock"
BEAT_S, SILENT_BEATS = 2.0, 10


def exclusive(folder: Path) -> AbstractContextManager[None]:
    return (_leased if is_remote(folder) else _locked)(folder / LOCK)


def _in_use(path: Path) -> MitorayError:
    return MitorayError(
        f"{path.parent}: is in use by another mitoray command. Wait for it, or stop it."
    )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    make_folder(path.parent)
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(path) from None
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> str:
    with suppress(FileNotFoundError):
        return read_whole(path).decode()
    return ""


@contextmanager
def _leased(path: Path) -> Iterator[None]:
    """The holder keeps rewriting the object, so one that stays the same has lost its holder."""
    if seen := _read(path):
        notice(f"{path.parent}: is locked. Checking whether that command still runs.")
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_S)
            if _read(path) not in (seen, ""):
                raise _in_use(path)
    name, done = uuid.uuid4().hex, threading.Event()
    write_atomically(path, name)
    time.sleep(BEAT_S / 2)  # of two that wrote at once, the later keeps it
    if _read(path) != name:
        raise _in_use(path)

    def beat() -> None:
        while not done.wait(BEAT_S):
            with suppress(Exception):  # the command's own writes report a store that is down
                if not _read(path).startswith(name):
                    taken_over.add(path.parent)
                write_atomically(path, f"{name} {time.monotonic_ns()}")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        taken_over.discard(path.parent)
        if _read(path).startswith(name):
            path.unlink()
