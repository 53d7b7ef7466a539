"""What is decided from a request's head, before any of its body is read."""

import ipaddress
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from mitoray.errors import MitorayError

TOKEN_VARIABLE = "MITORAY_TOKEN"
MAX_UPLOAD_BYTES, MAX_HELD_BYTES = 256 * 2**20, 2**30
OPEN_PATHS = ("/", "/healthz", "/docs", "/openapi.json")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class UnavailableError(MitorayError):
    """The request is sound, and may be sent again."""


def refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, _HEADERS.get(status))


def route_of(scope: Scope) -> str:
    """Returns the request's path below the application's own prefix."""
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


@dataclass
class Gate:
    """Admits or refuses requests by their token, their size and the load."""

    token: str | None
    max_requests: int
    requests: int = 0
    held_bytes: int = 0

    def refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        guarded = route_of(scope) not in OPEN_PATHS
        if guarded and self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.encode("latin-1"), self.token.encode())
            if not (right and scheme.lower() == "bearer"):
                return refusal(401, "Send the service's token as 'Authorization: Bearer TOKEN'.")
        # Under `serve run` and `serve deploy` the address is Serve's, so each request is checked.
        elif guarded and not _is_loopback(scope["server"][0]):
            return refusal(403, f"Beyond loopback the service needs a token. Set {TOKEN_VARIABLE}.")
        if "transfer-encoding" in headers:
            return refusal(411, "Send the upload with a Content-Length header.")
        if (size := _size(scope)) > MAX_UPLOAD_BYTES:
            return refusal(
                413, f"The upload is over {MAX_UPLOAD_BYTES >> 20} MiB. Send it in parts."
            )
        full = self.requests >= self.max_requests or self.held_bytes + size > MAX_HELD_BYTES
        if full and scope["method"] == "POST":
            return refusal(503, "The service is busy. Send the request again.")
        return None

    @contextmanager
    def admit(self, scope: Scope) -> Iterator[None]:
        size = _size(scope)
        count = scope["method"] == "POST"
        self.requests, self.held_bytes = self.requests + count, self.held_bytes + size
        try:
            yield
        finally:
            self.requests, self.held_bytes = self.requests - count, self.held_bytes - size


def _size(scope: Scope) -> int:
    return int(Headers(scope=scope).get("content-length", 0))
