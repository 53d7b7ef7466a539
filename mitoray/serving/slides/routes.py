"""The routes for whole slides."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field

from mitoray.evaluation.case_report import SIDE_UM, render_case_report
from mitoray.inference.results import Detections, Exclusion
from mitoray.inference.review import Candidate, Tally
from mitoray.inference.review_exports import export_review
from mitoray.io.images import check_mpp
from mitoray.io.review_log import AreaKind, Verdict
from mitoray.serving.slides.desk import Desk, SlideDetails, SlideRow
from mitoray.serving.slides.library import Slide
from mitoray.serving.slides.tiles import encode_jpeg, open_slide
from mitoray.serving.slides.uploads import Announcement, Receipt

PATCH_PX = 160
Pixel = Annotated[float, Field(ge=-1e9, le=1e9)]
Outline = Annotated[list[tuple[Pixel, Pixel]], Field(min_length=3, max_length=20_000)]
Reviewer = Annotated[str, Field(min_length=1, max_length=80, pattern=r"^[^\x00-\x1f]+$")]
JPEG: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/jpeg": {}}}},
}
BYTES = {"requestBody": {"content": {"application/octet-stream": {}}, "required": True}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class Wish(_Body):
    """`mpp` overrules the slide's own resolution."""

    mpp: float | None = None


class Step(_Body):
    reviewer: Reviewer


class Ruling(Step):
    """A verdict on the cell at a place. To overrule another person's, give its `number`."""

    x: Pixel
    y: Pixel
    verdict: Verdict
    replaces: int | None = None


class Drawing(Step):
    kind: AreaKind
    outlines: Annotated[list[Outline], Field(min_length=1, max_length=200)]


class Undo(Step):
    """Takes back the reviewer's last step, or else the area with this number."""

    area: int | None = None


class ModelMarks(BaseModel, frozen=True):
    """What the model made of a slide. A review refers to `cells` by their index."""

    cells: list[Candidate]
    exclusions: list[Exclusion]
    mitotic_score: int | None
    score_range: tuple[int, int] | None
    mpp: float
    model: str


def _as_jpeg(content: bytes) -> Response:
    return Response(content, media_type="image/jpeg")


def build_slide_routes(find_desk: Callable[[], Desk]) -> APIRouter:
    """Builds the routes. Those that read or compute are plain functions, and so run in threads."""
    routes = APIRouter(tags=["slides"])

    async def find_slide(slide: str) -> Slide:
        library = find_desk().library
        return library.recall(slide) or await asyncio.to_thread(library.find, slide)

    Named = Annotated[Slide, Depends(find_slide)]

    @routes.get("/slides")
    def list_slides() -> list[SlideRow]:
        return find_desk().list_rows()

    @routes.get("/slides/{slide}")
    def describe(own: Named) -> SlideDetails:
        return find_desk().describe(own)

    @routes.post("/slides/{slide}/job", status_code=202)
    async def count(own: Named, wish: Wish | None = None) -> None:
        """Counts the slide in the background. Its `state` and `progress` follow that."""
        mpp = wish.mpp if wish else None
        find_desk().jobs.ask(own, None if mpp is None else check_mpp(mpp, own.name))

    @routes.delete("/slides/{slide}/job", status_code=204)
    async def cancel(own: Named) -> None:
        find_desk().jobs.cancel(own)

    @routes.get("/slides/{slide}/tiles/{halvings}/{column}/{row}", **JPEG)
    def tile(
        own: Named,
        halvings: Annotated[int, Path(ge=0, le=20)],
        column: Annotated[int, Path(ge=0)],
        row: Annotated[int, Path(ge=0)],
    ) -> Response:
        """A tile of the slide, once it has been halved so many times."""
        find_picture = partial(find_desk().find_picture, own)
        return _as_jpeg(open_slide(own.version).cut_tile(halvings, column, row, find_picture))

    @routes.get("/slides/{slide}/patch", **JPEG)
    def patch(
        own: Named,
        x: Annotated[float, Query(ge=0, le=1e9)],
        y: Annotated[float, Query(ge=0, le=1e9)],
    ) -> Response:
        """The 32 µm around a place in a counted slide."""
        mpp, opened = find_desk().open_review(own).result.mpp, open_slide(own.version)
        pixels = opened.at(mpp).view(np.array([x, y]) * mpp, PATCH_PX, SIDE_UM / PATCH_PX)
        return _as_jpeg(encode_jpeg(pixels))

    @routes.get("/slides/{slide}/result")
    def result(own: Named) -> Detections:
        """The model's result, as `detect` gives it."""
        return find_desk().open_review(own).result

    @routes.get("/slides/{slide}/cells")
    def cells(own: Named) -> ModelMarks:
        review = find_desk().open_review(own)
        shared = {name: value for name, value in review.result if name in ModelMarks.model_fields}
        return ModelMarks(cells=review.cells, **shared)

    @routes.get("/slides/{slide}/review")
    def tally(own: Named) -> Tally:
        return find_desk().open_review(own).tally()

    @routes.post("/slides/{slide}/decisions")
    def decide(own: Named, ruling: Ruling) -> Tally:
        """Saves a verdict on the nearest cell within 6 µm, or on a new cell, and counts again."""
        review = find_desk().open_review(own)
        review.decide(**ruling.model_dump())
        return review.tally()

    @routes.post("/slides/{slide}/areas")
    def outline(own: Named, drawing: Drawing) -> Tally:
        """Saves the tumour's outline, or an area in which every mitosis has been decided."""
        review = find_desk().open_review(own)
        review.outline(**drawing.model_dump())
        return review.tally()

    @routes.post("/slides/{slide}/undo")
    def undo(own: Named, step: Undo) -> Tally:
        review = find_desk().open_review(own)
        review.withdraw(**step.model_dump())
        return review.tally()

    @routes.get("/slides/{slide}/geojson")
    def geojson(own: Named) -> dict[str, Any]:
        """The review, for QuPath."""
        return export_review(find_desk().open_review(own))

    @routes.get("/slides/{slide}/report", response_class=HTMLResponse)
    def report(own: Named) -> str:
        """The case report, which prints on one page."""
        review, opened = find_desk().open_review(own), open_slide(own.version)
        return render_case_report(own.name, review, opened.at(review.result.mpp))

    @routes.post("/uploads")
    def announce(file: Announcement) -> Receipt:
        """Starts an upload, or tells how far the same one has come."""
        return find_desk().uploads.announce(file)

    @routes.put("/uploads/{upload}", openapi_extra=BYTES)
    async def add_part(
        upload: str, offset: Annotated[int, Query(ge=0)], request: Request
    ) -> Receipt:
        """Adds the body to an upload, at `offset`."""
        desk = find_desk()
        received, path = await asyncio.to_thread(
            desk.uploads.add, upload, offset, await request.body()
        )
        slide = await asyncio.to_thread(desk.library.identify, path) if path else None
        return Receipt(id=upload, received=received, slide=slide)

    @routes.delete("/uploads/{upload}", status_code=204)
    def drop(upload: str) -> None:
        find_desk().uploads.cancel(upload)

    return routes
