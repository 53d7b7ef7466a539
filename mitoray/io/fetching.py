"""Downloads one file over HTTP, and continues it after an interruption."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from mitoray.errors import MitorayError
from mitoray.storage import make_folder

PAUSES_S = (1, 5, 20)
"""The waits before each further try."""

TIMEOUT_S = 60


class _RetryError(Exception):
    """The next request may fare better."""


def open_client() -> httpx.Client:
    """Returns a client for `fetch`. It asks for bytes as they are stored, which ranges count."""
    headers = {"Accept-Encoding": "identity"}
    return httpx.Client(headers=headers, follow_redirects=True, timeout=TIMEOUT_S)


def fetch(client: httpx.Client, url: str, target: Path, check: Callable[[Path], object]) -> None:
    """Downloads `url` into a hidden file, which becomes `target` once it is whole and checked.

    `check` raises `MitorayError` for wrong content, which is then discarded. What has arrived
    before any other fault is kept, and the next call asks only for the rest.
    """
    part = target.with_name(f".{target.name}.part")
    for pause_s in (*PAUSES_S, None):
        try:
            _receive(client, url, part)
            break
        except (httpx.RequestError, _RetryError) as error:
            if pause_s is None:
                cause = str(error) or type(error).__name__
                raise MitorayError(f"{url}: could not be fetched ({cause}).") from None
            time.sleep(pause_s)
    try:
        if not part.stat().st_size:
            raise MitorayError("The file is empty.")
        check(part)
    except MitorayError as error:
        part.unlink()
        raise MitorayError(f"{url}: did not give {target.name}. {error}") from None
    part.rename(target)


def _receive(client: httpx.Client, url: str, part: Path) -> None:
    """Completes `part`. The client itself refuses a body that falls short of its Content-Length."""
    have = part.stat().st_size if part.exists() else 0
    with client.stream("GET", url, headers={"Range": f"bytes={have}-"} if have else {}) as response:
        status = response.status_code
        answer = f"the server answered {status} {response.reason_phrase}".strip()
        span = response.headers.get("Content-Range", "")
        continues = status == httpx.codes.PARTIAL_CONTENT
        misplaced = continues and not span.startswith(f"bytes {have}-")
        if misplaced or status == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.unlink(missing_ok=True)
            raise _RetryError(answer)
        if response.is_server_error or status == httpx.codes.TOO_MANY_REQUESTS:
            raise _RetryError(answer)
        if status != httpx.codes.OK and not continues:
            raise MitorayError(f"{url}: {answer}.")
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise MitorayError(f"{url}: gave a web page in place of the file.")
        make_folder(part.parent)
        with part.open("ab" if continues else "wb") as file:
            file.writelines(response.iter_bytes())
            file.flush()
            os.fsync(file.fileno())
    total = span.rpartition("/")[2]
    if continues and total.isdecimal() and part.stat().st_size != int(total):
        raise _RetryError("the server sent only a part")
