"""The HTTP interface: its routes, answers and metrics."""

import collections
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from pydantic import BaseModel
from ray import serve
from starlette.formparsers import MultiPartParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mitoray import __version__
from mitoray.errors import ConflictError, MitorayError, NotFoundError, TooLargeError, UsageError
from mitoray.inference.bundle import Manifest
from mitoray.inference.results import Classification, Detections, Segmentation
from mitoray.io.images import FallbackMpp
from mitoray.serving.deployments import Upload
from mitoray.serving.front import render_page
from mitoray.serving.guard import (
    MAX_UPLOAD_BYTES,
    SLIDE_PATHS,
    Gate,
    UnavailableError,
    refusal,
    route_of,
    word_for_http,
)
from mitoray.serving.slides.desk import Desk
from mitoray.serving.slides.routes import build_slide_routes


class ModelInfo(BaseModel, frozen=True):
    """The served model. It omits the training cases, whose names may identify patients.

    `update_refused` says that what now lies at the model's place is broken, and is not served.
    `slides` says that the service has a folder of them.
    """

    model: str
    positive: tuple[str, ...]
    segmenter: str | None
    backbone: str
    classifiers: list[str]
    threshold: float
    synthetic: bool
    devices: dict[str, str]
    update_refused: bool
    slides: bool

    @classmethod
    def of(
        cls, manifest: Manifest, devices: dict[str, str], update_refused: bool, slides: bool
    ) -> "ModelInfo":
        networks = manifest.networks
        return cls(
            model=manifest.model_id,
            positive=manifest.positive,
            segmenter=networks.segmenter.config.name if networks.segmenter else None,
            backbone=networks.backbone.config.name if networks.backbone else "",
            classifiers=manifest.classifier_kinds,
            threshold=manifest.threshold,
            synthetic=manifest.origin.synthetic,
            devices=devices,
            update_refused=update_refused,
            slides=slides,
        )


class NamedClassification(Classification, frozen=True):
    image: str


class Classifications(BaseModel, frozen=True):
    """A row in `results` for each file, in order. A single file's also stands at the top."""

    label: str | None = None
    positive: bool | None = None
    probability: float | None = None
    atypical: float | None = None
    model: str
    results: list[NamedClassification]


class Health(BaseModel, frozen=True):
    """The service's state, with the running replicas of each deployment."""

    status: Literal["ok", "unavailable"]
    replicas: dict[str, int]


class Refusal(BaseModel, frozen=True):
    detail: str


SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "mitoray", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered.", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "Latency.", ["route"], buckets=SECONDS, **ours)
        self.detections = Counter("detections", "Mitoses found.", ["model"], **ours)


Mpp = Annotated[float | None, Form(description="Micrometres per pixel, in place of the file's.")]
Fallback = Annotated[float | None, Form(description="The same, only if the file lacks them.")]
Threshold = Annotated[float | None, Form(ge=0, le=1, description="In place of the model's own.")]
REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        400: "The body is not a form.",
        401: "The token is missing or wrong.",
        403: "The service has no token, and was called from another machine or site.",
        404: "There is no such slide or upload.",
        408: "The body has stalled.",
        409: "That does not fit the state of the slide, its review or the upload.",
        411: "The upload has no Content-Length.",
        413: "The upload has too many bytes or pixels.",
        422: "The upload or a field cannot be used.",
        503: "The service is busy. Retry-After says when to send the request again.",
    }.items()
}


STATUSES = {NotFoundError: 404, ConflictError: 409, TooLargeError: 413, UnavailableError: 503}


class Backend:
    """What the routes need of the replica that runs them."""

    gate: Gate
    metrics: Metrics
    desk: Desk | None
    info: Callable[..., ModelInfo]
    replicas: Callable[..., Awaitable[dict[str, int]]]
    detect: Callable[..., Awaitable[Detections]]
    segment: Callable[..., Awaitable[Segmentation]]
    classify: Callable[..., Awaitable[list[Classification]]]
    preview: Callable[..., Awaitable[tuple[bytes, tuple[int, int]]]]


def _backend() -> Backend:
    return serve.get_replica_context().servable_object


def _find_desk() -> Desk:
    if desk := _backend().desk:
        return desk
    raise NotFoundError("This service has no slides. Start it with --slides DIR --out DIR.")


async def _upload(file: UploadFile, mpp: float | None, fallback_mpp: float | None) -> Upload:
    """Reads an upload. Its name serves only in messages."""
    if mpp is None and fallback_mpp is not None:
        mpp = FallbackMpp(fallback_mpp)
    return Upload(await file.read(), file.filename or "file", mpp)


