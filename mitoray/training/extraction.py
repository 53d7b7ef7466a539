"""Candidates and their features for every view of every image, through the run's cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mitoray.cluster.workers import Workers
from mitoray.common.files import key_of
from mitoray.data.look import look_of
from mitoray.data.tissue import tissue_of
from mitoray.data.views import View
from mitoray.features.cache import ArrayCache, Arrays
from mitoray.features.embedder import Embedder
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.pipeline import centre_candidates
from mitoray.segment.candidates import LOWEST_LOGIT, Candidates, Segmenter
from mitoray.segment.referee import Referee
from mitoray.segment.settings import RefereeShape, SegmenterShape
from mitoray.training.plan import Plan
from mitoray.training.run import Run
from mitoray.training.stored_networks import Network, StoredNetwork
from mitoray.training.study import Embedded

HIGHEST_CUT = -3.0


def _above(cut: float, view: View, peaks: Candidates) -> Candidates:
    return peaks if view.sample.is_patch else peaks[peaks.logits > cut]


@dataclass
class _Look:
    """A worker's job: a view's peaks, unless they are known, and with a backbone its features."""

    segmenter: Network[SegmenterShape] | None
    backbone: Network[BackboneShape] | None = None
    cut: float = LOWEST_LOGIT
    referee: Network[RefereeShape] | None = None

    def __call__(self, task: tuple[View, Candidates | None]) -> tuple[Candidates, Arrays]:
        view, peaks = task
        image = view.read()
        if peaks is None:
            assert self.segmenter
            network = self.segmenter
            segmenter = Segmenter(network.runner, network.notes.shape, network.device)
            if view.sample.is_patch:
                peaks = centre_candidates([image], segmenter)
            else:
                peaks = segmenter.candidates(image, LOWEST_LOGIT)
        if self.backbone is None:
            return peaks, {}
        embedder = Embedder(self.backbone.runner, self.backbone.notes.shape)
        points_um = _above(self.cut, view, peaks).points_um
        patches = embedder.patches(image, points_um)
        arrays = {"features": embedder.embed(patches), "look": look_of(image, tissue_of(image))}
        if self.referee:
            referee = Referee(self.referee.runner, self.referee.notes.shape)
            arrays["verdicts"] = referee.verdicts(patches, embedder.shape.mpp)
        return peaks, arrays


class Extractor:
    """Only this process touches the cache. Workers compute what it lacks."""

    def __init__(self, run: Run, plan: Plan, workers: Workers) -> None:
        self.plan, self.workers = plan, workers
        self.cache = ArrayCache(run.folder / "features")
        self.backbone = StoredNetwork(run.stage("backbone", plan.backbone_key), BackboneShape)
        self.looks: dict[str, np.ndarray] = {}  # of the images whose features were asked for
        self.segmenter = self.referee = None
        if plan.segmenter_key:
            folder = run.stage("segmenter", plan.segmenter_key)
            self.segmenter = StoredNetwork(folder, SegmenterShape)
        if plan.referee_key:
            self.referee = StoredNetwork(run.stage("referee", plan.referee_key), RefereeShape)

    @cached_property
    def cut(self) -> float:
        """The logit above which a peak is a candidate.

        Recall on the segmenter's own training images is near perfect at any cut, so the cut is
        set to let a fixed number of candidates through for each mitosis.
        """
        fields = self.plan.training.fields
        if not fields:
            return LOWEST_LOGIT
        found = self._peaks([View(field) for field in fields])
        logits = np.sort(np.concatenate([peaks.logits for peaks in found]))[::-1]
        mitoses = sum(len(field.mitoses_um) for field in fields)
        wanted = round(self.plan.config.segmenter.candidates_per_mitosis * mitoses)
        return min(HIGHEST_CUT, float(logits[wanted])) if wanted < len(logits) else LOWEST_LOGIT

    def candidates(self, views: Sequence[View]) -> list[Candidates]:
        """In each view's own coordinates."""
        cut = self.cut
        return [_above(cut, *pair) for pair in zip(views, self._peaks(views), strict=True)]

    def features(self, views: Sequence[View], label: str = "Features") -> list[Embedded]:
        """The candidates, in the sample's coordinates, and for each its features and verdict."""
        cut, done, tasks = self.cut, {}, {}
        for index, view in enumerate(views):
            peaks = self._known_peaks(view)
            cached = peaks is not None and self.cache.get(self._features_key(view, peaks))
            if peaks is not None and cached:
                done[index] = peaks, cached
            else:
                tasks[index] = view, peaks
        if tasks:
            device = self.workers.device
            segmenter = self.segmenter.load(device) if self.segmenter else None
            referee = self.referee.load(device) if self.referee else None
            job = _Look(segmenter, self.backbone.load(device), cut, referee)
            results = self.workers.map(label, job, list(tasks.values()))
            for (index, (view, known)), (peaks, rows) in zip(tasks.items(), results, strict=True):
                if known is None:
                    self.cache.put(self._peaks_key(view), vars(peaks))
                self.cache.put(self._features_key(view, peaks), rows)
                done[index] = peaks, rows
        embedded = []
        for index, view in enumerate(views):
            found, arrays = _above(cut, view, done[index][0]), done[index][1]
            if "look" in arrays and not view.copy:
                self.looks[view.sample.digest] = arrays["look"]
            in_sample = Candidates(view.in_sample(found.points_um), found.logits)
            embedded.append((view.sample, in_sample, arrays["features"], arrays.get("verdicts")))
        return embedded

    def _peaks(self, views: Sequence[View]) -> list[Candidates]:
        known = [self._known_peaks(view) for view in views]
        missing = [index for index, peaks in enumerate(known) if peaks is None]
        if missing and self.segmenter:
            tasks = [(views[index], None) for index in missing]
            job = _Look(self.segmenter.load(self.workers.device))
            results = self.workers.map("Finding candidates", job, tasks)
            for index, (peaks, _) in zip(missing, results, strict=True):
                self.cache.put(self._peaks_key(views[index]), vars(peaks))
                known[index] = peaks
        return [peaks for peaks in known if peaks is not None]

    def _known_peaks(self, view: View) -> Candidates | None:
        if self.segmenter is None:
            return Candidates(view.centre_um, np.zeros(1, np.float32))
        arrays = self.cache.get(self._peaks_key(view))
        return Candidates(**arrays) if arrays else None

    def _peaks_key(self, view: View) -> str:
        return key_of("peaks", view.identity, self.segmenter and self.segmenter.identity)

    def _features_key(self, view: View, peaks: Candidates) -> str:
        points_um = _above(self.cut, view, peaks).points_um
        networks = [stored.identity for stored in (self.backbone, self.referee) if stored]
        return key_of("features", view.identity, *networks, points_um.tolist())
