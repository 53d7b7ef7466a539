"""The stages that need torch: the segmenter, its referee and the backbone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mitoray.data.samples import Sample, View
from mitoray.device import openmp_threads
from mitoray.errors import UsageError
from mitoray.inference.bundle import NetworkFiles, file_name
from mitoray.inference.candidates import Candidates, Segmenter
from mitoray.models.backbone import BackboneNetwork
from mitoray.models.config import BackboneConfig, SecondStageConfig, SegmenterConfig
from mitoray.models.segmenter import SegmenterNetwork
from mitoray.models.torch_support import export
from mitoray.progress import Curve, show_progress
from mitoray.training.config import Config
from mitoray.training.crops import CropSource
from mitoray.training.features import (
    NOTES_OF,
    Extractor,
    Network,
    is_stored,
    label_candidates,
    require_both_classes,
)
from mitoray.training.plan import Plan
from mitoray.training.run import Run
from mitoray.training.trainer import MARGIN, finetune, train_segmenter

MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit on one ONNX file


class NetworkStages:
    """Making this loads every pretrained weight, so a failed download stops the run at once.

    Workers get the weights from here, and need no access to a model hub.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        config = plan.config
        self.segmenter = self.referee = self.backbone = None
        if plan.segmenter_key and not is_stored(run.stage("segmenter", plan.segmenter_key)):
            _prepare(config)
            self.segmenter = SegmenterNetwork(config.segmenter, config.segmenter.weights)
        if plan.referee_key and not is_stored(run.stage("referee", plan.referee_key)):
            _prepare(config)
            self.referee = SegmenterNetwork(config.referee, config.referee.weights)
        if not is_stored(run.stage("backbone", plan.backbone_key)):
            _prepare(config)
            self.backbone = BackboneNetwork(config.backbone.shape(), config.backbone.weights)
            if sum(weights.nbytes for weights in self.backbone.parameters()) > MAX_GRAPH_BYTES:
                raise UsageError(
                    f"'{config.backbone.name}' has over 2 GB of weights up to its last used layer."
                    " Choose earlier backbone.layers, or a smaller backbone."
                )

    def complete(self, extractor: Extractor) -> None:
        plan, config, call = extractor.plan, extractor.plan.config, extractor.workers.call
        device = extractor.workers.device
        if self.segmenter and extractor.segmenter:
            train = partial(_trained, self.segmenter, plan.training.samples, config, device)
            extractor.segmenter.store(call("Training the segmenter", train))
        if self.referee and extractor.referee and extractor.segmenter:
            first = extractor.segmenter.load(device)
            school = partial(_schooled, self.referee, first, plan.training.samples, config)
            extractor.referee.store(call("Training the referee", school))
        if self.backbone and config.finetune.epochs:
            samples = plan.finetuning_samples
            found = extractor.candidates([View(sample) for sample in samples])
            tune = partial(_finetuned, self.backbone, samples, found, config, device)
            extractor.backbone.store(call("Fine-tuning the backbone", tune))
        elif self.backbone:
            extractor.backbone.store(_exported_backbone(self.backbone, None))
        self.segmenter = self.referee = self.backbone = None


def _prepare(config: Config) -> None:
    torch.set_num_threads(openmp_threads())
    torch.manual_seed(config.seed)


def _trained(
    network: SegmenterNetwork, samples: Sequence[Sample], config: Config, device: str
) -> Network[SegmenterConfig]:
    _prepare(config)
    shape, mine_at = config.segmenter.shape(), config.segmenter.mine_at
    crops = CropSource(samples, config.segmenter, np.random.default_rng(config.seed))
    curve = train_segmenter(network, crops, mine_at, device, "Training the segmenter")
    return _packed("segmenter", export(network, shape.crop_px, any_size=True), shape, curve=curve)


def _schooled(
    network: SegmenterNetwork,
    first: Network[SegmenterConfig],
    samples: Sequence[Sample],
    config: Config,
) -> Network[SecondStageConfig]:
    """The referee, which learns from the false alarms of the `first` network."""
    _prepare(config)
    shape = config.referee.shape()
    segmenter = Segmenter(first.runner, first.notes.shape, first.device)
    crops = CropSource(samples, config.referee, np.random.default_rng(config.seed))
    for restained in False, True:
        crops.mine(segmenter, restained)
    curve = train_segmenter(network, crops, (), first.device, "Training the referee")
    return _packed("referee", export(network, shape.crop_px, any_size=False), shape, curve=curve)


def _finetuned(
    network: BackboneNetwork,
    samples: Sequence[Sample],
    found: Sequence[Candidates],
    config: Config,
    device: str,
) -> Network[BackboneConfig]:
    patches, labels, shape = [], [], network.config
    side_px = 2 * round(MARGIN * shape.patch_px / 2)
    for sample, own in zip(show_progress("Cutting patches", items=samples), found, strict=True):
        patches.append(View(sample).read().patches(own.points_um, side_px, shape.mpp))
        labels.append(label_candidates(sample, own.points_um))
    examples = np.concatenate(patches), require_both_classes(np.concatenate(labels))
    _prepare(config)
    curve = finetune(network, *examples, config.finetune, config.seed, device)
    return _exported_backbone(network, curve)


def _exported_backbone(network: BackboneNetwork, curve: Curve | None) -> Network[BackboneConfig]:
    contents = export(network, network.config.patch_px, any_size=False)
    return _packed("backbone", contents, network.config, curve=curve, channels=network.channels)


def _packed(role: str, contents: dict[str, bytes], shape: object, **more: object) -> Network[Any]:
    names = {kind: file_name(role, content, f".{kind}") for kind, content in contents.items()}
    notes = NOTES_OF[type(shape)](shape=shape, files=NetworkFiles(**names), **more)
    return Network(notes, {name: contents[kind] for kind, name in names.items()})
