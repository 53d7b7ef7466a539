"""One command at a time in a folder, on a disk or in an object store."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from mitoray.common.errors import MitorayError
from mitoray.common.files import read_if_present, taken_over, write_atomically
from mitoray.common.progress import notice
from mitoray.common.storage import is_remote, make_folder

LOCK = ".lock"
BEAT_S, SILENT_BEATS = 2.0, 10


def exclusive(folder: Path, wait: bool = False) -> AbstractContextManager[None]:
    """Holds the folder for the block. If another command has it, this waits or is refused."""
    return (_leased if is_remote(folder) else _locked)(folder / LOCK, wait)


def _in_use(path: Path) -> MitorayError:
    return MitorayError(
        f"{path.parent}: is in use by another mitoray command. Wait for it, or stop it."
    )


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    make_folder(path.parent)
    lock = filelock.FileLock(path, timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(path) from None
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> str:
    return (read_if_present(path) or b"").decode()


def _is_held(path: Path) -> bool:
    """The holder keeps rewriting the object, so one that stays the same has lost its holder."""
    seen = now = _read(path)
    for beat in range(SILENT_BEATS):
        if now != seen or not now:
            break
        if beat == 1:
            notice(f"{path.parent}: is locked. Checking whether that command still runs.")
        time.sleep(BEAT_S)
        now = _read(path)
    return now not in (seen, "")


def _take_lease(path: Path, name: str) -> bool:
    if _is_held(path):
        return False
    write_atomically(path, name)
    time.sleep(BEAT_S / 2)  # of two that wrote at once, the later keeps it
    return _read(path) == name


@contextmanager
def _leased(path: Path, wait: bool) -> Iterator[None]:
    name, done = uuid.uuid4().hex, threading.Event()
    while not _take_lease(path, name):
        if not wait:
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
