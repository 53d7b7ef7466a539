"""Candidates and their features for every view of every image, through the run's cache."""

from functools import cached_property

import numpy as np

from mitoray.common.files import key_of
from mitoray.common.progress import bar
from mitoray.data.views import View
from mitoray.features.cache import ArrayCache, Arrays
from mitoray.features.embedder import Embedder
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.pipeline import centre_candidate
from mitoray.segment.candidates import LOWEST_LOGIT, Candidates, Segmenter
from mitoray.segment.settings import SegmenterShape
from mitoray.training.plan import Plan
from mitoray.training.run import Run
from mitoray.training.stored_networks import StoredNetwork

HIGHEST_CUT = -3.0


class Extractor:
    def __init__(self, run: Run, plan: Plan) -> None:
        self.plan = plan
        self.cache = ArrayCache(run.folder / "features")
        self.backbone = StoredNetwork(run.stage("backbone", plan.backbone_key), BackboneShape)
        self.segmenter = None
        if plan.segmenter_key:
            folder = run.stage("segmenter", plan.segmenter_key)
            self.segmenter = StoredNetwork(folder, SegmenterShape)

    @cached_property
    def cut(self) -> float:
        """The logit above which a peak is a candidate.

        Recall on the segmenter's own training images is near perfect at any cut, so the cut is
        set to let a fixed number of candidates through for each mitosis.
        """
        fields = self.plan.training.fields
        if not fields:
            return LOWEST_LOGIT
        found = [self._peaks(View(field)) for field in bar("Finding candidates", items=fields)]
        logits = np.sort(np.concatenate([peaks.logits for peaks in found]))[::-1]
        mitoses = sum(len(field.mitoses_um) for field in fields)
        wanted = round(self.plan.config.segmenter.candidates_per_mitosis * mitoses)
        return min(HIGHEST_CUT, float(logits[wanted])) if wanted < len(logits) else LOWEST_LOGIT

    def candidates(self, view: View) -> Candidates:
        """In the view's own coordinates."""
        peaks = self._peaks(view)
        return peaks if view.sample.is_patch else peaks[peaks.logits > self.cut]

    def features(self, view: View) -> tuple[Candidates, np.ndarray]:
        """The candidates, in the sample's coordinates, and a row of features for each."""
        found = self.candidates(view)

        def compute() -> Arrays:
            embedder = Embedder(self.backbone.runner, self.backbone.notes.shape)
            return {"features": embedder.embed(embedder.patches(view.read(), found.points_um))}

        key = key_of("features", view.identity, self.backbone.identity, found.points_um.tolist())
        features = self.cache.get(key, compute)["features"]
        return Candidates(view.in_sample(found.points_um), found.logits), features

    def _peaks(self, view: View) -> Candidates:
        stored = self.segmenter
        if stored is None:
            return Candidates(view.centre_um, np.zeros(1, np.float32))

        def compute() -> Arrays:
            segmenter, image = Segmenter(stored.runner, stored.notes.shape), view.read()
            if view.sample.is_patch:
                return vars(centre_candidate(image, segmenter))
            return vars(segmenter.candidates(image, LOWEST_LOGIT))

        return Candidates(
            **self.cache.get(key_of("peaks", view.identity, stored.identity), compute)
        )
