"""Fine-tunes a backbone on labelled patches, through a linear head that is then dropped."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mitoray.common.curves import Curve, CurveRecorder
from mitoray.common.networks import descent, training_pass
from mitoray.common.progress import bar
from mitoray.data.augment import random_turn, vary_look, warp
from mitoray.features.network import BackboneNetwork
from mitoray.features.settings import FinetuneSettings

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
        centre_px = len(patch) / 2 + rng.uniform(-1, 1, 2) * SHIFT_UM / network.shape.mpp
        turned = warp(patch, centre_px, random_turn(rng), network.shape.patch_px)
        return vary_look(turned, rng, settings.stain_jitter)

    recorder = CurveRecorder("Accuracy")
    for batch in bar("Fine-tuning the backbone", items=drawn):
        pixels = torch.tensor(np.stack([varied(patches[index]) for index in batch]), device=device)
        targets = torch.tensor(labels[batch], device=device)
        with training_pass(device):
            logits = model(pixels)[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits.float(), targets.float())
        descend(loss)
        recorder.add(loss.item(), ((logits > 0) == targets).float().mean().item())
    return recorder.curve()
