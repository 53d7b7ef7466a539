"""The one path from an image to probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.classifiers.kinds import Scorer, load_scorer
from mitoray.device import choose_device
from mitoray.errors import UsageError
from mitoray.inference import familiarity, results
from mitoray.inference.bundle import (
    BackbonePart,
    Bundle,
    Decision,
    RefereePart,
    SegmenterPart,
    open_bundle,
)
from mitoray.inference.candidates import Candidates, Cells, Segmenter
from mitoray.inference.extractor import REJECTED_LOGIT, Embedder, Referee
from mitoray.inference.results import WINDOW_MM2, Classification, Detections, Segmentation
from mitoray.inference.scanning import Survey, Surveyor
from mitoray.io.images import Image, Raster, check_patch_size
from mitoray.io.reading import FIELD, ImageSource, name_of, open_raster
from mitoray.models.config import select_columns
from mitoray.models.engines import Runner, open_network
from mitoray.numerics import sigmoid
from mitoray.storage import reach_path

REJECTED_BY_MEMBERS = -6.0
"""Stands for the members' logit where the referee spares them the work."""


def fused(
    logits: Sequence[np.ndarray],
    shares: Sequence[float],
    prior: np.ndarray,
    weight: float,
    verdicts: np.ndarray | None = None,
    referee_weight: float = 0,
) -> np.ndarray:
    """The members' mean logit plus the networks': each catches what the others miss."""
    scores = np.average(np.array(logits, np.float64), 0, shares)
    if verdicts is not None:
        scores = np.where(verdicts > REJECTED_LOGIT, scores, REJECTED_BY_MEMBERS)
        scores += referee_weight * verdicts
    return np.asarray(scores + weight * prior)


def probability(scores: np.ndarray, decision: Decision) -> np.ndarray:
    return sigmoid(decision.slope * scores + decision.intercept)


PATCHES_AT_ONCE = 32
FOREIGN_CUT = 2.0
PARTS = ("embedder", "scorers", "segmenter", "referee")


