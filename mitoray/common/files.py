"""Content keys, and results that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mitoray.common.errors import MitorayError

KEY_LENGTH = 20


def key_of(*parts: object) -> str:
    """A name for whatever is computed from `parts`, which must be JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MitorayError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def _draft_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{uuid.uuid4().hex}.draft")


def write_atomically(path: Path, content: bytes | str) -> None:
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` if the block ends well."""
    draft = _draft_of(path)
    draft.mkdir()
    try:
        yield draft
        for file in draft.iterdir():
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
