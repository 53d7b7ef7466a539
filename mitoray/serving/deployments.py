"""The pipeline's two halves as deployments, behind an ingress."""

from typing import Any

from ray import cluster_resources, serve
from ray.serve import context
from ray.serve.handle import DeploymentHandle

from mitoray.cluster.embedded import come_home, is_embedded
from mitoray.common.device import gpu_count
from mitoray.common.errors import MitorayError
from mitoray.data.images import read_image
from mitoray.pipeline.bundle import Bundle
from mitoray.pipeline.pipeline import Pipeline, Proposal
from mitoray.pipeline.results import Classification, Detections
from mitoray.serving.http import Backend, ModelInfo, build_api

APP_NAME = "mitoray"


def _stay_on_loopback() -> None:
    """Serve opens each replica's own gRPC port on every interface, and has no setting for it."""
    if is_embedded():
        from ray.serve._private import replica

        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")


class Segmentation:
    """Decodes an upload and proposes candidates. A fault in the upload is returned, not raised."""

    def __init__(self, bundle: Bundle) -> None:
        _stay_on_loopback()
        come_home()
        self.pipeline = Pipeline(bundle)
        _ = self.pipeline.segmenter

    def propose(
        self, content: bytes, mpp: float | None, name: str, centre: bool
    ) -> Proposal | MitorayError:
        try:
            image = read_image(content, mpp, name)
            return (
                self.pipeline.propose_centre(image, name)
                if centre
                else self.pipeline.propose(image)
            )
        except MitorayError as error:
            return error


class Classifier:
    def __init__(self, bundle: Bundle) -> None:
        _stay_on_loopback()
        come_home()
        self.pipeline = Pipeline(bundle)
        _ = self.pipeline.embedder, self.pipeline.scorers

    def decide(self, proposal: Proposal, centre: bool) -> Detections | Classification:
        return (self.pipeline.classification if centre else self.pipeline.detections)(proposal)


@serve.ingress(build_api)
class Ingress(Backend):
    def __init__(
        self,
        segmentation: DeploymentHandle,
        classification: DeploymentHandle,
        info: ModelInfo,
        token: str | None,
    ) -> None:
        _stay_on_loopback()
        self.segmentation, self.classification = segmentation, classification
        self.info, self.token = info, token

    async def answer(self, content: bytes, mpp: float | None, name: str, centre: bool) -> Any:
        proposal = await self.segmentation.propose.remote(content, mpp, name, centre)
        if isinstance(proposal, MitorayError):
            raise proposal
        return await self.classification.decide.remote(proposal, centre)


def build_app(bundle: Bundle, token: str | None) -> Any:
    """No deployment reserves a CPU: the two halves take turns on all the cores."""

    def half(kind: type, name: str) -> Any:
        resources = {
            "num_cpus": 0,
            "num_gpus": 0.5 if gpu_count() and cluster_resources().get("GPU") else 0,
        }
        options = serve.deployment(name=name, ray_actor_options=resources, max_ongoing_requests=1)
        return options(kind).bind(bundle)

    ingress = serve.deployment(
        name="ingress", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=8
    )
    return ingress(Ingress).bind(
        half(Segmentation, "segmentation"),
        half(Classifier, "classification"),
        ModelInfo.of(bundle.manifest),
        token,
    )


def remove_app() -> None:
    """Lets open requests finish. `serve.shutdown` would end the caller's other applications too."""
    client = context._get_global_client(raise_if_no_controller_running=False)
    if client:
        serve.delete(APP_NAME)
        if is_embedded():  # Serve would take this client for that of the next embedded Ray
            client.shutdown_cached_handles()
            context._disconnect()
