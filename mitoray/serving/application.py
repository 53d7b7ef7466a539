"""Builds the Serve application, and runs it on a Ray Serve that others may share."""

import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from pydantic import Field
from ray import serve

from mitoray.cluster.placement import Capacity
from mitoray.cluster.ray_internals import HEAD, find_serve_client, list_ended_jobs
from mitoray.errors import UsageError
from mitoray.inference.bundle import locate_model
from mitoray.serving.deployments import Classification, Segmentation
from mitoray.serving.guard import TOKEN_VARIABLE
from mitoray.serving.ingress import Ingress, SlideWork
from mitoray.serving.slides.library import check_folders
from mitoray.settings import Settings
from mitoray.storage import as_path, is_remote

HEALTH = {
    "health_check_period_s": 1,
    "health_check_timeout_s": 60,
    "graceful_shutdown_wait_loop_s": 0.2,
}


class AppSettings(Settings):
    """The application's arguments.

    `cpus` and `gpus` are what each replica reserves. Under one CPU, it shares its node's.
    """

    model: str
    atypical: str | None = None
    slides: str | None = None
    out: str | None = None
    cpus: float = Field(0, ge=0)
    gpus: float = Field(0, ge=0, le=1)
    max_replicas: int = Field(1, ge=1)
    max_requests: int = Field(48, ge=1)


def build_app(settings: AppSettings, node: str | None = None) -> Any:
    """Builds the three deployments.

    The ingress alone reads the model: on `node`, or else (but for a URI) on the head.
    """
    model = locate_model(settings.model).absolute()
    atypical = settings.atypical and str(as_path(settings.atypical).absolute())
    beside_model = dict[str, Any]()
    if node:
        beside_model = {"label_selector": {"ray.io/node-id": node}}
    elif settings.slides or not is_remote(model):
        beside_model = {"resources": {HEAD: 0.001}}

    def deploy(kind: type, busy: int) -> Any:
        return serve.deployment(
            name=kind.__name__.lower(),
            ray_actor_options={"num_cpus": settings.cpus, "num_gpus": settings.gpus},
            # A replica queues calls itself. Serve would send each refused upload again and again.
            max_ongoing_requests=2 * settings.max_requests,
            autoscaling_config={
                "min_replicas": 1,
                "max_replicas": settings.max_replicas,
                "target_ongoing_requests": busy,
                "upscale_delay_s": 5,
                "downscale_delay_s": 120,
                "look_back_period_s": 15,
            },
            **HEALTH,
        )(kind).bind()

    ingress = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0, **beside_model},
        max_ongoing_requests=10_000,  # it refuses overload itself, which the proxy would queue
        max_surge_percent=100,  # in an update, the old one serves until the new one has started
        **HEALTH,
    )
    deployments = deploy(Segmentation, busy=3), deploy(Classification, busy=4)
    token = os.environ.get(TOKEN_VARIABLE) or None
    work = None
    if folders := check_folders(settings.slides, settings.out):
        reserved = {"num_cpus": settings.cpus, "num_gpus": settings.gpus}
        work = SlideWork(*folders, reserved, workers=max(1, settings.max_replicas // 2))
    return ingress(Ingress).bind(
        *deployments, str(model), atypical, token, settings.max_requests, work
    )


COMMANDS_APP = re.compile(r"(?P<job>[0-9a-f]{8})-[0-9a-f]{4}-mitoray")
"""A command's application is named after its Ray job, so it replaces no other."""

QUIET = {"log_level": "WARNING", "enable_access_log": False}
TOKEN_CPU = 0.01
"""Reserves next to nothing, but keeps a replica off a head that has no CPUs."""


def size_replicas(
    capacity: Capacity, device: str, shared: bool, slides: bool = False
) -> dict[str, Any]:
    """Returns the application's `cpus`, `gpus` and `max_replicas`.

    On a `shared` cluster, the two replicas of an idle service take no more than half of it.
    Under load, either deployment may grow until it has all but one place.
    """
    whole_gpus = capacity.room(1, 1) if device == "cuda" else 0
    if not shared:
        share = 0.25 if slides else 0.5  # which leaves room for the workers that count slides
        return {"gpus": share if device == "cuda" else 0, "max_replicas": max(1, whole_gpus)}
    gpus = 0 if device == "cpu" else 0.5 if whole_gpus > 1 else 0.25
    cpus = next((count for count in (4, 2, 1) if capacity.room(count, gpus) >= 4), 0)
    if cpus:
        return {"cpus": cpus, "gpus": gpus, "max_replicas": capacity.room(cpus, gpus) - 1}
    (head,) = (node for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])
    spare_head = not head["Resources"].get("CPU") and capacity.room(1, gpus)
    return {"cpus": TOKEN_CPU if spare_head else 0, "gpus": gpus}


@contextmanager
def host_app(app: Any, host: str, port: int, find_port: Callable[[], int]) -> Iterator[str]:
    """Runs `app` during the block, and gives its URL.

    `find_port` is asked for a free one if Serve has to be started. A Serve that a command started
    is shut down with its last application, which frees the port.
    """
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    _remove_orphans()
    client = find_serve_client()
    others = _routes() if client else {}
    ours_to_stop = not client or (others and all(map(COMMANDS_APP.fullmatch, others)))
    port = _shared_port(client.http_config, host, port, list(others)) if client else find_port()
    name = f"{ray.get_runtime_context().get_job_id()}-{secrets.token_hex(2)}-mitoray"
    prefix = f"/{name}" if "/" in others.values() else ""
    try:
        if not client:
            options = {"host": host, "port": port}
            serve.start(proxy_location="HeadOnly", http_options=options, logging_config=QUIET)
        serve.run(app, name=name, route_prefix=prefix or "/", logging_config=QUIET)
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}{prefix}"
    finally:
        if find_serve_client():
            serve.delete(name)  # lets open requests finish
            if ours_to_stop and not _routes():
                serve.shutdown()


def _routes() -> dict[str, str | None]:
    """Returns each application's route."""
    applications = find_serve_client().get_serve_details()["applications"]
    return {name: details["route_prefix"] for name, details in applications.items()}


def _remove_orphans() -> None:
    """Deletes the applications of commands that were killed outright."""
    if not find_serve_client():
        return
    ended = list_ended_jobs()
    named = filter(None, map(COMMANDS_APP.fullmatch, _routes()))
    orphans = [name.string for name in named if name["job"] in ended]
    for name in orphans:
        serve.delete(name)
    if orphans and not _routes():
        serve.shutdown()


def _shared_port(listening: Any, host: str, port: int, applications: list[str]) -> int:
    """Returns the port of a running Serve, which a second service can only share."""
    if host != listening.host or port not in (0, listening.port):
        raise UsageError(
            f"Ray Serve already listens on {listening.host}:{listening.port} on this cluster"
            f" (applications: {', '.join(applications) or 'none'}), and can have only one address."
            f" Give --host {listening.host} --port {listening.port} to serve beside them, or stop"
            " it with 'serve shutdown'."
        )
    return listening.port
