"""The stages that give a model its networks.

torch is imported only when one has work to do.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mitoray.data.samples import Sample
from mitoray.data.tile_cache import measure_cache
from mitoray.errors import UsageError
from mitoray.evaluation.objectives import Metric
from mitoray.inference.bundle import name_file
from mitoray.networks.config import (
    BackboneConfig,
    SegmenterConfig,
)
from mitoray.numerics import Curve
from mitoray.progress import log, show_progress
from mitoray.storage import compute_key, digest_file, reach_path, read_if_present, write_atomically
from mitoray.training.base import measure_gain, rank_by_network
from mitoray.training.recipes import (
    Recipe,
    make_backbone_recipe,
    make_papers_recipe,
    make_segmenter_recipe,
)
from mitoray.training.run import CHECKPOINT
from mitoray.training.stages import Context, Output, Stage

NETWORK_BYTES = 10**8
"""About what a default network takes on disk, with its copies."""

MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit on one ONNX file
CROPS_PER_GPU = 32
"""By default a batch is spread over GPUs no thinner than this, or they would mostly wait."""


class NetworkStage(Stage):
    """Builds a network from its first weights, trains it if it has samples, and exports it.

    The weights are loaded here, before any work, so workers need no access to a model hub. An
    inherited network is replaced only if the validation images show a gain.
    """

    title: str

    @property
    def is_inherited(self) -> bool:
        return self.name in self.plan.inherited

    @property
    def first_weights(self) -> str:
        """What the network is built with. An inherited one gets its weights when the stage runs."""
        return "random" if self.is_inherited else self.settings.weights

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
        from safetensors.torch import load

        from mitoray.networks.torch_support import export

        if self.is_inherited:
            stored = inputs.manifest["networks"][self.name]
            self.network.load_state_dict(load(inputs.files[stored["safetensors"]]))
        curves = {self.title: self._train(inputs, context)} if self.samples else {}
        network, config = self.network, self.network.config
        del self.network, self.recipe
        contents = export(network, config.patch_size[0], any_size=self.name == "segmenter")
        names = {kind: name_file(self.name, data, f".{kind}") for kind, data in contents.items()}
        stored = {"config": config.model_dump(mode="json"), **names}
        stored["channels"] = getattr(network, "channels", ())
        files = {name: contents[kind] for kind, name in names.items()}
        output = Output(manifest={"networks": {self.name: stored}}, files=files, curves=curves)
        return self._keep_if_better(inputs, output, context) if self.is_inherited else output

    def _keep_if_better(self, inputs: Output, adapted: Output, context: Context) -> Output:
        options = inputs, Output.merge([inputs, adapted])
        before, after = (rank_by_network(context, option, self.name) for option in options)
        gain, is_clear = measure_gain(before, after, Metric("average_precision"))
        told = f"Adapting the {self.name} changed its held-out average precision by {gain:+.3f}"
        if not is_clear:
            return Output(notes=[f"{told}, which is no clear gain. It stays the base model's."])
        adapted.notes = [f"{told}."]
        adapted.details["inherited"] = [n for n in inputs.details["inherited"] if n != self.name]
        if self.name == "backbone":
            adapted.manifest["references"] = []
        return adapted

    def _train(self, inputs: Output, context: Context) -> Curve:
        """Trains the network in place. An earlier segmenter in `inputs` mines for it."""
        from mitoray.training.trainer import TrainingTask

        run, workers, recipe = context.run, context.workers, self.recipe
        has_miner = self.name != "segmenter" and self.plan.training.trains_detector
        temporary = Path(f"mitoray-tiles-{compute_key(str(run.folder.absolute()))}")
        task = TrainingTask(
            label=f"Training the {self.name}",
            recipe=recipe,
            samples=[sample for sample in self.samples if sample not in self.plan.validation],
            validation=[sample for sample in self.samples if sample in self.plan.validation],
            miner=inputs.keep_segmenter().make_extractor(workers.device) if has_miner else None,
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
    inputs = ("base",)

    @property
    def is_wanted(self) -> bool:
        return self.plan.training.trains_detector and not self.plan.is_frozen(self.name)

    def build_network(self) -> Any:
        from mitoray.networks.segmenter import SegmenterNetwork

        return SegmenterNetwork(self.settings.narrow(SegmenterConfig), self.first_weights)

    def make_recipe(self) -> Recipe:
        return make_segmenter_recipe(self.network, self.plan)


class BackboneStage(NetworkStage):
    """Exports the backbone, after any fine-tuning."""

    name = "backbone"
    title = "Fine-tuning"

    @property
    def inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("base", "segmenter") if self.samples else ()

    @property
    def is_wanted(self) -> bool:
        return not self.plan.is_frozen(self.name)

    @property
    def samples(self) -> Sequence[Sample]:
        if self.config.finetune.steps:
            return self.plan.training.samples
        return self.plan.examples if self.config.finetune.epochs else ()

    def describe(self) -> object:
        parts = [super().describe()]
        if self.settings.name.startswith("local-dir:"):
            folder = Path(self.settings.name.removeprefix("local-dir:"))
            parts.append([digest_file(path) for path in sorted(folder.glob("*")) if path.is_file()])
        if self.config.finetune.steps:
            parts.append([self.config.heads and [c.label for s in self.samples for c in s.cells]])
            parts.append([head.classes for head in self.config.heads.values()])
        if self.samples:
            parts += [
                self.config.finetune.model_dump(),
                self.config.segmenter.candidates_per_mitosis,
            ]
        return parts

    def build_network(self) -> Any:
        from mitoray.networks.backbone import BackboneNetwork

        shape = self.settings.model_dump(exclude={"weights"})
        config = BackboneConfig(**shape, logit=bool(self.config.finetune.steps))
        network = BackboneNetwork(config, self.first_weights)
        if sum(weights.nbytes for weights in network.parameters()) > MAX_GRAPH_BYTES:
            raise UsageError(
                f"'{self.settings.name}' has over 2 GB of weights up to its last used layer."
                " Choose earlier backbone.layers, or a smaller backbone."
            )
        return network

    def make_recipe(self) -> Recipe:
        make = make_backbone_recipe if self.config.finetune.steps else make_papers_recipe
        return make(self.network, self.plan)
