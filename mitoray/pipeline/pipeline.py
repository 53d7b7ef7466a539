"""The pipeline, in two halves that can run in different processes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mitoray.classifiers.learners import Scorer, load_scorer
from mitoray.common.device import best_device, cpu_count
from mitoray.common.errors import UsageError
from mitoray.data.images import Image, ImageSource, check_patch_size, read_image
from mitoray.features.columns import taken
from mitoray.features.embedder import Embedder
from mitoray.pipeline.bundle import Bundle, open_bundle
from mitoray.pipeline.hotspot import WINDOW_MM2, find_hotspot, tissue_mm2
from mitoray.pipeline.networks import open_network
from mitoray.pipeline.results import Classification, Detection, Detections
from mitoray.pipeline.scoring import fused, probability
from mitoray.segment.candidates import Candidates, Segmenter


@dataclass(frozen=True)
class Proposal:
    """What the first half hands to the second: candidates, with the pixels around each."""

    candidates: Candidates
    patches: np.ndarray
    mpp: float
    size_um: np.ndarray
    tissue_mm2: float


class Pipeline:
    """Each half opens its networks when first used; `load` opens both at once."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest

    def detect(self, image: ImageSource, mpp: float | None = None) -> Detections:
        """Finds the mitoses in a file, its bytes, or an RGB array of shape (height, width, 3)."""
        return self.detections(self.propose(read_image(image, mpp)))

    def classify(self, patch: ImageSource, mpp: float | None = None) -> Classification:
        """Judges the cell in the middle of a patch."""
        name = "the patch" if isinstance(patch, bytes | np.ndarray) else patch
        return self.classification(self.propose_centre(read_image(patch, mpp), name))

    @cached_property
    def segmenter(self) -> Segmenter | None:
        part = self.manifest.segmenter
        if part is None:
            return None
        run = open_network(part.shape, part.files, self.bundle.read, best_device())
        return Segmenter(run, part.shape)

    @cached_property
    def embedder(self) -> Embedder:
        part = self.manifest.backbone
        run = open_network(part.shape, part.files, self.bundle.read, best_device())
        return Embedder(run, part.shape)

    @cached_property
    def scorers(self) -> list[Scorer]:
        members = self.manifest.members
        return [load_scorer(m.kind, self.bundle.read(m.file), cpu_count()) for m in members]

    def require_segmenter(self) -> None:
        if self.manifest.segmenter is None:
            raise UsageError(
                "This model was trained on patches alone, so it cannot search a field."
                " Use 'classify' on patches, or train on annotated fields."
            )

    def propose(self, image: Image) -> Proposal:
        self.require_segmenter()
        assert self.segmenter and self.manifest.segmenter
        found = self.segmenter.candidates(image, self.manifest.segmenter.candidate_logit)
        return self._proposal(image, found)

    def propose_centre(self, patch: Image, name: object) -> Proposal:
        check_patch_size(patch.size_um, name)
        return self._proposal(patch, centre_candidate(patch, self.segmenter))

    def _proposal(self, image: Image, found: Candidates) -> Proposal:
        shape = self.manifest.backbone.shape
        patches = image.patches(found.points_um, shape.patch_px, shape.mpp)
        return Proposal(found, patches, image.mpp, image.size_um, tissue_mm2(image))

    def probabilities(self, proposal: Proposal) -> np.ndarray:
        features = self.embedder.embed(proposal.patches)
        return self.score(features, proposal.candidates.logits)

    def score(self, features: np.ndarray, segmenter_logits: np.ndarray) -> np.ndarray:
        if not len(features):
            return np.empty(0)
        weight = self.manifest.segmenter.weight if self.manifest.segmenter else 0
        members = self.manifest.members
        logits = [s(taken(features, m.columns)) for s, m in zip(self.scorers, members, strict=True)]
        scores = fused(logits, [member.share for member in members], segmenter_logits, weight)
        return probability(scores, self.manifest.decision)

    def detections(self, proposal: Proposal) -> Detections:
        chances = self.probabilities(proposal)
        order = np.argsort(-chances, kind="stable")
        kept = order[chances[order] >= self.manifest.decision.threshold]
        points_um = proposal.candidates.points_um[kept]
        points_px = (points_um / proposal.mpp).round(1)
        enough = proposal.tissue_mm2 >= WINDOW_MM2
        return Detections(
            count=len(kept),
            detections=[
                Detection(x=x, y=y, probability=round(chance, 4))
                for (x, y), chance in zip(points_px.tolist(), chances[kept].tolist(), strict=True)
            ],
            tissue_mm2=round(proposal.tissue_mm2, 5),
            mpp=proposal.mpp,
            hotspot=find_hotspot(points_um, proposal.size_um, proposal.mpp) if enough else None,
            threshold=self.manifest.decision.threshold,
            model=self.manifest.model_id,
        )

    def classification(self, proposal: Proposal) -> Classification:
        chance = float(self.probabilities(proposal)[0])
        positive = chance >= self.manifest.decision.threshold
        name = " or ".join(self.manifest.positive)
        return Classification(
            label=name if positive else f"not {name}",
            positive=positive,
            probability=round(chance, 4),
            model=self.manifest.model_id,
        )


def centre_candidate(patch: Image, segmenter: Segmenter | None) -> Candidates:
    logit = segmenter.centre_logit(patch) if segmenter else 0
    return Candidates(patch.size_um[None] / 2, np.full(1, logit, np.float32))


def load(model: str | Path) -> Pipeline:
    """Opens a bundle, or the bundle of a run. Needs no network and runs no pickle."""
    pipeline = Pipeline(open_bundle(model))
    _ = pipeline.segmenter, pipeline.embedder, pipeline.scorers
    return pipeline
