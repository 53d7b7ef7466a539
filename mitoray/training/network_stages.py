"""The stages that give a model its networks, and the recipe by which each is trained.

torch is imported only when one has work to do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mitoray.data.samples import Field, Patch, Sample, count_positives
from mitoray.data.tile_cache import measure_cache
from mitoray.errors import UsageError
from mitoray.inference.bundle import name_file
from mitoray.networks.config import (
    BackboneConfig,
    SecondStageConfig,
    SegmenterConfig,
    TrainingSettings,
)
from mitoray.numerics import Curve
from mitoray.progress import log, show_progress
from mitoray.storage import compute_key, digest_file, reach_path, read_if_present, write_atomically
from mitoray.training.crops import Sampling
from mitoray.training.run import CHECKPOINT
from mitoray.training.stages import Context, Output, Stage

NETWORK_BYTES = 10**8
"""About what a default network takes on disk, with its copies."""

MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit on one ONNX file
CROPS_PER_GPU = 32
"""By default a batch is spread over GPUs no thinner than this, or they would mostly wait."""

SEGMENTER_WEIGHTS = {
    "mitoses": 0.40,
    "false alarms": 0.38,
    "look-alikes": 0.10,
    "dark nuclei": 0.16,
    "anywhere": 0.06,
    "positive patches": 0.20,
    "negative patches": 0.10,
    "neighbours": 0.08,
}
SECOND_STAGE_WEIGHTS = {
    "mitoses": 0.25,
    "false alarms": 0.40,
    "look-alikes": 0.05,
    "dark nuclei": 0.03,
    "anywhere": 0.01,
    "positive patches": 0.25,
    "negative patches": 0.10,
    "neighbours": 0.12,
}
BACKBONE_WEIGHTS = {
    "mitoses": 0.50,
    "false alarms": 0.42,
    "look-alikes": 0.07,
    "dark nuclei": 0.01,
    "positive patches": 0.50,
    "negative patches": 0.50,
}


class NetworkStage(Stage):
    """Builds a network from its first weights, trains it, and exports it.

    The weights are loaded here, before any work, so workers need no access to a model hub.
    """

    network: Any

    @property
    def settings(self) -> Any:
        return getattr(self.config, self.name)

    @property
    def samples(self) -> Sequence[Sample]:
        """The samples to train and to validate on."""
        return self.plan.training.samples

    def build_network(self) -> Any:
        raise NotImplementedError

    def describe(self) -> object:
        weights, seed = self.settings.weights, self.config.seed
        if weights not in ("pretrained", "random"):
            if not reach_path(weights).is_file():
                raise UsageError(
                    f"{weights}: no such file. Set {self.name}.weights to a checkpoint, or to"
                    " 'pretrained'."
                )
            weights = digest_file(reach_path(weights))
        unrelated = {"weights", "candidates_per_mitosis", "validation_share"}
        data = [(sample.key, sample in self.plan.validation) for sample in self.samples]
        is_random = data or weights == "random"
        return (
            self.settings.model_dump(exclude=unrelated),
            weights,
            data,
            seed if is_random else None,
        )

    def prepare(self) -> None:
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.config.seed)
            self.network = self.build_network()

    def estimate_stored_bytes(self) -> int:
        return NETWORK_BYTES

    def estimate_tile_bytes(self) -> int:
        return measure_cache(self.samples, self.settings.mpp)

    def train(self, context: Context, inputs: Output, **recipe: Any) -> Curve:
        """Trains `recipe["network"]` in place. An earlier segmenter in `inputs` mines for it."""
        from mitoray.training.trainer import TrainingTask

        workers, label = context.workers, f"Training the {self.name}"
        in_temporary_folder = Path(
            f"mitoray-tiles-{compute_key(str(context.run.folder.absolute()))}"
        )
        task = TrainingTask(
            label=label,
            samples=[sample for sample in self.samples if sample not in self.plan.validation],
            validation=[sample for sample in self.samples if sample in self.plan.validation],
            miner=inputs.make_extractor(workers.device) if inputs.files else None,
            seed=self.config.seed,
            device=workers.device,
            tile_folder=context.run.find_tile_folder(workers.address) or in_temporary_folder,
            **recipe,
        )
        if (self.config.resources.train_workers or 1) > task.batch_size // 2:
            raise UsageError(
                f"A batch of {task.batch_size} leaves some of resources.train_workers fewer than"
                " two crops. Raise the batch_size, or lower the number of workers."
            )
        with show_progress(label, task.steps, hidden=not workers.on_ray) as progress:
            checkpoints = _CheckpointFile(context.folder(self.name) / CHECKPOINT, progress)
            if earlier := checkpoints.read():
                log.info(f"Resuming the {self.name} at step {checkpoints.show(earlier)}.")
            workers.train(task, checkpoints, max(1, task.batch_size // CROPS_PER_GPU))
        return task.finish(checkpoints.read() or b"")

    def export(self, curves: dict[str, Curve], **details: Any) -> Output:
        from mitoray.networks.torch_support import export

        config = self.network.config
        contents = export(self.network, config.patch_size[0], any_size=self.name == "segmenter")
        del self.network
        names = {kind: name_file(self.name, data, f".{kind}") for kind, data in contents.items()}
        stored = {"config": config.model_dump(mode="json"), **names, **details}
        files = {name: contents[kind] for kind, name in names.items()}
        return Output(manifest={"networks": {self.name: stored}}, files=files, curves=curves)


@dataclass(frozen=True)
class _CheckpointFile:
    """A network's latest checkpoint. Each new one moves the bar for a training on workers."""

    path: Path
    progress: Any

    def read(self) -> bytes | None:
        return read_if_present(self.path)

    def write(self, content: bytes) -> None:
        write_atomically(self.path, content)
        if not self.progress.disable:
            self.show(content)

    def show(self, content: bytes) -> int:
        from mitoray.training.trainer import count_steps

        self.progress.update((steps := count_steps(content)) - self.progress.n)
        return steps


