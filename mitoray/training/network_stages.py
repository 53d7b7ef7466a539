"""The two stages that need torch: training the segmenter, and preparing the backbone."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from mitoray.common.curves import Curve
from mitoray.common.device import best_device, cpu_count
from mitoray.common.errors import UsageError
from mitoray.common.files import new_folder
from mitoray.common.networks import export
from mitoray.common.progress import bar
from mitoray.data.views import View
from mitoray.features.finetuning import MARGIN, finetune
from mitoray.features.network import BackboneNetwork
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.bundle import file_name
from mitoray.pipeline.manifest import NetworkFiles
from mitoray.segment.network import SegmenterNetwork
from mitoray.segment.settings import SegmenterShape
from mitoray.segment.training import train_segmenter
from mitoray.training.extraction import Extractor
from mitoray.training.plan import Plan
from mitoray.training.run import Run
from mitoray.training.stored_networks import NOTES, NetworkNotes
from mitoray.training.study import label_candidates, require_both_classes

MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit on one ONNX file


class NetworkStages:
    """Making this loads every pretrained weight, so a failed download stops the run at once."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan, config = run, plan, plan.config
        self.segmenter = self.backbone = None
        torch.set_num_threads(cpu_count())
        if plan.segmenter_key and not run.stage("segmenter", plan.segmenter_key).exists():
            torch.manual_seed(config.seed)
            self.segmenter = SegmenterNetwork(config.segmenter, config.segmenter.weights)
        if not run.stage("backbone", plan.backbone_key).exists():
            torch.manual_seed(config.seed)
            self.backbone = BackboneNetwork(config.backbone.shape(), config.backbone.weights)
            if sum(weights.nbytes for weights in self.backbone.parameters()) > MAX_GRAPH_BYTES:
                raise UsageError(
                    f"'{config.backbone.name}' has over 2 GB of weights up to its last used layer."
                    " Choose earlier backbone.layers, or a smaller backbone."
                )

    def complete(self, extractor: Extractor) -> None:
        config, device = self.plan.config, best_device()
        if self.segmenter and self.plan.segmenter_key:
            torch.manual_seed(config.seed)
            samples, settings = self.plan.training.samples, config.segmenter
            curve = train_segmenter(self.segmenter, samples, settings, config.seed, device)
            folder = self.run.stage("segmenter", self.plan.segmenter_key)
            _store(self.segmenter, settings.shape(), curve, folder)
        if self.backbone:
            tuned = None
            if config.finetune.epochs:
                patches, labels = self._labelled_patches(extractor, self.backbone.shape)
                torch.manual_seed(config.seed)
                tuned = finetune(
                    self.backbone, patches, labels, config.finetune, config.seed, device
                )
            folder = self.run.stage("backbone", self.plan.backbone_key)
            _store(self.backbone, self.backbone.shape, tuned, folder)
        self.segmenter = self.backbone = None

    def _labelled_patches(
        self, extractor: Extractor, shape: BackboneShape
    ) -> tuple[np.ndarray, np.ndarray]:
        patches, labels = [], []
        for sample in bar("Cutting patches", items=self.plan.finetuning_samples):
            points_um = extractor.candidates(View(sample)).points_um
            side_px = 2 * round(MARGIN * shape.patch_px / 2)
            patches.append(sample.read().patches(points_um, side_px, shape.mpp))
            labels.append(label_candidates(sample, points_um))
        return np.concatenate(patches), require_both_classes(np.concatenate(labels))


def _store(
    network: nn.Module, shape: SegmenterShape | BackboneShape, curve: Curve | None, folder: Path
) -> None:
    if isinstance(shape, SegmenterShape):
        role, contents = "segmenter", export(network, shape.crop_px, any_size=True)
    else:
        role, contents = "backbone", export(network, shape.patch_px, any_size=False)
    names = {kind: file_name(role, content, f".{kind}") for kind, content in contents.items()}
    notes = NetworkNotes(shape=shape, files=NetworkFiles(**names), curve=curve)
    with new_folder(folder) as draft:
        for kind, name in names.items():
            (draft / name).write_bytes(contents[kind])
        (draft / NOTES).write_text(notes.model_dump_json(indent=1), encoding="utf-8")
