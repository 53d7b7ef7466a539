"""`serve`, and `service` for programs that want to go on while it runs."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mitoray.cluster.embedded import embedded_ray
from mitoray.common.errors import UsageError
from mitoray.common.progress import notice
from mitoray.common.storage import as_path
from mitoray.pipeline.bundle import open_bundle

TOKEN_VARIABLE = "MITORAY_TOKEN"


@contextmanager
def service(model: str | Path, host: str = "127.0.0.1", port: int = 8000) -> Iterator[str]:
    """Serves `model` during the block, and gives its URL. Port 0 takes any free port."""
    bundle = open_bundle(as_path(model).absolute())
    bundle.in_memory()  # checks every file
    token = os.environ.get(TOKEN_VARIABLE) or None
    host = "127.0.0.1" if host == "localhost" else host
    port = _free_port(host, port, token)
    notice("Starting the service.")
    with embedded_ray():
        from ray import serve as ray_serve

        from mitoray.serving.deployments import APP_NAME, build_app, remove_app

        quiet = {"log_level": "WARNING", "enable_access_log": False}
        try:
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            ray_serve.run(build_app(bundle, token), name=APP_NAME, logging_config=quiet)
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            remove_app()


def serve(model: str | Path, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serves `model` until the process is interrupted. Prints the URL once it answers."""
    with service(model, host, port) as url:
        print(url, flush=True)
        notice(f"Serving {model}. The API is described at {url}/docs. Ctrl-C stops it.")
        while True:
            time.sleep(3600)


def client_headers() -> dict[str, str]:
    """What a request needs to be let in by a service of this process."""
    token = os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"Bearer {token}"} if token else {}


def _free_port(host: str, port: int, token: str | None) -> int:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise UsageError(f"'{host}' is not an IP address. Give one, such as 127.0.0.1.") from None
    if not address.is_loopback and token is None:
        raise UsageError(
            f"{host} is open to other machines. Set {TOKEN_VARIABLE} to a secret, which clients"
            " then send as a bearer token."
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error}). Try another --port.") from None
