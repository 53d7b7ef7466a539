"""A job mapped over items by Ray actors, which may start late and may die."""

import heapq
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from mitoray.cluster.placement import Placement
from mitoray.errors import MitorayError
from mitoray.progress import log

ATTEMPTS = 3
PATIENCE_S = 30


class _Worker:
    def start(self, job: Callable[[Any], Any], placement: Placement) -> None:
        placement.prepare_worker()
        self.job = job

    def run(self, item: Any) -> Any:
        return self.job(item)


def report_waiting(placement: Placement) -> None:
    log.info(
        f"Waiting for a node with {placement.cpus} CPUs and {placement.gpus:g} GPUs free."
        " The cluster is busy, or is still starting one."
    )


def dying_error(cause: str) -> MitorayError:
    return MitorayError(
        f"Workers keep dying ({cause}). If they lack memory, raise resources.cpus."
        " Repeat the command to resume."
    )


def map_on_actors(
    job: Callable[[Any], Any],
    items: Sequence[Any],
    placement: Placement,
    if_fatal: Callable[[Any, str], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yields `job` of each item, in order.

    An item goes only to a worker that is up, so none waits for a node, as it would in Ray's
    `ActorPool`. Once an item has killed `ATTEMPTS` workers, its result is `if_fatal(item, cause)`.
    """
    kind = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(_Worker)
    shared, actors = ray.put(job), []
    open_calls: dict[Any, tuple[Any, int | None]] = {}
    queue, idle = list(range(len(items))), []
    results: dict[int | None, Any] = {}
    deaths: Counter[int | None] = Counter()

    def start_worker() -> None:
        actors.append(kind.remote())
        open_calls[actors[-1].start.remote(shared, placement)] = actors[-1], None

    def note_death(index: int | None, error: Exception) -> None:
        """Counts a death, on the item `index` or, if that is None, while starting."""
        deaths[index] += 1
        cause = str(error).strip().splitlines()[-1]
        if isinstance(error, OutOfMemoryError):
            cause = "its node ran out of memory"
        if deaths[index] < ATTEMPTS * (placement.workers if index is None else 1):
            if index is not None:
                heapq.heappush(queue, index)
        elif index is not None and if_fatal:
            results[index] = if_fatal(items[index], cause)
        else:
            raise dying_error(cause) from error

    def collect(call: Any) -> None:
        actor, index = open_calls.pop(call)
        try:
            results[index] = ray.get(call)
            idle.append(actor)
        except (RayActorError, OutOfMemoryError) as error:
            ray.kill(actor)  # one that is only unreachable would keep its share
            note_death(index, error)
            start_worker()
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, MitorayError) else error from None

    try:
        for _ in range(placement.workers):
            start_worker()
        if not ray.wait(list(open_calls), timeout=PATIENCE_S, fetch_local=False)[0]:
            report_waiting(placement)
        for wanted in range(len(items)):
            while wanted not in results:
                collect(ray.wait(list(open_calls))[0][0])
                while idle and queue:
                    actor, index = idle.pop(), heapq.heappop(queue)
                    open_calls[actor.run.remote(items[index])] = actor, index
            yield results.pop(wanted)
    finally:
        for actor in actors:
            ray.kill(actor)
