"""Paths and storage URIs, content keys, atomic writes and folder locks."""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Protocol, cast

import filelock
from pydantic import PlainSerializer, PlainValidator

from mitoray.errors import MitorayError
from mitoray.progress import log

Paths = str | Path | Sequence[str | Path]


def as_path(given: Any) -> Path:
    """Converts a path or a URI. A URI gives a `UPath`, which cannot be passed to `open`."""
    if not re.match(r"[a-zA-Z][\w+.-]+://", str(given)):
        return Path(given)
    from upath import UPath

    try:
        # Other commands write there too, so no listing may be remembered.
        path = UPath(str(given), use_listings_cache=False)
    except ValueError as error:
        raise MitorayError(f"{given}: {error}. Give a path, or a URI such as s3://.") from None
    return Path(path.path) if path.protocol == "file" else cast(Path, path)


def _validate_path(value: Any) -> Path:
    if not isinstance(value, str) and not hasattr(value, "iterdir"):
        raise ValueError("it is no path")
    return as_path(value)


StoredPath = Annotated[Path, PlainValidator(_validate_path), PlainSerializer(str, when_used="json")]


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def reach_path(given: str | Path) -> Path:
    """Converts a path or a URI as `as_path` does, and checks that its storage answers."""
    path = as_path(given)
    if is_remote(path):
        try:
            path.exists()
        except Exception as error:  # the stores' clients share no error type
            raise MitorayError(
                f"{path}: cannot be reached ({type(error).__name__}: {error}). Check the URI, your"
                " credentials, and that its driver is installed (for S3: the extra 'mitoray[s3]')."
            ) from error
    return path


def as_paths(given: Paths) -> list[Path]:
    listed: Any = [given] if isinstance(given, str) or hasattr(given, "iterdir") else given
    return [reach_path(path) for path in listed]


def make_folder(folder: Path) -> None:
    """Creates a local folder. In an object store it does nothing, lest a typo create a bucket."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def require_space(
    folder: Path, needed_bytes: int, other_remedy: str, work: str = "training"
) -> None:
    """Refuses work that would fill the disk of a local folder, which need not exist yet."""
    existing = next(filter(Path.exists, (folder.absolute(), *folder.absolute().parents)))
    if (free_bytes := shutil.disk_usage(existing).free) < needed_bytes:
        raise MitorayError(
            f"{folder}: has {free_bytes / 1e9:.2f} GB free, and {work} needs about"
            f" {needed_bytes / 1e9:.2f} GB. Free some space. {other_remedy}"
        )


def require_temporary_space(needed_bytes: int) -> None:
    require_space(Path(tempfile.gettempdir()), needed_bytes, "Or set TMPDIR to another disk.")


def read_whole(path: Any) -> bytes:
    """Reads a file in one request. `read_bytes` makes two, between which an object may change."""
    return bytes(path.fs.cat_file(path.path) if is_remote(path) else path.read_bytes())


def read_ranges(path: Any, starts: Sequence[int], length: int) -> list[bytes]:
    """Reads `length` bytes at each start. An open object would read 50 MiB ahead at each."""
    if is_remote(path):
        ends = [start + length for start in starts]
        return path.fs.cat_ranges([path.path] * len(starts), list(starts), ends, on_error="raise")
    with path.open("rb") as file:
        return [(file.seek(start), file.read(length))[1] for start in starts]


def read_matching(folder: Any, suffix: str) -> list[bytes]:
    """Reads each file in `folder` whose name ends in `suffix`; from a store, many at once."""
    paths = sorted(folder.glob(f"*{suffix}"))
    if is_remote(folder) and paths:
        return list(folder.fs.cat([path.path for path in paths]).values())
    return [path.read_bytes() for path in paths]


def list_remote_files(folder: Any) -> list[Path]:
    """Lists every object below `folder`, in one request."""
    prefix = folder.path.rstrip("/") + "/"
    names = (name.removeprefix(prefix) for name in folder.fs.find(prefix))
    return [folder / name for name in names if name and not name.endswith("/")]


KEY_LENGTH = 20
WHOLLY_FINGERPRINTED_BYTES = 2**23
_lost_leases: set[Path] = set()
"""Folders whose lock this process has lost to another command. It must write there no more."""


def compute_key(*parts: object) -> str:
    """Hashes `parts`, which must be JSON values, into a name for what is computed from them."""
    return digest_bytes(json.dumps(parts, sort_keys=True).encode())


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:KEY_LENGTH]


def digest_file(path: Path) -> str:
    if path.suffix.lower() == ".zarr":
        return _fingerprint_store(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def fingerprint_file(path: Path) -> str:
    """Hashes a file quickly: a large one by its size and 32 pieces, both ends among them."""
    if path.suffix.lower() == ".zarr":
        return _fingerprint_store(path)
    size, piece = path.stat().st_size, WHOLLY_FINGERPRINTED_BYTES // 32
    if size <= WHOLLY_FINGERPRINTED_BYTES:
        return digest_file(path)
    starts = [index * (size - piece) // 31 for index in range(32)]
    return digest_bytes(str(size).encode() + b"".join(read_ranges(path, starts, piece)))


def _fingerprint_store(folder: Path) -> str:
    """Hashes a folder that is one image, by the names of its files and by 32 of them."""
    files = (
        list_remote_files(folder) if is_remote(folder) else filter(Path.is_file, folder.rglob("*"))
    )
    names = sorted("/".join(path.parts[len(folder.parts) :]) for path in files)
    sampled = names[:: len(names) // 32 + 1]
    return compute_key(names, [fingerprint_file(folder / name) for name in sampled])


def read_if_present(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return read_whole(path)
    return None


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise MitorayError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def write_atomically(path: Path, content: bytes | str) -> None:
    """Writes a file so that it appears whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    if lost := _lost_leases.intersection(path.parents):
        raise MitorayError(
            f"{lost.pop()}: was taken over by another mitoray command. Let it finish."
        )
    try:
        if is_remote(path):
            path.write_bytes(data)  # an object appears whole
        else:
            _write_through_draft(path, data)
    except OSError as error:
        raise MitorayError(
            f"{path}: cannot be written ({error.strerror or error}). Check the path, its"
            " permissions and the free space, then repeat the command: finished work is kept."
        ) from error


