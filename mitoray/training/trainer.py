"""The one training loop, for every network, on one worker or on several.

Crops stream from a tile cache on disk, so memory does not grow with the data. A batch depends only
on the seed and the step, so a resumed training sees what an unbroken one would, and a group of
workers what one would.
"""

import io
import itertools
import math
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from mitoray.data.samples import Sample
from mitoray.data.tile_cache import cache_samples
from mitoray.device import cpu_count, openmp_threads
from mitoray.errors import MitorayError
from mitoray.inference.candidates import Segmenter
from mitoray.inference.extractor import Extractor
from mitoray.inference.scanning import Scanner
from mitoray.networks.segmenter import SegmenterNetwork
from mitoray.networks.torch_support import (
    gains_from_bfloat16,
    is_large,
    open_in_torch,
    training_pass,
)
from mitoray.numerics import Curve, History, summarise_curve
from mitoray.progress import show_progress
from mitoray.storage import CheckpointStore
from mitoray.training.crops import Batch, CropSampler, Recipe

CHECKPOINT_EVERY = 100
AVERAGE_EVERY = 10
"""The result is the mean of the weights over the second half of training, at such steps."""

VALIDATION_STEPS = range(4)
"""The steps whose batches, drawn from the validation samples, give the validation loss."""

OPTIMISERS: dict[str, Any] = {
    "adamax": torch.optim.Adamax,
    "adamw": partial(torch.optim.AdamW, weight_decay=0.02, fused=True),
}


@dataclass(frozen=True)
class TrainingTask:
    """All that a worker needs to train a network.

    Without a `miner`, the network mines for itself. A relative `tile_folder` lies in the worker's
    temporary folder.
    """

    label: str
    recipe: Recipe
    samples: Sequence[Sample]
    validation: Sequence[Sample]
    miner: Extractor | None
    seed: int
    device: str
    tile_folder: Path

    def __call__(self, checkpoints: CheckpointStore) -> None:
        """Trains on from the latest checkpoint. The last one holds the result."""
        folder = Path(tempfile.gettempdir(), self.tile_folder)
        folder.mkdir(parents=True, exist_ok=True)
        if not self.tile_folder.is_absolute():
            folder.chmod(0o700)  # it holds patients' images; this fails if another user made it
        with torch.random.fork_rng(devices=[]), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            _Trainer(self, folder).train(checkpoints)
        shutil.rmtree(folder, ignore_errors=True)

    def finish(self, checkpoint: bytes) -> Curve:
        """Gives the network its trained weights from the last checkpoint, and returns its curve."""
        state = _decode(checkpoint)
        self.recipe.network.load_state_dict(state["network"])
        return summarise_curve("Dice", state["history"], state["validation"])


