"""`serve`, and `service` for programs that want to go on while it runs."""

import ipaddress
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mitoray.cluster.workers import Workers
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.progress import notice
from mitoray.common.storage import as_path
from mitoray.pipeline.bundle import open_bundle
from mitoray.serving.guard import TOKEN_VARIABLE


@contextmanager
def service(
    model: str | Path, host: str = "127.0.0.1", port: int = 8000, address: str | None = None
) -> Iterator[str]:
    """Serves `model` during the block, and gives its URL. Port 0 takes any free port."""
    open_bundle(as_path(model).absolute()).in_memory()  # checks every file
    host = "127.0.0.1" if host == "localhost" else host
    port = _free_port(host, port, os.environ.get(TOKEN_VARIABLE) or None)
    callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    notice("Starting the service.")
    with Workers(address) as workers:
        workers.connect()
        workers.check()
        import ray
        from ray import serve as ray_serve

        from mitoray.serving import application

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        settings = application.AppSettings(model=str(model), **_replicas(shared=not address))
        app = application.build_app(settings, ray.get_runtime_context().get_node_id())
        try:
            options = {"host": host, "port": port}
            ray_serve.start(proxy_location="HeadOnly", http_options=options, logging_config=quiet)
            try:
                ray_serve.run(app, name=application.APP_NAME, logging_config=quiet)
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                raise MitorayError(
                    f"{model}: cannot be served ({cause}). Copy it again."
                ) from error
            host, port = application.listening_at()
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            application.remove_app(disconnect=not callers_ray)


def serve(
    model: str | Path, host: str = "127.0.0.1", port: int = 8000, address: str | None = None
) -> None:
    """Serves `model` until the process is interrupted. Prints the URL once it answers."""
    with service(model, host, port, address) as url:
        print(url, flush=True)
        notice(f"Serving {model}. Open {url} in a browser; the API is at /docs. Ctrl-C stops it.")
        while True:
            time.sleep(3600)


def client_headers() -> dict[str, str]:
    """What a request needs to be let in by a service of this process."""
    token = os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"Bearer {token}"} if token else {}


def _replicas(shared: bool) -> dict[str, Any]:
    """On one machine they share its cores. Either half may grow until it has all but one place."""
    from mitoray.cluster.placement import Capacity

    capacity = Capacity.of_cluster()
    gpus = 0.5 if capacity.room(1, 1) else 0
    if shared:
        return {"gpus": gpus, "max_replicas": max(1, capacity.room(1, 1))}
    cpus = next((count for count in (4, 2, 1) if capacity.room(count, gpus) >= 2), 0)
    return {"cpus": cpus, "gpus": gpus, "max_replicas": max(1, capacity.room(cpus or 1, gpus) - 1)}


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
