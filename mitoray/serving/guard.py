"""What is decided from a request's head, and how long its body may take."""

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope

from mitoray.errors import MitorayError, ResolutionError

TOKEN_VARIABLE = "MITORAY_TOKEN"
MAX_UPLOAD_BYTES, MAX_HELD_BYTES = 256 * 2**20, 2**30
OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json")
SLIDE_PATHS = "/v1/slides", "/v1/uploads"
MAX_JSON_BYTES = 2**21
STALL_S, SLOWEST_BYTES_PER_S = 10, 2**14
BUSY = "The service is busy. Send the request again."
_CLOSE = {"Connection": "close"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class UnavailableError(MitorayError):
    """The request is sound, and may be sent again."""


def refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, _HEADERS.get(status))


def route_of(scope: Scope) -> str:
    """Returns the request's path below the application's own prefix."""
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


def word_for_http(error: Exception) -> str:
    """Returns an error's message, without the options of the command line."""
    if isinstance(error, ResolutionError):
        return f"{error.fault} Give the micrometres per pixel: about 0.25 at 40x, and 0.5 at 20x."
    return " ".join(str(error).split())


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address((host or "").removeprefix("::ffff:")).is_loopback
    return host == "localhost"


def _is_foreign(headers: Headers) -> bool:
    """Tells whether another site's page sent a request, directly or by a name that leads here."""
    host = headers.get("host", "localhost")
    with suppress(ValueError):
        is_own_page = urlsplit(headers.get("origin", f"//{host}")).netloc == host
        return not (is_own_page and _is_loopback(urlsplit(f"//{host}").hostname))
    return True


@dataclass
class Gate:
    """Admits or refuses requests by their token, their origin, their size and the load."""

    token: str | None
    max_requests: int
    requests: int = 0
    held_bytes: int = 0

    def refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        guarded = route_of(scope) not in OPEN_PATHS
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.encode("latin-1"), self.token.encode())
            if guarded and not (right and scheme.lower() == "bearer"):
                return refusal(401, "Send the service's token as 'Authorization: Bearer TOKEN'.")
        # Under `serve run` and `serve deploy` the address is Serve's, so each request is checked.
        elif _is_foreign(headers) if _is_loopback(scope["server"][0]) else guarded:
            return refusal(
                403,
                "Without a token, the service answers only on this machine and to its own page."
                f" Set {TOKEN_VARIABLE}.",
            )
        if "transfer-encoding" in headers:
            return refusal(411, "Send the upload with a Content-Length header.")
        if _size(scope) > (most := _limit_bytes(scope)):
            return refusal(413, f"The body is over {most >> 20} MiB. Upload a slide in parts.")
        if _needs_replica(scope) and self.requests >= self.max_requests:
            return refusal(503, BUSY)
        return None

    @contextmanager
    def admit(self, scope: Scope, receive: Receive) -> Iterator[Receive]:
        """Holds a place for a request, and gives the way to read its body.

        Only bytes that have arrived take room. A body that stalls or trickles is given up.
        """
        held, started = 0, time.monotonic()
        count = _needs_replica(scope)

        async def receive_in_time() -> Message:
            nonlocal held
            if held >= _size(scope):  # it waits for the client to leave, which may take any time
                return await receive()
            left_s = min(STALL_S, started + STALL_S + held / SLOWEST_BYTES_PER_S - time.monotonic())
            try:
                message = await asyncio.wait_for(receive(), max(left_s, 0.1))
            except TimeoutError:
                raise HTTPException(408, "The upload has stalled. Send it again.", _CLOSE) from None
            held += (size := len(message.get("body", b"")))
            self.held_bytes += size
            if self.held_bytes > MAX_HELD_BYTES and held > MAX_JSON_BYTES:
                raise HTTPException(503, BUSY, _HEADERS[503])
            return message

        self.requests += count
        try:
            yield receive_in_time
        finally:
            self.requests -= count
            self.held_bytes -= held


def _needs_replica(scope: Scope) -> bool:
    return scope["method"] == "POST" and not route_of(scope).startswith(SLIDE_PATHS)


def _limit_bytes(scope: Scope) -> int:
    return MAX_UPLOAD_BYTES if _needs_replica(scope) or scope["method"] == "PUT" else MAX_JSON_BYTES


def _size(scope: Scope) -> int:
    return int(Headers(scope=scope).get("content-length", 0))
