"""How many trials run at once, and with what."""

from dataclasses import dataclass

import ray

from mitoray.common.device import has_cuda

TRIALS_PER_GPU = 4


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpus: float

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def usable_gpus() -> int:
    """Those that Ray can schedule, if torch can use them."""
    return int(ray.cluster_resources().get("GPU", 0)) if has_cuda() else 0


def place_trials(trials: int) -> Placement:
    """A swarm learns from finished trials, so at most a quarter of them are in flight."""
    cpus, gpus = max(1, int(ray.cluster_resources().get("CPU", 1))), usable_gpus()
    workers = min(cpus, trials, max(2, trials // 4), gpus * TRIALS_PER_GPU or cpus)
    return Placement(workers, min(4, cpus // workers), 1 / TRIALS_PER_GPU if gpus else 0)