async def _check_form(request: Request) -> None:
    """Refuses a field that the route does not know, or that it would take only one of."""
    if request.method != "POST":
        return
    known = request.scope["route"].endpoint.__annotations__
    fields = [name for name in known if name != "return"]
    names = [name for name, _ in (await request.form()).multi_items()]
    for name in request.query_params:
        raise UsageError(f"{name}: is in the URL. Send it as a field of the form.")
    for name, count in collections.Counter(names).items():
        if name not in fields:
            raise UsageError(f"{name}: is no field of this route. It takes {', '.join(fields)}.")
        if count > 1 and known[name] != list[UploadFile]:
            raise UsageError(f"{name}: is given {count} times. Send it once for each request.")


def _build_image_routes() -> APIRouter:
    routes = APIRouter(dependencies=[Depends(_check_form)])

    @routes.post("/detect")
    async def detect(
        file: UploadFile,
        mpp: Mpp = None,
        fallback_mpp: Fallback = None,
        threshold: Threshold = None,
    ) -> Detections:
        """Finds the mitoses in a field."""
        result = await _backend().detect(await _upload(file, mpp, fallback_mpp), threshold)
        stored = _backend().info().threshold
        found = result.count
        if threshold is not None:
            found = sum(cell.probability >= stored for cell in result.detections)
        _backend().metrics.detections.labels(result.model).inc(found)
        return result

    @routes.post("/segment")
    async def segment(
        file: UploadFile, mpp: Mpp = None, fallback_mpp: Fallback = None
    ) -> Segmentation:
        """The segmenter's candidates and their mask, before the classifier has judged them."""
        return await _backend().segment(await _upload(file, mpp, fallback_mpp))

    @routes.post("/classify")
    async def classify(
        file: list[UploadFile], mpp: Mpp = None, fallback_mpp: Fallback = None
    ) -> Classifications:
        """Judges the cell in the middle of each patch. Repeat `file` for up to 1,000."""
        uploads = [await _upload(one, mpp, fallback_mpp) for one in file]
        answers = await _backend().classify(uploads)
        pairs = zip(uploads, answers, strict=True)
        rows = [NamedClassification(image=upload.name, **dict(answer)) for upload, answer in pairs]
        top = dict(answers[0]) if len(answers) == 1 else {"model": answers[0].model}
        return Classifications(results=rows, **top)

    @routes.post(
        "/preview", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
    )
    async def preview(file: UploadFile, mpp: Mpp = None, fallback_mpp: Fallback = None) -> Response:
        """The image as the model sees it, for formats that browsers cannot show."""
        jpeg, (width, height) = await _backend().preview(await _upload(file, mpp, fallback_mpp))
        return Response(jpeg, headers={"Image-Size": f"{width} {height}"}, media_type="image/jpeg")

    @routes.get("/model")
    async def model() -> ModelInfo:
        return _backend().info()

    return routes


PRIVATE = (b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")
"""Keeps patients' images out of a browser's cache."""


def _guard(app: ASGIApp, paths: set[str]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        backend = _backend()
        started = time.perf_counter()
        path = route_of(scope)
        route = next(filter(path.startswith, SLIDE_PATHS), path if path in paths else "other")

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                backend.metrics.requests.labels(route, message["status"]).inc()
                backend.metrics.seconds.labels(route).observe(time.perf_counter() - started)
                message["headers"] = [*message.get("headers", ()), *PRIVATE]
            await send(message)

        if refused := backend.gate.refusal(scope):
            return await refused(scope, receive, counted)
        with backend.gate.admit(scope, receive) as receive_in_time:
            try:
                return await app(scope, receive_in_time, counted)
            except Exception:
                backend.metrics.requests.labels(route, 500).inc()
                raise

    return guarded


def build_api() -> FastAPI:
    MultiPartParser.spool_max_size = MAX_UPLOAD_BYTES  # an upload never reaches the disk
    api = FastAPI(
        title="mitoray",
        summary="Finds mitotic figures in H&E images, for research.",
        version=__version__,
        redoc_url=None,
    )
    bearer = Depends(HTTPBearer(auto_error=False))  # for the docs: the gate checks it
    for routes in _build_image_routes(), build_slide_routes(_find_desk):
        api.include_router(routes, prefix="/v1", dependencies=[bearer], responses=REFUSALS)

    @api.exception_handler(MitorayError)
    async def refuse(request: Request, error: MitorayError) -> Response:
        return refusal(STATUSES.get(type(error), 422), word_for_http(error))

    @api.exception_handler(RequestValidationError)
    async def refuse_form(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"][1:2])) or "the body"
        return refusal(422, f"{field}: {fault['msg']}. Send it as /docs describes.")

    @api.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return render_page()

    @api.get(
        "/healthz",
        responses={503: {"model": Health, "description": "A deployment has no replica."}},
    )
    async def health(response: Response) -> Health:
        replicas = await _backend().replicas()
        response.status_code = 200 if all(replicas.values()) else 503
        return Health(status="ok" if all(replicas.values()) else "unavailable", replicas=replicas)

    @api.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        text = generate_latest(_backend().metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    api.add_middleware(_guard, paths={"/", "/metrics", *api.openapi()["paths"]})
    return api
