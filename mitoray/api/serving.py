"""`serve`, and `service` for programs that want to go on while it runs."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from mitoray.cluster.connection import is_ray_running
from mitoray.cluster.workers import Workers
from mitoray.errors import MitorayError, UsageError
from mitoray.inference.head_models import open_model
from mitoray.inference.pipeline import Pipeline
from mitoray.progress import log
from mitoray.serving.guard import TOKEN_VARIABLE
from mitoray.serving.slides.library import check_folders
from mitoray.storage import make_folder


@contextmanager
def service(
    model: str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    address: str | None = None,
    device: str | None = None,
    *,
    atypical: str | Path | None = None,
    slides: str | Path | None = None,
    out: str | Path | None = None,
) -> Iterator[str]:
    """Serves a model over HTTP during a `with` block, and yields its URL.

    Args:
        model: "pretrained", a bundle or a run folder.
        host: An IP address. One beyond loopback needs a secret in MITORAY_TOKEN.
        port: A port, or 0 for any free one.
        address: A Ray cluster to work on, as HOST:PORT or "auto".
        device: "cpu" or "cuda". By default, a GPU if one works.
        atypical: A model of atypical patches, to take the place of that head.
        slides: A folder of slides, to count and to review in the page.
        out: The folder for their results, their reviews and any uploads.

    Raises:
        MitorayError: The model is damaged, or the address cannot be used.
    """
    Pipeline(open_model(model, atypical).in_memory()).open()  # Serve would try for a minute
    folders = check_folders(slides, out)
    host = "127.0.0.1" if host == "localhost" else host
    _check_host(host)
    if folders:
        make_folder(folders[1])
    callers_ray = is_ray_running()
    if not (address or callers_ray):  # on a cluster, the port may be that of its running Serve
        port = _free_port(host, port)
    with Workers(address, device=device) as workers, ExitStack() as stack:
        if workers.device == "cuda":
            workers.check(folders or ())
        elif address:  # its replicas can do without a free CPU
            workers.check_nodes(folders or ())
        workers.announce_device()
        log.info("Starting the service.")
        workers.connect()
        import ray

        from mitoray.cluster.ray_internals import forget_serve_client
        from mitoray.serving import application

        if not callers_ray:
            stack.callback(forget_serve_client)
        sizes = application.size_replicas(
            workers.capacity(), workers.device, bool(address), bool(folders)
        )
        settings = application.AppSettings(
            model=str(model),
            atypical=atypical and str(atypical),
            slides=slides and str(slides),
            out=out and str(out),
            **sizes,
        )
        app = application.build_app(settings, ray.get_runtime_context().get_node_id())
        try:
            url = stack.enter_context(
                application.host_app(app, host, port, partial(_free_port, host, port))
            )
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise MitorayError(f"{model}: cannot be served ({cause}). Copy it again.") from error
        yield url


def serve(
    model: str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    address: str | None = None,
    device: str | None = None,
    *,
    atypical: str | Path | None = None,
    slides: str | Path | None = None,
    out: str | Path | None = None,
) -> None:
    """Serves a model as `service` does until the process is interrupted, and prints its URL."""
    with service(
        model, host, port, address, device, atypical=atypical, slides=slides, out=out
    ) as url:
        print(url, flush=True)
        log.info(f"Serving {model}. Open {url} in a browser; the API is at /docs. Ctrl-C stops it.")
        while True:
            time.sleep(3600)


def client_headers() -> dict[str, str]:
    """Returns the headers that a request needs to be let in by a service of this process."""
    token = os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"Bearer {token}"} if token else {}


def _check_host(host: str) -> None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise UsageError(f"'{host}' is not an IP address. Give one, such as 127.0.0.1.") from None
    if not address.is_loopback and not os.environ.get(TOKEN_VARIABLE):
        raise UsageError(
            f"{host} is open to other machines. Set {TOKEN_VARIABLE} to a secret, which clients"
            " then send as a bearer token."
        )


def _free_port(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}:{port} ({error}). Try another --port.") from None
