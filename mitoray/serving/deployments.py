"""The pipeline's two steps as deployments. A fault in an upload is returned, not raised.

Each call names its model, so that one request never meets two of them.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import ray
from ray import serve

from mitoray.cluster.connection import restore_home
from mitoray.cluster.ray_internals import keep_replica_on_loopback
from mitoray.device import (
    cpu_count,
    require_gpu,
    reserve_cpus,
    split_chunks,
    this_thread,
    thread_count,
)
from mitoray.errors import MitorayError, TooLargeError
from mitoray.inference import results
from mitoray.inference.candidates import Cells
from mitoray.inference.pipeline import PATCHES_AT_ONCE, Pipeline, read_patch
from mitoray.inference.scanning import Scan
from mitoray.io.reading import FIELD, open_raster, read_image

MODELS_KEPT = 2
MOST_PATCH_BYTES = 2**29
PREVIEW_PX = 8192
UPLOAD = replace(FIELD, remedy="Count it as a slide, or cut it into smaller images.")


@dataclass(frozen=True)
class Upload:
    content: bytes
    name: str
    mpp: float | None


@dataclass(frozen=True)
class Release:
    """A bundle in Ray's object store, from which a replica on any node can take it."""

    model: str
    bundle: Any


@dataclass(frozen=True)
class Served:
    """The model in use. Its `pipeline` has only the manifest, and never opens a network."""

    release: Release
    pipeline: Pipeline
    devices: dict[str, str]


def enter_replica() -> None:
    restore_home()
    keep_replica_on_loopback()


def enter_worker() -> str:
    """Fits this process to what Ray has set aside for it, and returns its device."""
    restore_home()
    assigned = ray.get_runtime_context().get_assigned_resources()
    reserve_cpus(int(assigned.get("CPU", 0)) or cpu_count())
    if not assigned.get("GPU"):
        return "cpu"
    require_gpu("Ray reserved a GPU for the service")
    return "cuda"


class _ModelDeployment:
    """A replica that holds the latest models, and runs their work on its threads."""

    def _open_parts(self, pipeline: Pipeline) -> None:
        pipeline.open()

    def __init__(self) -> None:
        enter_replica()
        self.device = enter_worker()
        cv2.setNumThreads(1)
        self.in_hand = 0
        self.pipelines: OrderedDict[str, Pipeline] = OrderedDict()
        self.opening = asyncio.Lock()
        self.threads = ThreadPoolExecutor(thread_count(self.device))

    async def open(self, release: Release) -> str:
        """Opens the model's networks, and returns the device that they are on."""
        if release.model not in self.pipelines:
            async with self.opening:
                if release.model not in self.pipelines:
                    pipeline = Pipeline(await release.bundle, self.device)
                    await asyncio.to_thread(self._open_parts, pipeline)
                    self.pipelines[release.model] = pipeline
        self.pipelines.move_to_end(release.model)
        while len(self.pipelines) > MODELS_KEPT:
            self.pipelines.popitem(last=False)
        return self.device

    async def _run(
        self, release: Release, job: Callable[[Pipeline], Any], requests: int = 1
    ) -> Any:
        await self.open(release)
        pipeline = self.pipelines[release.model]

        def work() -> Any:
            this_thread.crowded = min(self.in_hand, thread_count(self.device)) >= cpu_count()
            return _catch_fault(job, pipeline)

        self.in_hand += requests
        try:
            return await asyncio.wrap_future(self.threads.submit(work))
        finally:
            self.in_hand -= requests


def _catch_fault(job: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return job(*arguments)
    except MitorayError as error:
        return error


class Segmentation(_ModelDeployment):
    """Decodes a field and proposes candidates."""

    def _open_parts(self, pipeline: Pipeline) -> None:
        if pipeline.manifest.networks.segmenter:
            pipeline.extractor.open("segmenter")

    async def propose(self, release: Release, upload: Upload) -> Scan | MitorayError:
        return await self._run(release, lambda pipeline: _propose(pipeline, upload))

    async def segment(self, release: Release, upload: Upload) -> Any:
        def job(pipeline: Pipeline) -> results.Segmentation:
            return pipeline.list_candidates(_propose(pipeline, upload))

        return await self._run(release, job)

    async def preview(self, release: Release, upload: Upload) -> Any:
        def job(_: Pipeline) -> tuple[bytes, tuple[int, ...]]:
            image = read_image(upload.content, upload.mpp, upload.name)
            shown = image.at(max(image.mpp, image.size_um.max() / PREVIEW_PX)).pixels
            return bytes(cv2.imencode(".jpg", shown[..., ::-1])[1]), image.pixels.shape[1::-1]

        return await self._run(release, job)


def _propose(pipeline: Pipeline, upload: Upload) -> Scan:
    sizes = []

    def check_size(cells: Cells) -> Cells:
        sizes.append(sum(patches.nbytes for patches in cells.patches.values()))
        if sum(sizes) > MOST_PATCH_BYTES:
            raise TooLargeError(f"{upload.name}: has too many candidates. {UPLOAD.remedy}")
        return cells

    with open_raster(upload.content, upload.mpp, upload.name, UPLOAD) as raster:
        return pipeline.extractor.scanner.scan(raster, check_size)


class Classification(_ModelDeployment):
    """Judges candidates and patches, those of many requests in one batch."""

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=0, max_concurrent_batches=2)
    async def judge(self, releases: list[Release], groups: list[Cells]) -> list[Cells]:
        by_model = defaultdict(list)
        for index, release in enumerate(releases):
            by_model[release.model].append(index)
        answers = list(groups)
        for indices in by_model.values():
            own = [groups[index] for index in indices]
            parts = await self._run(releases[indices[0]], partial(_judge, groups=own), len(own))
            for index, part in zip(indices, parts, strict=True):
                answers[index] = part
        return answers

    async def classify(self, release: Release, requests: list[list[Upload]]) -> list[Any]:
        """Classifies patches. They come straight here: a hop would cost more than their crop."""

        def job(pipeline: Pipeline) -> list[Any]:
            proposed = [_catch_fault(_propose_centres, pipeline, uploads) for uploads in requests]
            judged = iter(_judge(pipeline, [p for p in proposed if isinstance(p, Cells)]))
            return [
                pipeline.list_classes(next(judged)) if isinstance(part, Cells) else part
                for part in proposed
            ]

        return await self._run(release, job, len(requests))


def _propose_centres(pipeline: Pipeline, uploads: list[Upload]) -> Cells:
    groups = split_chunks(uploads, PATCHES_AT_ONCE)
    images = ([read_patch(u.content, u.mpp, u.name) for u in group] for group in groups)
    return Cells.join(list(map(pipeline.extractor.propose_centres, images)))


def _judge(pipeline: Pipeline, groups: Sequence[Cells]) -> list[Cells]:
    if not groups:
        return []
    return pipeline.judge(Cells.join(groups)).split(list(map(len, groups)))
