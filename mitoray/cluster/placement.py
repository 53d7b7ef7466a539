"""How many trials run at once, and with what."""

from dataclasses import dataclass

import ray

TRIALS_PER_GPU = 4


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpus: float

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def place_trials(trials: int, cuda: bool) -> Placement:
    """A swarm learns from finished trials, so at most a quarter of them are in flight."""
    resources = ray.cluster_resources()
    cpus, gpus = max(1, int(resources.get("CPU", 1))), int(resources.get("GPU", 0)) * cuda
    workers = min(cpus, trials, max(2, trials // 4), gpus * TRIALS_PER_GPU or cpus)
    return Placement(workers, min(4, cpus // workers), 1 / TRIALS_PER_GPU if gpus else 0)
