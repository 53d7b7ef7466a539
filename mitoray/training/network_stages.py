"""The stages that give a model its networks, and the recipe by which each is trained.

torch is imported only when one has work to do.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from mitoray.training.crops import Recipe, Sampling
from mitoray.training.run import CHECKPOINT
from mitoray.training.stages import Context, Output, Stage

NETWORK_BYTES = 10**8
"""About what a default network takes on disk, with its copies."""

MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit on one ONNX file
CROPS_PER_GPU = 32
"""By default a batch is spread over GPUs no thinner than this, or they would mostly wait."""

# The relative weight of each source of crop centres, for each network.
SOURCES = {
    "mitoses": (0.40, 0.25, 0.50),
    "false alarms": (0.38, 0.40, 0.42),
    "look-alikes": (0.10, 0.05, 0.07),
    "dark nuclei": (0.16, 0.03, 0.01),
    "anywhere": (0.06, 0.01, 0.00),
    "positive patches": (0.20, 0.25, 0.50),
    "negative patches": (0.10, 0.10, 0.50),
    "neighbours": (0.08, 0.12, 0.00),
}
SEGMENTER_WEIGHTS, SECOND_STAGE_WEIGHTS, BACKBONE_WEIGHTS = (
    {source: weights[column] for source, weights in SOURCES.items()} for column in range(3)
)


class NetworkStage(Stage):
    """Builds a network from its first weights, trains it if it has samples, and exports it.

    The weights are loaded here, before any work, so workers need no access to a model hub.
    """

    title: str

    @property
    def settings(self) -> Any:
        return getattr(self.config, self.name)

    @property
    def samples(self) -> Sequence[Sample]:
        """The samples to train and to validate on."""
        return self.plan.training.samples

    @abstractmethod
    def build_network(self) -> Any: ...

    @abstractmethod
    def make_recipe(self) -> Recipe:
        """Says how `self.network` is trained."""

    def describe(self) -> object:
        weights = self.settings.weights
        if weights not in ("pretrained", "random"):
            if not reach_path(weights).is_file():
                raise UsageError(
                    f"{weights}: no such file. Set {self.name}.weights to a checkpoint, or to"
                    " 'pretrained'."
                )
            weights = digest_file(reach_path(weights))
        unrelated = {"weights", "candidates_per_mitosis", "validation_share"}
        data = [(sample.key, sample in self.plan.validation) for sample in self.samples]
        seed = self.config.seed if data or weights == "random" else None
        return self.settings.model_dump(exclude=unrelated), weights, data, seed

    def estimate_stored_bytes(self) -> int:
        return NETWORK_BYTES

    def estimate_tile_bytes(self) -> int:
        return measure_cache(self.samples, self.settings.mpp)

    def prepare(self) -> None:
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.config.seed)
            self.network = self.build_network()
            self.recipe = self.make_recipe()
        if self.samples and self.recipe.batch_size < 2 * (self.config.resources.train_workers or 1):
            raise UsageError(
                f"The {self.name}'s batch of {self.recipe.batch_size} leaves a worker fewer than"
                " two crops. Raise its batch_size, or lower resources.train_workers."
            )

    def run(self, inputs: Output, context: Context) -> Output:
        from mitoray.networks.torch_support import export

        curves = {self.title: self._train(inputs, context)} if self.samples else {}
        network, config = self.network, self.network.config
        del self.network, self.recipe
        contents = export(network, config.patch_size[0], any_size=self.name == "segmenter")
        names = {kind: name_file(self.name, data, f".{kind}") for kind, data in contents.items()}
        stored = {"config": config.model_dump(mode="json"), **names}
        stored["channels"] = getattr(network, "channels", ())
        files = {name: contents[kind] for kind, name in names.items()}
        return Output(manifest={"networks": {self.name: stored}}, files=files, curves=curves)

    def _train(self, inputs: Output, context: Context) -> Curve:
        """Trains the network in place. An earlier segmenter in `inputs` mines for it."""
        from mitoray.training.trainer import TrainingTask

        run, workers, recipe = context.run, context.workers, self.recipe
        temporary = Path(f"mitoray-tiles-{compute_key(str(run.folder.absolute()))}")
        task = TrainingTask(
            label=f"Training the {self.name}",
            recipe=recipe,
            samples=[sample for sample in self.samples if sample not in self.plan.validation],
            validation=[sample for sample in self.samples if sample in self.plan.validation],
            miner=inputs.make_extractor(workers.device) if inputs.files else None,
            seed=self.config.seed,
            device=workers.device,
            tile_folder=run.find_tile_folder(workers.address) or temporary,
        )
        with show_progress(task.label, recipe.steps, hidden=not workers.on_ray) as progress:
            checkpoints = _CheckpointFile(context.folder(self.name) / CHECKPOINT, progress)
            if earlier := checkpoints.read():
                log.info(f"Resuming the {self.name} at step {checkpoints.show(earlier)}.")
            workers.train(task, checkpoints, max(1, recipe.batch_size // CROPS_PER_GPU))
        return task.finish(checkpoints.read() or b"")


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
    title = "Segmenter"
    config_type = SegmenterConfig

    @property
    def is_wanted(self) -> bool:
        return bool(self.plan.training.fields and self.settings.steps)

    def build_network(self) -> Any:
        from mitoray.networks.segmenter import SegmenterNetwork

        return SegmenterNetwork(self.settings.narrow(self.config_type), self.settings.weights)

    def make_recipe(self) -> Recipe:
        settings = self.settings
        steps = choose_steps(self.settings, self.samples)
        sampling = Sampling(
            SEGMENTER_WEIGHTS,
            settings.patch_size,
            shift_um=0.3 * math.prod(settings.patch_size),
            # Other labs' mitoses are missed more for being small than for their colour.
            most_shrunk=1.3 if self.plan.training.patches else 1.5,
            stain_jitter=settings.stain_jitter,
            mined_per_mitosis=4,
        )
        mine_at = sorted({round(share * steps) for share in self.config.segmenter.mine_at})
        batch_size, rate = settings.crops_per_step, settings.learning_rate
        return Recipe(self.network, sampling, steps, batch_size, rate, "adamw", mine_at)


class SecondStage(SegmenterStage):
    """Learns from the segmenter's false alarms, in the images as they are and restained."""

    name = "referee"
    title = "Referee"
    inputs = ("segmenter",)
    config_type = SecondStageConfig

    def make_recipe(self) -> Recipe:
        recipe = super().make_recipe()
        sampling = replace(
            recipe.sampling, weights=SECOND_STAGE_WEIGHTS, most_shrunk=1.2, mined_per_mitosis=10
        )
        return replace(recipe, sampling=sampling, mine_at=(0, 0))


class BackboneStage(NetworkStage):
    """Exports the backbone, after any fine-tuning through a linear layer that is then dropped."""

    name = "backbone"
    title = "Fine-tuning"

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
        return network

    def make_recipe(self) -> Recipe:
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
        return Recipe(
            network=self.network.add_linear_layer(finetune.dropout),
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
