"""Trains the segmenter or its referee, with hard-negative mining and averaging of the weights."""

from collections.abc import Sequence

import torch
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from mitoray.common.curves import Curve, CurveRecorder
from mitoray.common.networks import descent, torch_runner, training_pass
from mitoray.common.progress import bar
from mitoray.segment.candidates import Segmenter
from mitoray.segment.crops import CropSource
from mitoray.segment.network import SegmenterNetwork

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
    for step in bar(label, items=range(settings.steps)):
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
