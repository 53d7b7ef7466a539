"""Trains the networks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from mitoray.data.transforms import draw_affine, vary_appearance, warp
from mitoray.inference.candidates import Segmenter
from mitoray.models.backbone import BackboneNetwork
from mitoray.models.config import FinetuneSettings
from mitoray.models.segmenter import SegmenterNetwork
from mitoray.models.torch_support import descent, torch_runner, training_pass
from mitoray.progress import Curve, CurveRecorder, show_progress
from mitoray.training.crops import CropSource

AVERAGE_EVERY = 10
"""The result is the mean of the weights over the second half of training, at such steps."""


def train_segmenter(
    network: SegmenterNetwork, crops: CropSource, mine_at: Sequence[float], device: str, label: str
) -> Curve:
    settings = crops.settings
    segmenter = Segmenter(torch_runner(network, device), settings, device)
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.learning_rate, weight_decay=0.02, fused=True
    )
    descend = descent(optimiser, settings.steps, device)
    mining_steps = {round(share * settings.steps) for share in mine_at}
    recorder = CurveRecorder("Dice")
    # On a GPU the default average divides in place, which fails on BatchNorm's integer counters.
    average = AveragedModel(network, avg_fn=get_swa_avg_fn(), use_buffers=True)
    for step in show_progress(label, items=range(settings.steps)):
        if step in mining_steps:
            crops.mine(segmenter)
        pixels, targets, known = (torch.from_numpy(array).to(device) for array in crops.batch())
        with training_pass(device):
            logits = network.train()(pixels)
        logits, targets = logits.float()[known], targets[known].float()
        # No Dice term: it saturates the logits, which then rank the candidates worse.
        loss = functional.binary_cross_entropy_with_logits(logits, targets)
        descend(loss)
        recorder.add(loss.item(), _dice(logits.detach().sigmoid(), targets).item())
        if step >= settings.steps // 2 and (settings.steps - 1 - step) % AVERAGE_EVERY == 0:
            average.update_parameters(network)
    network.load_state_dict(average.module.state_dict())
    return recorder.curve()


def _dice(probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (2 * (probabilities * targets).sum() + 1) / (probabilities.sum() + targets.sum() + 1)


MARGIN = 1.5
"""Patches come this much larger than the backbone's, so that a turned one has its corners."""

SHIFT_UM = 1.0
OPTIMISERS = {"adamax": torch.optim.Adamax, "adamw": torch.optim.AdamW}


def finetune(
    network: BackboneNetwork,
    patches: np.ndarray,
    labels: np.ndarray,
    settings: FinetuneSettings,
    seed: int,
    device: str,
) -> Curve:
    """Batches hold both classes equally; an epoch is as many patches as there are."""
    rng = np.random.default_rng(seed)
    head = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(network.width, 1))
    model = nn.Sequential(network, head).train()
    model.to(device).to(memory_format=torch.channels_last)
    steps = settings.epochs * math.ceil(len(labels) / settings.batch_size)
    optimiser = OPTIMISERS[settings.optimiser](model.parameters(), settings.learning_rate)
    descend = descent(optimiser, steps, device)
    chance = 1 / np.bincount(labels)[labels.astype(int)]
    drawn = rng.choice(len(labels), (steps, settings.batch_size), p=chance / chance.sum())

    def varied(patch: np.ndarray) -> np.ndarray:
        centre_px = len(patch) / 2 + rng.uniform(-1, 1, 2) * SHIFT_UM / network.config.mpp
        turned = warp(patch, centre_px, draw_affine(rng), network.config.patch_px)
        return vary_appearance(turned, rng, settings.stain_jitter)

    recorder = CurveRecorder("Accuracy")
    for batch in show_progress("Fine-tuning the backbone", items=drawn):
        pixels = torch.tensor(np.stack([varied(patches[index]) for index in batch]), device=device)
        targets = torch.tensor(labels[batch], device=device)
        with training_pass(device):
            logits = model(pixels)[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits.float(), targets.float())
        descend(loss)
        recorder.add(loss.item(), ((logits > 0) == targets).float().mean().item())
    return recorder.curve()
