"""Brings a slide together with its job, its result and its review."""

import json
import os
import threading
from collections import OrderedDict
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from mitoray.errors import ConflictError, MitorayError
from mitoray.inference.counting import Basis
from mitoray.inference.results_folder import Receipt, Receipts
from mitoray.inference.review import Review, Standing
from mitoray.io.images import Box, resolve_mpp
from mitoray.io.review_log import ReviewLog, Source, list_logs, locate_log
from mitoray.serving.guard import word_for_http
from mitoray.serving.slides.jobs import Jobs
from mitoray.serving.slides.library import Library, Slide
from mitoray.serving.slides.tiles import OPEN_SLIDES, TILE_PX, open_slide
from mitoray.serving.slides.uploads import Uploads
from mitoray.storage import read_if_present, write_atomically

READERS = "mitoray.io.slides", "mitoray.io.tiff", "imagecodecs"
"""Imported at the start, so that the first view does not wait for them."""

State = Literal[
    "new", "queued", "counting", "cancelled", "failed", "counted", "in review", "confirmed"
]


class SlideRow(BaseModel, frozen=True):
    """A slide's state and, once it has a result, its figures with any review's.

    `needs_mpp` says that its count failed for want of the right resolution. `result` changes
    whenever the slide is counted in another way.
    """

    id: str
    name: str
    state: State
    progress: float | None = None
    error: str | None = None
    needs_mpp: bool = False
    model: str | None = None
    result: str | None = None
    standing: Standing | None = None


class SlideDetails(SlideRow, frozen=True):
    """`bounds` is the scanned part, in pixels. A `shallow` slide shows as a whole once counted."""

    size: tuple[int, int]
    bounds: Box
    mpp: float | None
    tile_px: int
    shallow: bool


class Desk:
    def __init__(self, library: Library, jobs: Jobs) -> None:
        self.library, self.jobs, self.uploads = library, jobs, Uploads(library.uploads)
        self._reviews: OrderedDict[str, tuple[object, Review]] = OrderedDict()
        self._result_files: dict[str, Path] = {}
        self._picture: tuple[object, np.ndarray | None] = None, None
        self._opening, self._decoding = threading.Lock(), threading.Lock()
        for reader in READERS:
            import_module(reader)

    def list_rows(self) -> list[SlideRow]:
        receipts, logs = Receipts(self.library.out), self._index_logs()
        return [self._describe(slide, receipts, logs) for slide in self.library.list_slides()]

    def describe(self, slide: Slide) -> SlideDetails:
        receipts, opened = Receipts(self.library.out), open_slide(slide.version)
        row = self._describe(slide, receipts, self._index_logs())
        mpp = receipt.row["mpp"] if (receipt := _find_receipt(slide, receipts)) else None
        with suppress(MitorayError):  # its count will say what is amiss
            mpp = mpp or resolve_mpp(slide.settle_mpp(None), opened.pyramid.stated, slide.name)
        raster = opened.at(mpp or 1)
        sizes = {"size": raster.size_px, "bounds": raster.bounds_px, "tile_px": TILE_PX}
        return SlideDetails(**dict(row), **sizes, mpp=mpp, shallow=opened.is_shallow)

    def _index_logs(self) -> dict[str | None, Path]:
        """Returns each review's log by its slide's fingerprint."""
        return {path.stem.rpartition("-")[2]: path for path in list_logs(self.library.out)}

    def _describe(self, slide: Slide, receipts: Receipts, logs: dict[str | None, Path]) -> SlideRow:
        row: dict[str, Any] = {"id": slide.id, "name": slide.name, "state": "new"}
        try:
            if receipt := _find_receipt(slide, receipts):
                standing = self._find_standing(slide, receipt, logs.get(receipt.fingerprint))
                row |= {"standing": standing, "model": receipt.row["model"], "result": receipt.key}
                row["state"] = "in review" if standing.revision else "counted"
                row["state"] = "confirmed" if standing.confirmed else row["state"]
        except (MitorayError, OSError) as error:
            return SlideRow(**row | {"state": "failed", "error": word_for_http(error)})
        job = self.jobs.jobs.get(slide.id)
        if job and not (job.state == "cancelled" and receipt):
            row |= job.model_dump(include={"state", "progress", "error", "needs_mpp"})
        return SlideRow(**row)

    def _find_standing(self, slide: Slide, receipt: Receipt, log: Path | None) -> Standing:
        """Returns a slide's figures. A review's are kept in a file, so that a list stays quick."""
        row = receipt.row
        if log is None:
            ends = [int(end) for end in (row["score_range"] or "").split(" to ") if end]
            score_range = (ends[0], ends[-1]) if ends else None
            figures = {"count": row["count"], "mitotic_score": row["mitotic_score"]}
            return Standing(**figures, score_range=score_range, confirmed=False, revision=0)
        file = self.library.out / ".mitoray" / f"{receipt.id}.standing"
        version = [receipt.key, row["count"], log.stat().st_size]
        kept_for, figures = json.loads(read_if_present(file) or "[null, null]")
        if kept_for != version:
            figures = self.open_review(slide).tally().model_dump(include=set(Standing.model_fields))
            write_atomically(file, json.dumps([version, figures]))
        return Standing(**figures)

    def open_review(self, slide: Slide) -> Review:
        """Returns a slide's review, or raises `ConflictError` if it has no result."""
        with self._opening:
            version, review = self._reviews.pop(slide.id, (None, None))
            if review is None or version != self._tell_version(slide):
                review = self._read_review(slide)
            self._reviews[slide.id] = self._tell_version(slide), review
            while len(self._reviews) > OPEN_SLIDES:
                self._reviews.popitem(last=False)
            return review

    def find_picture(self, slide: Slide) -> np.ndarray | None:
        """Returns the small picture of a counted slide, without the wait for its review."""
        with self._decoding:
            version, picture = self._picture
            if version != slide.version:
                receipts = Receipts(self.library.out)
                receipt = _find_receipt(slide, receipts)
                if not (packed := receipt and receipts.read_basis(receipt)):
                    return None
                self._picture = _, picture = slide.version, Basis.unpack_picture(packed)
            return picture

    def _tell_version(self, slide: Slide) -> object:
        """Returns something that changes with the slide, and with its stored result."""
        file = self._result_files.get(slide.id)
        return slide.version, file and file.exists() and file.stat().st_mtime_ns

    def _read_review(self, slide: Slide) -> Review:
        out, receipts = self.library.out, Receipts(self.library.out)
        receipt = _find_receipt(slide, receipts)
        result = receipt and receipts.read_result(receipt)
        packed = receipt and receipts.read_basis(receipt)
        if not (receipt and result and packed):
            raise ConflictError(f"{slide.name}: has no result yet. Count it first.")
        self._result_files[slide.id] = receipts.locate_result(receipt)
        source = Source(
            path=str(slide.path),
            relative=os.path.relpath(slide.path, out),
            fingerprint=slide.fingerprint,
            mpp=result.mpp,
            case=slide.case,
        )
        log = ReviewLog(locate_log(out, slide.path, slide.fingerprint))
        return Review(result, Basis.unpack(packed), log, source)


def _find_receipt(slide: Slide, receipts: Receipts) -> Receipt | None:
    """Returns the entry of a slide's result, unless the slide has changed since."""
    receipt = receipts.look_up(slide.path)
    if not (receipt and receipt.key and (file := receipts.locate_result(receipt)).exists()):
        return None
    is_untouched = slide.path.stat().st_ctime <= file.stat().st_mtime
    return receipt if is_untouched or receipt.fingerprint == slide.fingerprint else None