class _Trainer:
    """One worker's part in a training."""

    def __init__(self, task: TrainingTask, folder: Path) -> None:
        self.task = task
        self.recipe = recipe = task.recipe
        is_group = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if is_group else 0
        self.size = distributed.get_world_size() if is_group else 1

        samples = [*task.samples, *task.validation]
        first = len(samples) * self.rank // self.size
        rasters = cache_samples(samples, recipe.sampling.size[1], folder, first)
        count = len(task.samples)
        self.sampler = CropSampler(task.samples, rasters[:count], recipe.sampling, task.seed)
        self.validation_batches: list[Batch] = []
        if task.validation and self.rank == 0:
            sampler = CropSampler(task.validation, rasters[count:], recipe.sampling, task.seed)
            rows = range(recipe.batch_size)
            self.validation_batches = [sampler.draw_batch(n, rows) for n in VALIDATION_STEPS]

        self.network = recipe.network.to(task.device).to(memory_format=torch.channels_last)
        self.bfloat16 = task.device == "cpu" and gains_from_bfloat16(self.network)
        self.optimiser = OPTIMISERS[recipe.optimiser](self.network.parameters())
        self.scaler = torch.amp.GradScaler("cuda", enabled=task.device == "cuda")
        # On a GPU the default average divides in place, which fails on BatchNorm's counters.
        self.average = AveragedModel(self.network, avg_fn=get_swa_avg_fn(), use_buffers=True)
        self.history: History = []
        self.validation: list[tuple[int, float]] = []  # each checkpoint's step and loss

    def train(self, checkpoints: CheckpointStore) -> None:
        task, recipe = self.task, self.recipe
        if checkpoint := checkpoints.read():
            self._restore(_decode(checkpoint))
        model = self.network
        if self.size > 1:
            model = nn.parallel.DistributedDataParallel(model, static_graph=True)
        done = len(self.history)
        pauses = {*range(0, recipe.steps, CHECKPOINT_EVERY), *recipe.mine_at, done, recipe.steps}
        ahead = sorted(step for step in pauses if done <= step <= recipe.steps)
        with show_progress(task.label, recipe.steps, done=done) as progress:
            for start, stop in itertools.pairwise(ahead):
                for round_ in range(recipe.mine_at.count(start)):
                    self._mine(restained=round_ > 0)
                torch.manual_seed(task.seed + start * self.size + self.rank)  # for dropout
                figures = []
                for step, batch in self._load_batches(range(start, stop)):
                    figures.append(self._take_step(model, step, batch))
                    progress.update()
                self.history += torch.stack(figures).tolist()
                if not np.isfinite(self.history[start:]).all():
                    raise MitorayError(
                        "Training diverged. Lower the learning_rate in the configuration."
                    )
                if stop == recipe.steps:
                    self.network.load_state_dict(self.average.module.state_dict())
                if self.rank == 0:
                    self._validate()
                    checkpoints.write(self._encode())
        if self.size > 1:
            distributed.barrier()  # others may still be reading the tile cache

    def _load_batches(self, steps: range) -> Iterator[tuple[int, Batch]]:
        """Yields this worker's rows of each step's batch, which loader threads draw ahead.

        Reading and warping release the interpreter. `DataLoader`'s processes would need a main
        guard in users' scripts, and shared memory that containers often lack.
        """
        rows = range(self.rank, self.recipe.batch_size, self.size)
        loaders = max(1, cpu_count() // 4 if self.task.device == "cpu" else min(4, cpu_count() - 1))
        # A thin network's threads gain little, and would spin while a loader has their core.
        spared = 0 if is_large(self.network) else loaders
        torch.set_num_threads(max(1, openmp_threads() - spared))
        with ThreadPoolExecutor(loaders) as pool:
            futures = (pool.submit(self.sampler.draw_batch, step, rows) for step in steps)
            queue = deque(itertools.islice(futures, 2 * loaders))
            for step in steps:
                yield step, queue.popleft().result()
                queue.extend(itertools.islice(futures, 1))

    def _take_step(self, model: nn.Module, step: int, batch: Batch) -> torch.Tensor:
        """Takes one optimiser step, and returns its loss and Dice."""
        steps = self.recipe.steps
        warm_up = (step + 1) / max(1, steps // 10)
        decay = 0.5 + 0.5 * math.cos(math.pi * step / steps)
        self.optimiser.param_groups[0]["lr"] = self.recipe.learning_rate * min(warm_up, decay)
        loss, dice = self._compute_loss(model.train(), batch)
        self.optimiser.zero_grad(set_to_none=True)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if step >= steps // 2 and (steps - 1 - step) % AVERAGE_EVERY == 0:
            self.average.update_parameters(self.network)
        return torch.stack([loss.detach(), dice])

    def _compute_loss(self, model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the cross-entropy over the known targets, and their Dice.

        Dice is no part of the loss: it saturates the logits, which then rank candidates worse.
        """
        pixels, targets, known = (torch.from_numpy(array).to(self.task.device) for array in batch)
        with training_pass(self.task.device, self.bfloat16):
            logits = model(pixels)
        logits, targets, known = logits.float(), targets.float(), known.float()
        total = functional.binary_cross_entropy_with_logits(logits, targets, known, reduction="sum")
        said, true = logits.detach().sigmoid() * known, targets * known
        dice = (2 * (said * true).sum() + 1) / (said.sum() + true.sum() + 1)
        return total / known.sum().clamp(min=1), dice

    def _validate(self) -> None:
        if self.validation_batches:
            with torch.no_grad():
                network = self.network.eval()
                losses = [self._compute_loss(network, b)[0] for b in self.validation_batches]
            self.validation.append((len(self.history), torch.stack(losses).mean().item()))

    def _mine(self, restained: bool) -> None:
        """Finds the false alarms in all the data, of which each worker scans its share."""
        task = self.task
        torch.set_num_threads(openmp_threads())
        if task.miner:
            scanner = task.miner.scanner
        else:
            assert isinstance(self.network, SegmenterNetwork)
            run = open_in_torch(self.network, task.device)
            scanner = Scanner(Segmenter(run, self.network.config, device=task.device))
        indices = range(self.rank, len(task.samples), self.size)
        own = show_progress("Mining false alarms", items=indices)
        found = [self.sampler.find_false_alarms(scanner, index, restained) for index in own]
        shares = [found] * self.size
        if self.size > 1:
            distributed.all_gather_object(shares, found)
        self.sampler.add_false_alarms(np.vstack([rows for share in shares for rows in share]))

    def _encode(self) -> bytes:
        state = {
            "network": self.network.state_dict(),
            "average": self.average.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "mined": {name: torch.from_numpy(rows) for name, rows in self.sampler.mined.items()},
            "history": self.history,
            "validation": self.validation,
        }
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    def _restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.average.load_state_dict(state["average"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:  # one from a CPU is empty
            self.scaler.load_state_dict(state["scaler"])
        self.sampler.mined = {name: rows.numpy() for name, rows in state["mined"].items()}
        self.history = state["history"]
        self.validation = state["validation"]


def count_steps(checkpoint: bytes) -> int:
    """Returns how many steps a checkpoint has taken."""
    return len(_decode(checkpoint)["history"])


def _decode(checkpoint: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
