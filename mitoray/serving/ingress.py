"""The ingress: it passes requests through the deployments, and follows the model's changes."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from mitoray.device import keep_freed_memory
from mitoray.errors import MitorayError
from mitoray.inference import results
from mitoray.inference.bundle import Bundle
from mitoray.inference.head_models import open_model
from mitoray.inference.pipeline import Pipeline
from mitoray.serving.deployments import Release, Served, Upload, enter_replica
from mitoray.serving.guard import Gate, UnavailableError
from mitoray.serving.http import Backend, Metrics, ModelInfo, build_api
from mitoray.serving.slides.desk import Desk
from mitoray.serving.slides.jobs import Jobs
from mitoray.serving.slides.library import Library

WATCH_S, RETRY_LOOKS = 2, 10
ATTEMPTS, PATIENCE_S = 3, 300
log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class SlideWork:
    """The folders of slides and of results, and how many workers count, with what reserved."""

    folder: Path
    out: Path
    reserved: dict[str, float]
    workers: int


async def _ask(method: Any, *arguments: Any) -> Any:
    """Calls a deployment. A call changes nothing, so one whose replica died is made again."""
    for _ in range(ATTEMPTS):
        try:
            async with asyncio.timeout(PATIENCE_S):
                answer = await method.remote(*arguments)
        except TimeoutError:
            break
        except RayTaskError:
            raise
        except (RayError, RayServeException):
            continue
        if isinstance(answer, MitorayError):
            raise answer
        return answer
    raise UnavailableError("No replica answered. Send the request again.")


@serve.ingress(build_api)
class Ingress(Backend):
    async def __init__(  # type: ignore[misc]
        self,
        segmentation: DeploymentHandle,
        classification: DeploymentHandle,
        model: str,
        atypical: str | None,
        token: str | None,
        max_requests: int,
        slides: SlideWork | None,
    ) -> None:
        enter_replica()
        keep_freed_memory()
        self.deployments = {"segmentation": segmentation, "classification": classification}
        self.proposer, self.judge = segmentation.propose, classification.judge
        self.classifier = classification.classify
        self.open_model = partial(open_model, model, atypical)
        self.gate = Gate(token, max_requests)
        self.metrics = Metrics()
        self.refused: str | None = None
        await self._release(await asyncio.to_thread(self.open_model))
        self.desk = None
        if slides:
            library = Library(slides.folder, slides.out)
            jobs = Jobs(library, lambda: self.served, slides.reserved, slides.workers)
            self.desk = Desk(library, jobs)
        self.watcher = asyncio.create_task(self._watch())

    async def _release(self, bundle: Bundle) -> None:
        """Moves requests to a bundle, once both deployments have opened it."""
        stored = await asyncio.to_thread(lambda: ray.put(bundle.in_memory()))
        release = Release(bundle.manifest.model_id, stored)
        opened = await asyncio.gather(
            *(_ask(part.open, release) for part in self.deployments.values())
        )
        devices = dict(zip(self.deployments, opened, strict=True))
        self.served = Served(release, Pipeline(bundle), devices)

    async def _watch(self) -> None:
        """Follows the model's place. A bundle that has failed twice is retried only at times."""
        looks: Counter[str] = Counter()
        while True:
            await asyncio.sleep(WATCH_S)
            try:
                bundle = await asyncio.to_thread(self.open_model)
                if (model := bundle.manifest.model_id) != self.served.release.model:
                    looks[model] += 1
                    if looks[model] > 2 and looks[model] % RETRY_LOOKS:
                        continue
                    await self._release(bundle)
                    log.warning("Now serving the model %s.", model)
                looks.clear()
                self.refused = None
            except Exception as error:  # whatever is wrong with the new one, the old one serves
                if str(error) != self.refused:
                    log.error("Keeping the model %s: %s", self.served.release.model, error)
                self.refused = str(error)

    def info(self) -> ModelInfo:
        served = self.served
        return ModelInfo.of(
            served.pipeline.manifest, served.devices, bool(self.refused), bool(self.desk)
        )

    async def replicas(self) -> dict[str, int]:
        name = serve.get_replica_context().app_name
        deployments = (await asyncio.to_thread(serve.status)).applications[name].deployments
        return {
            part: deployments[part].replica_states.get("RUNNING", 0) for part in self.deployments
        }

    async def detect(self, upload: Upload, threshold: float | None) -> results.Detections:
        served = self.served
        served.pipeline.extractor.require_segmenter()
        scan = await _ask(self.proposer, served.release, upload)
        if len(scan.cells):
            cells = await _ask(self.judge, served.release, scan.cells)
        else:
            cells = served.pipeline.judge(scan.cells)  # which opens no network
        count = partial(served.pipeline.count, replace(scan, cells=cells), threshold=threshold)
        is_slow = scan.condition.tissue_mm2 >= results.WINDOW_MM2  # it has a hotspot to find
        return (await asyncio.to_thread(count) if is_slow else count())[0]

    async def segment(self, upload: Upload) -> results.Segmentation:
        return await _ask(self.deployments["segmentation"].segment, self.served.release, upload)

    async def preview(self, upload: Upload) -> tuple[bytes, tuple[int, int]]:
        return await _ask(self.deployments["segmentation"].preview, self.served.release, upload)

    async def classify(self, uploads: list[Upload]) -> list[results.Classification]:
        answer = await self._classify_batch(uploads)
        if isinstance(answer, MitorayError):
            raise answer
        return answer

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0, max_concurrent_batches=2)
    async def _classify_batch(self, requests: list[list[Upload]]) -> list[Any]:
        """Sends the requests that have waited together in one hop."""
        return await _ask(self.classifier, self.served.release, requests)
