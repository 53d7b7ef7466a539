"""Content keys, and results that appear whole or not at all."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

from mitoray.common.errors import MitorayError
from mitoray.common.storage import is_remote, make_folder, read_ranges, read_whole

KEY_LENGTH = 20
WHOLLY_FINGERPRINTED_BYTES = 2**23
taken_over: set[Path] = set()
"""Folders whose lock this process has lost to another command. It must write there no more."""


def key_of(*parts: object) -> str:
    """A name for whatever is computed from `parts`, which must be JSON values."""
    return digest_bytes(json.dumps(parts, sort_keys=True).encode())


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:KEY_LENGTH]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def fingerprint_of(path: Path) -> str:
    """Tells files of gigabytes apart at once: by their size and 32 pieces, both ends among them."""
    size, piece = path.stat().st_size, WHOLLY_FINGERPRINTED_BYTES // 32
    if size <= WHOLLY_FINGERPRINTED_BYTES:
        return digest_of(path)
    starts = [index * (size - piece) // 31 for index in range(32)]
    return digest_bytes(str(size).encode() + b"".join(read_ranges(path, starts, piece)))


def read_if_present(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return read_whole(path)
    return None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MitorayError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def write_atomically(path: Path, content: bytes | str) -> None:
    data = content.encode() if isinstance(content, str) else content
    for folder in taken_over.intersection(path.parents):
        raise MitorayError(f"{folder}: was taken over by another mitoray command. Let that finish.")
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
