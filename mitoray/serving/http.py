"""The HTTP interface."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from ray import serve

from mitoray.common.errors import MitorayError, TooLargeError
from mitoray.pipeline.manifest import Manifest
from mitoray.pipeline.results import Classification, Detections

MAX_UPLOAD_BYTES = 256 * 2**20
OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")
Mpp = Annotated[float | None, Form(description="Micrometres per pixel of the upload.")]


class ModelInfo(BaseModel, frozen=True):
    """Nothing of the training cases, whose names may identify patients."""

    model: str
    positive: tuple[str, ...]
    segmenter: str | None
    backbone: str
    classifiers: list[str]
    threshold: float
    synthetic: bool

    @classmethod
    def of(cls, manifest: Manifest) -> "ModelInfo":
        return cls(
            model=manifest.model_id,
            positive=manifest.positive,
            segmenter=manifest.segmenter.shape.name if manifest.segmenter else None,
            backbone=manifest.backbone.shape.name,
            classifiers=list(dict.fromkeys(member.kind for member in manifest.members)),
            threshold=manifest.decision.threshold,
            synthetic=manifest.origin.synthetic,
        )


class Backend:
    """What the routes need of the replica that runs them."""

    info: ModelInfo
    token: str | None

    async def answer(self, content: bytes, mpp: float | None, name: str, centre: bool) -> Any:
        raise NotImplementedError


def _backend() -> Backend:
    return serve.get_replica_context().servable_object


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


async def _guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
    """Decides from the headers, before the body is parsed."""
    token = _backend().token
    given = request.headers.get("authorization", "").encode()
    guarded = token and request.scope["path"] not in OPEN_PATHS
    if guarded and not secrets.compare_digest(given, f"Bearer {token}".encode()):
        return _refusal(401, "Send the service's token as 'Authorization: Bearer TOKEN'.")
    if "transfer-encoding" in request.headers:
        return _refusal(411, "Send the upload with a Content-Length header.")
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        return _refusal(413, f"The upload is over {MAX_UPLOAD_BYTES >> 20} MiB. Send it in parts.")
    return await proceed(request)


def build_api() -> FastAPI:
    api = FastAPI(title="mitoray", summary="Finds mitotic figures in H&E images, for research.")
    api.middleware("http")(_guard)

    @api.exception_handler(MitorayError)
    async def refuse(request: Request, error: MitorayError) -> Response:
        return _refusal(413 if isinstance(error, TooLargeError) else 422, str(error))

    @api.post("/v1/detect", response_model=Detections)
    async def detect(file: UploadFile, mpp: Mpp = None) -> Any:
        """Finds the mitoses in a field."""
        return await _backend().answer(await file.read(), mpp, file.filename or "file", False)

    @api.post("/v1/classify", response_model=Classification)
    async def classify(file: UploadFile, mpp: Mpp = None) -> Any:
        """Judges the cell in the middle of a patch."""
        return await _backend().answer(await file.read(), mpp, file.filename or "file", True)

    @api.get("/v1/model")
    async def model() -> ModelInfo:
        return _backend().info

    @api.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return api
