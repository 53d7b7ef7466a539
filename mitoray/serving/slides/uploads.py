"""Slides that arrive in parts. An upload goes on where it stopped, also after a restart."""

import itertools
import re
import threading
import time
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field

from mitoray.errors import ConflictError, MitorayError, NotFoundError, UsageError
from mitoray.io.reading import check_standalone
from mitoray.storage import compute_key, fingerprint_file, require_space, write_atomically

LARGEST_BYTES = 2**37
ABANDONED_S = 7 * 24 * 3600


class Announcement(BaseModel, frozen=True, extra="forbid"):
    """A file to come. `version` tells it from another of its name and size, as a date does."""

    name: str = Field(min_length=1, max_length=200)
    size: int = Field(gt=0, le=LARGEST_BYTES)
    version: str = Field("", max_length=200)


class Receipt(BaseModel, frozen=True):
    """How many bytes have arrived and, once all have, the id of the slide."""

    id: str
    received: int
    slide: str | None = None


class Uploads:
    def __init__(self, folder: Path) -> None:
        self.folder, self.parts = folder, folder / ".parts"
        self._lock = threading.Lock()

    def announce(self, file: Announcement) -> Receipt:
        upload = compute_key(file.model_dump())
        _choose_name(file.name)
        with self._lock:
            self._remove_abandoned()
            part = self.parts / f"{upload}.part"
            received = part.stat().st_size if part.exists() else 0
            require_space(self.folder, file.size - received, "", work="the upload")
            write_atomically(part.with_suffix(".json"), file.model_dump_json())
            part.touch()
        return Receipt(id=upload, received=received)

    def add(self, upload: str, offset: int, content: bytes) -> tuple[int, Path | None]:
        """Adds a part. Returns the bytes so far and, after the last, the slide."""
        with self._lock:
            part = self._find(upload)
            file = Announcement.model_validate_json(part.with_suffix(".json").read_bytes())
            if offset != (received := part.stat().st_size):
                raise ConflictError(
                    f"{file.name}: {received} bytes have arrived. Go on from there."
                )
            if (received := offset + len(content)) > file.size:
                raise UsageError(f"{file.name}: was to have {file.size} bytes. Announce it again.")
            with part.open("ab") as stream:
                stream.write(content)
            return received, self._finish(part, file) if received == file.size else None

    def cancel(self, upload: str) -> None:
        with self._lock:
            _remove(self._find(upload))

    def _find(self, upload: str) -> Path:
        part = self.parts / f"{upload}.part"
        if not (upload.isalnum() and len(upload) < 99 and part.exists()):
            raise NotFoundError("There is no such upload. Announce it at /v1/uploads.")
        return part

    def _finish(self, part: Path, file: Announcement) -> Path:
        """Gives a whole file its name, and never that of another."""
        try:
            check_standalone(part, file.name)
        except MitorayError:
            _remove(part)
            raise
        name = _choose_name(file.name)
        others = (f"{name.stem}-{number}{name.suffix}" for number in itertools.count(2))
        for target in map(self.folder.joinpath, itertools.chain([name.name], others)):
            if not target.exists():
                part.rename(target)
                break
            if fingerprint_file(target) == fingerprint_file(part):
                break
        _remove(part)
        return target

    def _remove_abandoned(self) -> None:
        for part in self.parts.glob("*.part"):
            if time.time() - part.stat().st_mtime > ABANDONED_S:
                _remove(part)


def _remove(part: Path) -> None:
    part.unlink(missing_ok=True)
    part.with_suffix(".json").unlink(missing_ok=True)


def _choose_name(given: str) -> PurePosixPath:
    """Returns a file's name without any folder, and without what a file system would refuse."""
    name = re.sub(r'[<>:"|?*\x00-\x1f]', "_", re.split(r"[/\\]", given)[-1]).strip(". ~$")
    if not name.isprintable() or not 0 < len(name.encode()) <= 200:
        raise UsageError("That name cannot be a file's. Rename the slide.")
    return PurePosixPath(name)
