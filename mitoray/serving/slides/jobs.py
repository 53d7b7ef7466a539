"""Counts slides in the background, on Ray. Each job is a file, and so outlives the service."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import psutil
import ray
from pydantic import BaseModel
from ray.exceptions import RayError

from mitoray.errors import MitorayError, ResolutionError
from mitoray.inference.bundle import Bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.results import Findings
from mitoray.inference.results_folder import Results
from mitoray.inference.searching import Search, Task, blame_for_deaths
from mitoray.serving.deployments import Served, enter_worker
from mitoray.serving.guard import word_for_http
from mitoray.serving.slides.library import Library, Slide
from mitoray.storage import read_matching, write_atomically

ATTEMPTS, POLL_S = 3, 0.5
log = logging.getLogger("ray.serve")


class Job(BaseModel):
    """A count that is wanted, or that ended without a result. `progress` runs from 0 to 1."""

    slide: str
    mpp: float | None
    asked_at: float
    state: Literal["queued", "counting", "cancelled", "failed"] = "queued"
    progress: float = 0
    error: str | None = None
    needs_mpp: bool = False

    @property
    def is_wanted(self) -> bool:
        return self.state in ("queued", "counting")


class Counter:
    """The worker. It yields the processor to whatever else wants it, such as a single request."""

    def __init__(self, bundle: Bundle) -> None:
        self.search = Search(Pipeline(bundle, enter_worker()))
        self.share = 0.0

    def count(self, task: Task) -> Findings | MitorayError:
        if sys.platform == "linux":  # of this thread, and of those that it starts
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        else:
            psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
        self.share = 0.0
        return self.search(task, self._watch)

    def _watch[Item](self, items: Iterable[Item], total: int) -> Iterator[Item]:
        for done, item in enumerate(items, start=1):
            self.share = done / total
            yield item

    def progress(self) -> float:
        return self.share


class _Worker:
    """A `Counter` that is started when there is work, and ended when there is none."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.actor: Any = None
        self.model = ""

    async def count(self, job: Job, task: Task, served: Served) -> Findings | MitorayError | None:
        """Returns what the search gave, or None if the job was cancelled."""
        for _ in range(ATTEMPTS):
            if self.actor is None or self.model != served.release.model:
                self.stop()
                kind = ray.remote(Counter).options(max_concurrency=2, **self.options)
                self.actor, self.model = kind.remote(served.release.bundle), served.release.model
            try:
                return await self._follow(job, self.actor.count.remote(task))
            except RayError as error:
                cause = str(error).strip().splitlines()[-1]
                self.stop()
        return blame_for_deaths(task, cause)

    async def _follow(self, job: Job, reference: Any) -> Any:
        answer = asyncio.ensure_future(reference)
        while job.state == "counting":
            if (await asyncio.wait([answer], timeout=POLL_S))[0]:
                return answer.result()
            with suppress(TimeoutError):  # it may be waiting for a place
                job.progress = await asyncio.wait_for(self.actor.progress.remote(), POLL_S)
        answer.cancel()
        self.stop()
        return None

    def stop(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        self.actor = None


class Jobs:
    """The queue, which `workers` take from in the order of asking. One event loop uses it."""

    def __init__(
        self,
        library: Library,
        served: Callable[[], Served],
        options: Mapping[str, Any],
        workers: int,
    ) -> None:
        self.library, self.served = library, served
        self.folder = library.out / ".mitoray" / "jobs"
        stored = map(Job.model_validate_json, read_matching(self.folder, ".json"))
        self.jobs = {job.slide: job for job in stored}
        self._wanted = asyncio.Event()
        self._tasks = [asyncio.create_task(self._work(_Worker(options))) for _ in range(workers)]

    def ask(self, slide: Slide, mpp: float | None) -> None:
        """Queues a slide. A job that it has in hand goes on, unless the resolution differs."""
        job = self.jobs.get(slide.id)
        if not (job and job.is_wanted and job.mpp == mpp):
            self.cancel(slide)
            self._save(Job(slide=slide.id, mpp=mpp, asked_at=time.time()))
            self._wanted.set()

    def cancel(self, slide: Slide) -> None:
        if (job := self.jobs.get(slide.id)) and job.is_wanted:
            job.state = "cancelled"
            self._save(job)

    def _save(self, job: Job) -> None:
        """Stores a job. One that is being counted stays queued on the disk."""
        write_atomically(self.folder / f"{job.slide}.json", job.model_dump_json())
        self.jobs[job.slide] = job

    async def _work(self, worker: _Worker) -> None:
        while True:
            waiting = (job for job in self.jobs.values() if job.state == "queued")
            if (job := min(waiting, key=lambda own: own.asked_at, default=None)) is None:
                worker.stop()
                self._wanted.clear()
                await self._wanted.wait()
                continue
            job.state = "counting"
            try:
                await self._count(job, worker)
            except Exception as error:  # whatever befalls one slide, the next is counted
                log.warning("A slide could not be counted: %s", error)
                self._fail(job, error)
            if job.state == "counting":
                del self.jobs[job.slide]
                (self.folder / f"{job.slide}.json").unlink(missing_ok=True)

    def _fail(self, job: Job, error: Exception) -> None:
        if job.state == "counting":
            job.state, job.error = "failed", word_for_http(error)
            job.needs_mpp = isinstance(error, ResolutionError)
            with suppress(MitorayError):  # the fault may be a full disk
                self._save(job)

    async def _count(self, job: Job, worker: _Worker) -> None:
        served = self.served()

        def prepare() -> tuple[Task, Results, Any, str]:
            slide = self.library.find(job.slide)
            task, results = Task(slide.path, slide.settle_mpp(job.mpp)), Results(self.library.out)
            key = Search(served.pipeline).compute_key(task, slide.fingerprint)
            return task, results, results.receipts.find(slide.path, slide.fingerprint), key

        task, results, receipt, key = await asyncio.to_thread(prepare)
        if await asyncio.to_thread(results.find_finished, receipt, key):
            return
        answer = await worker.count(job, task, served)
        if isinstance(answer, MitorayError):  # any earlier result stays, with the reviews on it
            raise answer
        if answer:
            await asyncio.to_thread(results.write, receipt, key, answer)
            await asyncio.to_thread(results.summarise)
