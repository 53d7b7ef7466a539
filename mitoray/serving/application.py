"""Puts the three deployments together."""

import os
from typing import Any

from pydantic import Field
from ray import serve

from mitoray.common.settings import Settings
from mitoray.common.storage import as_path, is_remote
from mitoray.serving.guard import TOKEN_VARIABLE
from mitoray.serving.halves import Classification, Segmentation
from mitoray.serving.ingress import Ingress

HEALTH = {
    "health_check_period_s": 1,
    "health_check_timeout_s": 60,
    "graceful_shutdown_wait_loop_s": 0.2,
}


class AppSettings(Settings):
    """`cpus` and `gpus` are what each replica reserves. Under one CPU, it shares its node's."""

    model: str
    cpus: float = Field(0, ge=0)
    gpus: float = Field(0, ge=0, le=1)
    max_replicas: int = Field(1, ge=1)
    max_requests: int = Field(48, ge=1)


def build_app(settings: AppSettings, node: str | None = None) -> Any:
    """The ingress alone reads the model: on `node`, or else (but for a URI) on the head."""
    model, beside_model = as_path(settings.model).absolute(), dict[str, Any]()
    if node:
        beside_model = {"label_selector": {"ray.io/node-id": node}}
    elif not is_remote(model):
        beside_model = {"resources": {"node:__internal_head__": 0.001}}

    def half(kind: type, busy: int) -> Any:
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
    halves = half(Segmentation, busy=3), half(Classification, busy=4)
    token = os.environ.get(TOKEN_VARIABLE) or None
    return ingress(Ingress).bind(*halves, str(model), token, settings.max_requests)