def link_or_copy(source: Path, target: Path) -> None:
    """Gives `target` the content of a file that never changes, if possible without taking space."""
    if not is_remote(source) and not is_remote(target):
        make_folder(target.parent)
        with suppress(OSError):  # it exists, or this file system has no hard links
            return target.hardlink_to(source)
    write_atomically(target, read_whole(source))


def _write_through_draft(path: Path, data: bytes) -> None:
    make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


LOCK = ".lock"
BEAT_S, SILENT_BEATS = 2.0, 10


def lock_folder(folder: Path, wait: bool = False) -> AbstractContextManager[None]:
    """Holds the folder for the block. If another command has it, this waits or is refused."""
    return (_lease_object if is_remote(folder) else _lock_file)(folder / LOCK, wait)


def _in_use(path: Path) -> MitorayError:
    return MitorayError(
        f"{path.parent}: is in use by another mitoray command. Wait for it, or stop it."
    )


@contextmanager
def _lock_file(path: Path, wait: bool) -> Iterator[None]:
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
    """Tells whether a lease is alive. Its holder keeps rewriting it, so a dead one stays alike."""
    seen = now = _read(path)
    for beat in range(SILENT_BEATS):
        if now != seen or not now:
            break
        if beat == 1:
            log.info(f"{path.parent}: is locked. Checking whether that command still runs.")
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
def repeat_in_background(job: Callable[[], None], pause_s: float) -> Iterator[None]:
    """Calls `job` after every pause, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(pause_s):
            job()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def _lease_object(path: Path, wait: bool) -> Iterator[None]:
    name = uuid.uuid4().hex
    while not _take_lease(path, name):
        if not wait:
            raise _in_use(path)

    def beat() -> None:
        with suppress(Exception):  # the command's own writes report a store that is down
            if not _read(path).startswith(name):
                _lost_leases.add(path.parent)
            write_atomically(path, f"{name} {time.monotonic_ns()}")

    try:
        with repeat_in_background(beat, BEAT_S):
            yield
    finally:
        _lost_leases.discard(path.parent)
        if _read(path).startswith(name):
            path.unlink()


class CheckpointStore(Protocol):
    """Holds a job's latest checkpoint."""

    def read(self) -> bytes | None: ...

    def write(self, content: bytes) -> None: ...
