"""The networks' half of inference: from pixels to candidates with features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mitoray.data.transforms import orient
from mitoray.errors import UsageError
from mitoray.inference.bundle import InferenceSettings, Networks
from mitoray.inference.candidates import Cells, Segmenter
from mitoray.inference.scanning import Scanner
from mitoray.io.images import Image
from mitoray.networks.config import BackboneConfig, PatchSize, SecondStageConfig
from mitoray.networks.engines import Runner, open_network

BATCH_PIXELS = 32 * 64 * 64


@dataclass
class Extractor:
    """Runs a model's networks, in training as in detection. Each opens when it is first used."""

    networks: Networks
    settings: InferenceSettings
    read: Callable[[str], bytes]
    device: str = "cpu"
    runners: dict[str, Runner] = field(default_factory=dict)

    def open(self, name: str) -> Runner:
        if name not in self.runners:
            self.runners[name] = open_network(getattr(self.networks, name), self.read, self.device)
        return self.runners[name]

    def require_segmenter(self) -> None:
        if self.networks.segmenter is None:
            raise UsageError(
                "This model was trained on patches alone, so it cannot search a field."
                " Use 'classify' on patches, or train on annotated fields."
            )

    @property
    def scanner(self) -> Scanner:
        self.require_segmenter()
        assert self.networks.segmenter
        config = self.networks.segmenter.config
        segmenter = Segmenter(self.open("segmenter"), config, self.settings, self.device)
        return Scanner(segmenter, self._patch_sizes)

    def propose_centres(self, patches: Sequence[Image]) -> Cells:
        """Makes a candidate of the cell in the middle of each patch."""
        cells = Cells.join([self.propose_at(patch, patch.size_um[None] / 2) for patch in patches])
        if self.networks.segmenter is None:
            return cells
        return replace(cells, logits={"segmenter": self.scanner.segmenter.score_centres(patches)})

    def propose_at(self, image: Image, points_um: np.ndarray) -> Cells:
        """Makes candidates of given points, without the segmenter."""
        patches = {size: image.patches(points_um, *size) for size in self._patch_sizes}
        return Cells(points_um, patches=patches)

    def embed(self, cells: Cells, skip_rejected: bool = False) -> Cells:
        """Trades the cells' patches for features, and for the second stage's logits.

        With `skip_rejected`, those that the second stage rejects get zeros, which scoring ignores.
        """
        logits = dict(cells.logits)
        if second := self.networks.referee:
            patches = cells.patches[second.config.patch_size]
            logits["referee"] = self._run_second_stage(patches, second.config)
        embedded = replace(cells, logits=logits, patches={})
        if not (backbone := self.networks.backbone):  # in training, before there is one
            return embedded
        wanted = find_accepted(logits, len(cells), self.settings) | (not skip_rejected)
        patches = cells.patches[backbone.config.patch_size]
        computed = self._run_backbone(patches[wanted], backbone.config)
        features = np.zeros((len(cells), computed.shape[1]), np.float32)
        features[wanted] = computed
        return replace(embedded, features=features)

    @property
    def _patch_sizes(self) -> list[PatchSize]:
        later = self.networks.referee, self.networks.backbone
        return list(dict.fromkeys(network.config.patch_size for network in later if network))

    def _run_second_stage(self, patches: np.ndarray, config: SecondStageConfig) -> np.ndarray:
        """Returns a logit for each patch. One that its first orientation rejects gets no other."""
        side = self.settings.second_stage_cells

        def score(batch: np.ndarray) -> np.ndarray:
            maps = self.open("referee")(batch)
            core = slice((maps.shape[1] - side) // 2, (maps.shape[1] + side) // 2)
            return np.asarray(maps[:, core, core].mean(axis=(1, 2)))

        if not len(patches):
            return np.empty(0, np.float32)
        logits = _run_oriented(score, patches, range(1))[0]
        hopeful = logits > self.settings.rejected_logit
        if hopeful.any() and config.orientations > 1:
            others = _run_oriented(score, patches[hopeful], range(1, config.orientations))
            logits[hopeful] = np.mean([logits[hopeful], *others], axis=0)
        return logits

    def _run_backbone(self, patches: np.ndarray, config: BackboneConfig) -> np.ndarray:
        if not len(patches):
            return np.empty((0, 0), np.float32)
        features = _run_oriented(self.open("backbone"), patches, range(config.orientations))
        return np.asarray(features.mean(axis=0))


def find_accepted(
    logits: Mapping[str, np.ndarray], count: int, settings: InferenceSettings
) -> np.ndarray:
    """Returns a mask of the cells that the second stage lets through: all, if there is none."""
    return logits.get("referee", np.full(count, np.inf)) > settings.rejected_logit


def _run_oriented(run: Runner, patches: np.ndarray, orientations: range) -> np.ndarray:
    """Runs patches in batches, and returns the outputs in shape (orientations, patches, ...)."""
    step = max(1, BATCH_PIXELS // patches.shape[1] ** 2 // len(orientations))
    parts = []
    for start in range(0, len(patches), step):
        batch = patches[start : start + step]
        outputs = run(np.concatenate([orient(batch, way) for way in orientations]))
        parts.append(outputs.reshape(len(orientations), len(batch), *outputs.shape[1:]))
    return np.concatenate(parts, axis=1)
