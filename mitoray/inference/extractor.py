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
from mitoray.networks.config import PatchSize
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
    further_sizes: Sequence[PatchSize] = ()  # of patches that heads' own backbones want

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
        """Trades the cells' patches for features, and for the later networks' logits.

        With `skip_rejected`, those that a referee rejects get zeros, which scoring ignores.
        """
        logits = dict(cells.logits)
        if referee := self.networks.referee:
            patches = cells.patches[referee.config.patch_size]
            ways = referee.config.orientations
            logits["referee"] = self._run_hopeful(self._run_referee, patches, ways)[:, -1]
        if not (backbone := self.networks.backbone):  # in training, before there is one
            return replace(cells, logits=logits, patches={})
        config = backbone.config
        wanted = find_accepted(logits, len(cells), self.settings) | (not skip_rejected)
        patches = cells.patches[config.patch_size][wanted]
        if config.logit:
            outputs = self._run_hopeful(self._run_backbone, patches, config.orientations)
            outputs, logits["backbone"] = outputs[:, :-1], outputs[:, -1]
        else:
            outputs = _average(self._run_backbone, patches, range(config.orientations))
        features = np.zeros((len(cells), outputs.shape[1]), np.float32)
        features[wanted] = outputs
        return replace(cells, logits=logits, patches={}, features=features)

    @property
    def _patch_sizes(self) -> list[PatchSize]:
        later = self.networks.referee, self.networks.backbone
        own = [network.config.patch_size for network in later if network]
        return list(dict.fromkeys([*own, *self.further_sizes]))

    def _run_backbone(self, patches: np.ndarray) -> np.ndarray:
        return self.open("backbone")(patches)

    def _run_referee(self, patches: np.ndarray) -> np.ndarray:
        maps, side = self.open("referee")(patches), self.settings.referee_cells
        core = slice((maps.shape[1] - side) // 2, (maps.shape[1] + side) // 2)
        return np.asarray(maps[:, core, core].mean(axis=(1, 2))[:, None])

    def _run_hopeful(self, run: Runner, patches: np.ndarray, orientations: int) -> np.ndarray:
        """Averages outputs that end in a logit. A rejected patch gets only one orientation."""
        outputs = _average(run, patches, range(1))
        hopeful = outputs[:, -1] > self.settings.rejected_logit
        if hopeful.any() and orientations > 1:
            others = _average(run, patches[hopeful], range(1, orientations))
            outputs[hopeful] = (outputs[hopeful] + (orientations - 1) * others) / orientations
        return outputs


def find_accepted(
    logits: Mapping[str, np.ndarray], count: int, settings: InferenceSettings
) -> np.ndarray:
    """Returns a mask of the cells that the referee lets through: all, if there is none."""
    return logits.get("referee", np.full(count, np.inf)) > settings.rejected_logit


def _average(run: Runner, patches: np.ndarray, orientations: range) -> np.ndarray:
    """Runs patches in batches, and returns each one's mean output over the orientations."""
    step = max(1, BATCH_PIXELS // patches.shape[1] ** 2 // len(orientations))
    parts = []
    for start in range(0, len(patches), step):
        batch = patches[start : start + step]
        outputs = run(np.concatenate([orient(batch, way) for way in orientations]))
        parts.append(outputs.reshape(len(orientations), len(batch), -1).mean(axis=0))
    return np.concatenate(parts) if parts else np.empty((0, 1), np.float32)