class SegmenterStage(NetworkStage):
    name = "segmenter"
    config_type = SegmenterConfig

    @property
    def is_wanted(self) -> bool:
        return bool(self.plan.training.fields and self.settings.steps)

    def build_network(self) -> Any:
        from mitoray.networks.segmenter import SegmenterNetwork

        return SegmenterNetwork(self.settings.narrow(self.config_type), self.settings.weights)

    def run(self, inputs: Output, context: Context) -> Output:
        steps = choose_steps(self.settings, self.samples)
        # Other labs' mitoses are missed more for being small than for their colour.
        most_shrunk = 1.3 if self.plan.training.patches else 1.5
        sampling = self._make_sampling(SEGMENTER_WEIGHTS, most_shrunk, mined_per_mitosis=4)
        mine_at = sorted({round(share * steps) for share in self.settings.mine_at})
        return self._train_and_export(context, inputs, sampling, mine_at)

    def _make_sampling(
        self, weights: dict[str, float], most_shrunk: float, mined_per_mitosis: int
    ) -> Sampling:
        size, jitter = self.settings.patch_size, self.settings.stain_jitter
        return Sampling(
            weights, size, 0.3 * math.prod(size), most_shrunk, jitter, mined_per_mitosis
        )

    def _train_and_export(
        self, context: Context, inputs: Output, sampling: Sampling, mine_at: Sequence[int]
    ) -> Output:
        curve = self.train(
            context,
            inputs,
            network=self.network,
            sampling=sampling,
            steps=choose_steps(self.settings, self.samples),
            batch_size=self.settings.crops_per_step,
            learning_rate=self.settings.learning_rate,
            optimiser="adamw",
            mine_at=mine_at,
        )
        return self.export({self.name.capitalize(): curve})


class SecondStage(SegmenterStage):
    """Learns from the segmenter's false alarms, in the images as they are and restained."""

    name = "referee"
    inputs = ("segmenter",)
    config_type = SecondStageConfig

    def run(self, inputs: Output, context: Context) -> Output:
        sampling = self._make_sampling(SECOND_STAGE_WEIGHTS, most_shrunk=1.2, mined_per_mitosis=10)
        return self._train_and_export(context, inputs, sampling, mine_at=(0, 0))


class BackboneStage(NetworkStage):
    """Exports the backbone, after any fine-tuning through a linear layer that is then dropped."""

    name = "backbone"

    @property
    def inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("segmenter",) if self.config.finetune.epochs else ()

    @property
    def samples(self) -> Sequence[Sample]:
        return self.plan.examples if self.config.finetune.epochs else ()

    def describe(self) -> object:
        parts = [super().describe()]
        if self.settings.name.startswith("local-dir:"):
            folder = Path(self.settings.name.removeprefix("local-dir:"))
            parts.append([digest_file(path) for path in sorted(folder.glob("*")) if path.is_file()])
        if self.config.finetune.epochs:
            parts += [
                self.config.finetune.model_dump(),
                self.config.segmenter.candidates_per_mitosis,
            ]
        return parts

    def build_network(self) -> Any:
        from mitoray.networks.backbone import BackboneNetwork

        network = BackboneNetwork(self.settings.narrow(BackboneConfig), self.settings.weights)
        if sum(weights.nbytes for weights in network.parameters()) > MAX_GRAPH_BYTES:
            raise UsageError(
                f"'{self.settings.name}' has over 2 GB of weights up to its last used layer."
                " Choose earlier backbone.layers, or a smaller backbone."
            )
        self.classifier = network.add_linear_layer(self.config.finetune.dropout)
        return network

    def run(self, inputs: Output, context: Context) -> Output:
        curves = {"Fine-tuning": self._finetune(inputs, context)} if self.samples else {}
        del self.classifier
        return self.export(curves, channels=self.network.channels)

    def _finetune(self, inputs: Output, context: Context) -> Curve:
        """Fine-tunes on both classes equally. An epoch is as many crops as there are candidates."""
        finetune, per_mitosis = self.config.finetune, self.config.segmenter.candidates_per_mitosis
        seen = [sample for sample in self.samples if sample not in self.plan.validation]
        fields = [sample for sample in seen if isinstance(sample, Field)]
        examples = per_mitosis * count_positives(fields) + sum(isinstance(s, Patch) for s in seen)
        sampling = Sampling(
            BACKBONE_WEIGHTS,
            self.network.config.patch_size,
            shift_um=1.5 if fields else 1.0,  # candidates lie a little off their marks
            most_shrunk=1.2,
            stain_jitter=finetune.stain_jitter,
            mined_per_mitosis=per_mitosis,
            mining_logit=-9.0,
            dense=False,
        )
        return self.train(
            context,
            inputs,
            network=self.classifier,
            sampling=sampling,
            steps=finetune.epochs * math.ceil(examples / finetune.batch_size),
            batch_size=finetune.batch_size,
            learning_rate=finetune.learning_rate,
            optimiser=finetune.optimiser,
            mine_at=(0,) if fields else (),
        )


def choose_steps(settings: TrainingSettings, samples: Sequence[Sample]) -> int:
    """Returns the steps that were set, or else as many as the data calls for."""
    if settings.steps != "auto":
        return settings.steps
    area_mm2 = sum(sample.area_mm2 for sample in samples)
    return int(round(1750 + 2 * count_positives(samples) + 5 * area_mm2, -2))