class Pipeline:
    """Each half opens its networks when first used; `load` opens both at once."""

    def __init__(self, bundle: Bundle, device: str = "cpu") -> None:
        self.device = device
        self.bundle, self.manifest = bundle, bundle.manifest
        self.model_id = bundle.manifest.model_id

    def detect(
        self,
        image: ImageSource,
        mpp: float | None = None,
        *,
        roi: str | Path | None = None,
        hotspot_mm2: float = WINDOW_MM2,
        threshold: float | None = None,
    ) -> Detections:
        """Finds the mitoses in a slide, an image, its bytes, or RGB pixels (height, width, 3)."""
        with open_raster(image, mpp) as raster:
            return self.detections(self.search(raster, roi), hotspot_mm2, threshold)

    def segment(self, image: ImageSource, mpp: float | None = None) -> Segmentation:
        """The first half alone: the candidates and their mask."""
        with open_raster(image, mpp, limit=FIELD) as raster:
            return results.segmentation(self.surveyor.survey(raster), self.model_id)

    def classify(self, patch: ImageSource, mpp: float | None = None) -> Classification:
        """Judges the cell in the middle of a patch."""
        return self.classifications(self.judge(self.centres([read_patch(patch, mpp)])))[0]

    @cached_property
    def segmenter(self) -> Segmenter | None:
        part = self.manifest.segmenter
        return Segmenter(self._runner(part), part.shape, self.device) if part else None

    @cached_property
    def referee(self) -> Referee | None:
        part = self.manifest.referee
        return Referee(self._runner(part), part.shape) if part else None

    @cached_property
    def embedder(self) -> Embedder:
        part = self.manifest.backbone
        return Embedder(self._runner(part), part.shape)

    def _runner(self, part: SegmenterPart | RefereePart | BackbonePart) -> Runner:
        return open_network(part.shape, part.files, self.bundle.read, self.device)

    @cached_property
    def scorers(self) -> list[Scorer]:
        members = self.manifest.members
        return [load_scorer(m.kind, self.bundle.read(m.file), threads=1) for m in members]

    def opened(self, parts: Sequence[str] = PARTS) -> "Pipeline":
        for part in parts:
            getattr(self, part)
        return self

    def require_segmenter(self) -> None:
        if self.manifest.segmenter is None:
            raise UsageError(
                "This model was trained on patches alone, so it cannot search a field."
                " Use 'classify' on patches, or train on annotated fields."
            )

    @property
    def surveyor(self) -> Surveyor:
        self.require_segmenter()
        assert self.segmenter
        return Surveyor(self.segmenter, self.cut, self.manifest.backbone.shape)

    def cut(self, look: np.ndarray | None) -> float:
        """The segmenter's logit from which a peak is judged. It is lower in another lab's hues."""
        own = self.manifest.segmenter.candidate_logit if self.manifest.segmenter else -np.inf
        return own - FOREIGN_CUT * familiarity.allowance(self.manifest.homes, look)

    def search(self, raster: Raster, roi: Any = None, label: str | None = None) -> Survey:
        """Both halves, tile by tile. `roi` is a file of outlines."""
        if roi is not None:
            from mitoray.io.regions import read_roi

            roi = read_roi(reach_path(roi), raster)
        survey = replace(self.surveyor, then=self.judge).survey(raster, roi, label)
        return self.concluded(survey, survey.cells)

    def concluded(self, survey: Survey, judged: Cells) -> Survey:
        chances = self.allowing(judged.chances, survey.look)
        return replace(survey, cells=replace(judged, chances=chances))

    def allowing(self, chances: np.ndarray, look: np.ndarray | None) -> np.ndarray:
        """The probabilities in an image of that look."""
        score = familiarity.allowance(self.manifest.homes, look)
        odds = np.exp(self.manifest.decision.slope * score)
        return chances * odds / (1 + chances * (odds - 1))

    def centres(self, patches: Sequence[Image]) -> Cells:
        """The first half for patches: each has one candidate, in its middle."""
        found, shape = centre_candidates(patches, self.segmenter), self.manifest.backbone.shape
        cut = [patch.centre(shape.patch_px, shape.mpp) for patch in patches]
        return Cells.of(found, np.empty((len(found), 0)), np.stack(cut))

    def judge(self, cells: Cells) -> Cells:
        """The second half. What the referee rejects is spared the backbone, and has no offsets."""
        verdicts = self.verdicts(cells)
        wanted = np.ones(len(cells), bool) if verdicts is None else verdicts > REJECTED_LOGIT
        features = self.embedder.embed(cells.patches[wanted])
        known = familiarity.offsets(self.manifest.homes, features)
        offsets = np.full((len(cells), *known.shape[1:]), np.nan, np.float32)
        offsets[wanted] = known
        scores = self.fused(features, cells.logits, verdicts, wanted)
        return cells.judged(probability(scores, self.manifest.decision), offsets)

    def verdicts(self, cells: Cells) -> np.ndarray | None:
        mpp = self.manifest.backbone.shape.mpp
        return self.referee.verdicts(cells.patches, mpp) if self.referee else None

    def score(
        self, features: np.ndarray, segmenter_logits: np.ndarray, verdicts: np.ndarray | None = None
    ) -> np.ndarray:
        return probability(self.fused(features, segmenter_logits, verdicts), self.manifest.decision)

    def fused(
        self,
        features: np.ndarray,
        segmenter_logits: np.ndarray,
        verdicts: np.ndarray | None,
        rows: np.ndarray | slice = slice(None),
    ) -> np.ndarray:
        """`features` are those of `rows`, which hold all that the referee did not reject."""
        manifest, members = self.manifest, self.manifest.members
        logits = np.zeros((len(members), len(segmenter_logits)))
        for own, scorer, member in zip(logits, self.scorers, members, strict=True):
            own[rows] = scorer(select_columns(features, member.columns)) if len(features) else 0
        first, second = (p.weight if p else 0 for p in (manifest.segmenter, manifest.referee))
        shares = [member.share for member in members]
        return fused(list(logits), shares, segmenter_logits, first, verdicts, second)

    def detections(
        self, survey: Survey, hotspot_mm2: float = WINDOW_MM2, threshold: float | None = None
    ) -> Detections:
        check_window(hotspot_mm2)
        doubts = familiarity.doubts(self.manifest.homes, survey.look, survey.cells.offsets)
        threshold = self.manifest.decision.threshold if threshold is None else threshold
        return results.count(survey, threshold, hotspot_mm2, self.model_id, doubts)

    def classifications(self, cells: Cells) -> list[Classification]:
        name, threshold = " or ".join(self.manifest.positive), self.manifest.decision.threshold
        return [
            Classification(
                label=name if chance >= threshold else f"not {name}",
                positive=chance >= threshold,
                probability=round(chance, 4),
                model=self.model_id,
            )
            for chance in cells.chances.tolist()
        ]


def check_window(hotspot_mm2: float) -> None:
    if not 0.1 <= hotspot_mm2 <= 100:
        raise UsageError(f"A hotspot cannot have {hotspot_mm2:g} mm². Give 0.1 to 100; 2 is usual.")


def read_patch(source: ImageSource, mpp: float | None, name: object = None) -> Image:
    """Refuses a field before it is decoded."""
    with open_raster(source, mpp, name) as raster:
        check_patch_size(raster.bounds_um[1], name_of(source, name))
        return raster.cut(raster.bounds_px)


def centre_candidates(patches: Sequence[Image], segmenter: Segmenter | None) -> Candidates:
    logits = segmenter.centre_logits(patches) if segmenter else np.zeros(len(patches), np.float32)
    return Candidates(np.array([patch.size_um / 2 for patch in patches]), logits)


def load(model: str | Path, device: str | None = None) -> Pipeline:
    """Opens a bundle, or the bundle of a run. Needs no network and runs no pickle.

    `device` is "cpu" or "cuda"; without one, a GPU is used if it works.
    """
    return Pipeline(open_bundle(model), choose_device(device)).opened()
