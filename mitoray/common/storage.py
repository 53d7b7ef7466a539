"""Local paths and storage URIs, behind pathlib's interface."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import PlainSerializer, PlainValidator

from mitoray.common.errors import MitorayError

Paths = str | Path | Sequence[str | Path]


def as_path(given: Any) -> Path:
    """A URI gives a `UPath`, which has Path's methods but cannot be passed to `open`."""
    if not re.match(r"[a-zA-Z][\w+.-]+://", str(given)):
        return Path(given)
    from upath import UPath

    try:
        # Other commands write there too, so no listing may be remembered.
        path = UPath(str(given), use_listings_cache=False)
    except ValueError as error:
        raise MitorayError(f"{given}: {error}. Give a path, or a URI such as s3://.") from None
    return Path(path.path) if path.protocol == "file" else cast(Path, path)


def _validated(value: Any) -> Path:
    if not isinstance(value, str) and not hasattr(value, "iterdir"):
        raise ValueError("it is no path")
    return as_path(value)


StoredPath = Annotated[Path, PlainValidator(_validated), PlainSerializer(str, when_used="json")]


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def reachable(given: str | Path) -> Path:
    """As `as_path`, once its storage has answered."""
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
    return [reachable(path) for path in listed]


def make_folder(folder: Path) -> None:
    """An object store has no folders, and must not be given a bucket by a slip in a name."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def read_whole(path: Any) -> bytes:
    """In one request. `read_bytes` makes two, and fails if the object is replaced between them."""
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


def remote_files(folder: Any) -> list[Path]:
    """Every object below `folder`, in one listing."""
    prefix = folder.path.rstrip("/") + "/"
    names = (name.removeprefix(prefix) for name in folder.fs.find(prefix))
    return [folder / name for name in names if name and not name.endswith("/")]
