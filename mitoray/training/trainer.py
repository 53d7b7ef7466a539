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
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from mitoray.data.samples import Patch, Sample
from mitoray.data.tile_cache import cache_samples
from mitoray.device import map_in_threads, openmp_threads
from mitoray.errors import MitorayError
from mitoray.inference.bundle import UNCORRECTED
from mitoray.inference.candidates import Segmenter, read_centres
from mitoray.inference.extractor import Extractor
from mitoray.inference.scanning import Scanner
from mitoray.networks.engines import Runner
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
from mitoray.training.crops import Batch, CropSampler
from mitoray.training.loaders import Loaders, count_loaders
from mitoray.training.mining import choose_negatives, find_false_alarms, thin_tissue
from mitoray.training.recipes import Recipe

CHECKPOINT_EVERY = 100
AVERAGE_EVERY = 10
"""The result is the mean of the weights over the second half of training, at such steps."""

VALIDATION_STEPS = range(4)
"""The steps whose batches, drawn from the validation samples, give the validation loss."""

OPTIMISERS: dict[str, Any] = {
    "adamax": torch.optim.Adamax,
    "adamw": partial(torch.optim.AdamW, weight_decay=0.02, fused=True),
}


CROPS_SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class TrainingTask:
    """All that a worker needs to train a network.

    Without a `miner`, the network finds its own candidates. A relative `tile_folder` lies in the
    worker's temporary folder.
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
        self.held_out = self.sampler
        self.validation_batches: list[Batch] = []
        if task.validation:
            sampler = CropSampler(task.validation, rasters[count:], recipe.sampling, task.seed)
            rows = range(recipe.batch_size)
            self.held_out = sampler
            self.validation_batches = [sampler.draw_batch(n, rows) for n in VALIDATION_STEPS]
        self.loaders = count_loaders(task.device)
        self.candidates: np.ndarray | None = None  # the miner's, which never change

        self.network = recipe.network.to(task.device).to(memory_format=torch.channels_last)
        self.bfloat16 = task.device == "cpu" and gains_from_bfloat16(self.network)
        self.optimiser = OPTIMISERS[recipe.optimiser](self.network.parameters())
        self.scaler = torch.amp.GradScaler("cuda", enabled=task.device == "cuda")
        # On a GPU the default average divides in place, which fails on BatchNorm's counters.
        self.average = AveragedModel(self.network, avg_fn=get_swa_avg_fn(), use_buffers=True)
        self.history: History = []
        self.figures: list[torch.Tensor] = []  # the latest steps', still on the device
        self.validation: list[tuple[int, float]] = []  # each checkpoint's step and loss

    def train(self, checkpoints: CheckpointStore) -> None:
        task, recipe = self.task, self.recipe
        if checkpoint := checkpoints.read():
            self._restore(_decode(checkpoint))
        model = self.network
        if self.size > 1:
            model = nn.parallel.DistributedDataParallel(model, static_graph=True)
        done = len(self.history)
        rounds = sorted(step for step in {*recipe.mining.steps, done, recipe.steps} if step >= done)
        with show_progress(task.label, recipe.steps, done=done) as progress:
            for start, stop in itertools.pairwise(rounds):
                if start in recipe.mining.steps:
                    self._mine(knows_mitoses=start > 0 or recipe.starts_trained)
                for step in self._take_steps(model, range(start, stop)):
                    progress.update()
                    if step + 1 == stop or (step + 1) % CHECKPOINT_EVERY == 0:
                        self._pause(checkpoints)
        if self.size > 1:
            distributed.barrier()  # others may still be reading the tile cache

    def _take_steps(self, model: nn.Module, steps: range) -> Iterator[int]:
        """Takes each step on this worker's rows of its batch, and yields its number."""
        rows = range(self.rank, self.recipe.batch_size, self.size)
        # A thin network's threads gain little, and would spin while a loader has their core.
        spared = 0 if is_large(self.network) and self.task.device == "cpu" else self.loaders
        torch.set_num_threads(max(1, openmp_threads() - spared))
        with Loaders(self.sampler, self.loaders) as loaders:
            batches = loaders.map(CropSampler.draw_batch, ((step, rows) for step in steps))
            for step, batch in zip(steps, batches, strict=True):
                if not self.figures:
                    torch.manual_seed(self.task.seed + step * self.size + self.rank)  # for dropout
                self.figures.append(self._take_step(model, step, batch))
                yield step

    def _pause(self, checkpoints: CheckpointStore) -> None:
        """Checks the steps since the last pause, validates, and writes a checkpoint."""
        figures = torch.stack(self.figures).tolist()
        if not np.isfinite(figures).all():
            raise MitorayError("Training diverged. Lower the learning_rate in the configuration.")
        self.history += figures
        self.figures = []
        if len(self.history) == self.recipe.steps:
            self.network.load_state_dict(self.average.module.state_dict())
        if self.rank == 0:
            self._validate()
            checkpoints.write(self._encode())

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

    def _mine(self, knows_mitoses: bool) -> None:
        """Chooses negatives from all the data, of which each worker scores its share."""
        torch.set_num_threads(openmp_threads())
        run = open_in_torch(self.network, self.task.device)
        sampler, sampling = self.sampler, self.recipe.sampling
        rows = self._find_candidates(run)
        mitosis_logits = None
        if knows_mitoses and not sampling.dense:
            rows = self._score(run, sampler, rows)
        if knows_mitoses and sampling.mixing:
            neighbours = sampler.fixed["neighbours"][self.rank :: self.size]
            rows = np.vstack([rows, self._score(run, sampler, neighbours)])
            mitoses = np.vstack([self.held_out.fixed[s] for s in ("mitoses", "positive patches")])
            mitosis_logits = self._score(run, self.held_out, mitoses)[:, 3]
        shares = [rows] * self.size
        if self.size > 1:
            distributed.all_gather_object(shares, rows)
        mining = self.recipe.mining
        sampler.mined = choose_negatives(sampler, np.vstack(shares), mitosis_logits, mining)

    def _find_candidates(self, run: Runner) -> np.ndarray:
        """Scans this worker's share of the fields and the tissue."""
        task = self.task
        if self.candidates is not None:
            return self.candidates
        if task.miner:
            segmenter = task.miner.scanner.segmenter
        else:
            assert isinstance(self.network, SegmenterNetwork)
            segmenter = Segmenter(run, self.network.config, device=task.device)
        settings = segmenter.settings.with_candidate_logit(self.recipe.mining.least_logit)
        as_cropped = settings.quality.without_exclusion().model_copy(update=UNCORRECTED)
        settings = settings.model_copy(update={"quality": as_cropped})
        scan = partial(
            find_false_alarms, self.sampler, Scanner(replace(segmenter, settings=settings))
        )
        large = [i for i, sample in enumerate(task.samples) if not isinstance(sample, Patch)]
        own = large[self.rank :: self.size]
        found = show_progress(
            "Mining false alarms", len(own), map_in_threads(scan, own, task.device)
        )
        rows = thin_tissue(task.samples, own, np.vstack([np.empty((0, 4)), *found]))
        self.candidates = rows if task.miner else None
        return rows

    def _score(self, run: Runner, sampler: CropSampler, centres: np.ndarray) -> np.ndarray:
        """Returns the centres, each with the network's present logit."""
        starts = range(0, len(centres), CROPS_SCORED_AT_ONCE)
        chunks = [(centres[start : start + CROPS_SCORED_AT_ONCE],) for start in starts]
        logits = [np.empty(0)]
        with Loaders(sampler, min(self.loaders, 1 + len(chunks) // 32)) as loaders:
            for outputs in map(run, loaders.map(CropSampler.cut_plain, chunks)):
                logits.append(read_centres(outputs, 2) if outputs.ndim == 3 else outputs[:, 0])
        return np.asarray(np.c_[centres[:, :3], np.concatenate(logits)])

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
