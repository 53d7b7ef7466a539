"""The feature table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from mitoray.classifiers.kinds import Parameters
from mitoray.cluster.workers import Workers
from mitoray.data.samples import Sample, View
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import Ranking, judge
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.bundle import NetworkFiles
from mitoray.inference.candidates import LOWEST_LOGIT, Candidates, Segmenter, tissue_of
from mitoray.inference.extractor import Embedder, Referee
from mitoray.inference.familiarity import look_of
from mitoray.inference.pipeline import centre_candidates
from mitoray.models.config import (
    BackboneConfig,
    Columns,
    FeatureLayout,
    SecondStageConfig,
    SegmenterConfig,
)
from mitoray.models.engines import Runner, open_network
from mitoray.progress import Curve
from mitoray.storage import compute_key, read_whole, write_atomically
from mitoray.training.plan import Plan
from mitoray.training.run import Run

Arrays = dict[str, np.ndarray]


class ArrayCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Arrays | None:
        try:
            return safetensors.numpy.load(read_whole(self._path(key)))
        except (FileNotFoundError, safetensors.SafetensorError):
            return None

    def put(self, key: str, arrays: Arrays) -> None:
        packed = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_atomically(self._path(key), safetensors.numpy.save(packed))

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"


Shape = TypeVar("Shape", SecondStageConfig, SegmenterConfig, BackboneConfig)
NOTES = "network.json"


class NetworkNotes(BaseModel, Generic[Shape]):
    """`channels` are those of each of a backbone's layers."""

    shape: Shape
    files: NetworkFiles
    curve: Curve | None
    channels: tuple[int, ...] = ()


class SegmenterNotes(NetworkNotes[SegmenterConfig]):
    pass


class RefereeNotes(NetworkNotes[SecondStageConfig]):
    pass


class BackboneNotes(NetworkNotes[BackboneConfig]):
    pass


NOTES_OF: dict[type, Any] = {
    SegmenterConfig: SegmenterNotes,
    SecondStageConfig: RefereeNotes,
    BackboneConfig: BackboneNotes,
}
"""Named classes, which unlike a generic's instances can be sent to a worker."""


@dataclass
class Network(Generic[Shape]):
    """Whole in memory, so it can go to and from a node that does not see the run."""

    notes: NetworkNotes[Shape]
    contents: dict[str, bytes]
    device: str = "cpu"

    @cached_property
    def runner(self) -> Runner:
        notes = self.notes
        return open_network(notes.shape, notes.files, self.contents.__getitem__, self.device)


def is_stored(folder: Path) -> bool:
    return (folder / NOTES).exists()


@dataclass
class StoredNetwork(Generic[Shape]):
    folder: Path
    kind: type[Shape]

    @cached_property
    def notes(self) -> NetworkNotes[Shape]:
        return NOTES_OF[self.kind].model_validate_json((self.folder / NOTES).read_bytes())

    @cached_property
    def identity(self) -> object:
        """What its outputs depend on. The file's name is the digest of the weights."""
        return self.notes.files.safetensors, self.notes.shape.model_dump()

    def load(self, device: str = "cpu") -> Network[Shape]:
        names = self.notes.files.model_dump().values()
        contents = {name: (self.folder / name).read_bytes() for name in names}
        return Network(self.notes, contents, device)

    def store(self, network: Network[Shape]) -> None:
        """The notes come last: without them there is no network."""
        for name, content in network.contents.items():
            write_atomically(self.folder / name, content)
        write_atomically(self.folder / NOTES, network.notes.model_dump_json(indent=1))


Embedded = tuple[Sample, Candidates, np.ndarray, np.ndarray | None]
"""With the candidates' features and, if there is a referee, its verdicts."""

FEW_ROWS = 20.0
"""Added to the size of every case, so that balancing does not blow up the smallest."""


@dataclass(frozen=True)
class Fold:
    """Row numbers to fit on and to predict, and the views that the predicted rows make up."""

    fitted: np.ndarray
    predicted: np.ndarray
    views: list[tuple[Sample, slice]]


@dataclass(frozen=True)
class Study:
    """A row for each candidate of each view. `key` changes whenever a trial's score could."""

    key: str
    features: np.ndarray
    layout: FeatureLayout
    cases: np.ndarray
    points_um: np.ndarray
    prior: np.ndarray
    verdicts: np.ndarray | None
    labels: np.ndarray
    folds: list[Fold]
    segmenter_weight: float
    patches_only: bool
    seed: int

    def columns(self, parameters: Parameters) -> Columns:
        return self.layout.columns(parameters["layer"], parameters["pool_um"])

    def weights(self, rows: np.ndarray | slice, parameters: Parameters) -> np.ndarray:
        """With a mean of 1. At a `case_balance` of 1, large cases count about equally."""
        labels = self.labels[rows]
        groups = 2 * self.cases[rows] + labels
        weights = (np.bincount(groups)[groups] + FEW_ROWS) ** -float(parameters["case_balance"])
        weights[labels] *= float(parameters["positive_weight"]) / weights[labels].mean()
        weights[~labels] /= weights[~labels].mean()
        return np.asarray(weights / weights.mean())

    def ranking(self, scores: np.ndarray, folds: Sequence[Fold]) -> Ranking:
        views = (view for fold in folds for view in fold.views)
        return Ranking([judge(s, self.points_um[rows], scores[rows]) for s, rows in views])

    def fold_score(self, scores: np.ndarray, fold: Fold) -> float:
        """Average precision; AUC for patches."""
        ranking = self.ranking(scores, [fold])
        return ranking.auc() if self.patches_only else ranking.average_precision()


def label_candidates(sample: Sample, points_um: np.ndarray) -> np.ndarray:
    return nearest_distance(points_um, sample.mitoses_um) <= MATCH_RADIUS_UM


def require_both_classes(labels: np.ndarray) -> np.ndarray:
    if labels.all() or not labels.any():
        raise MitorayError(
            f"The segmenter's candidates hold {'only' if labels.any() else 'no'} mitoses, so no"
            " classifier can learn from them. Check mpp and that the marks lie on the cells, and"
            " give more fields or a higher segmenter.steps."
        )
    return labels


def build_study(
    views: Sequence[Embedded], plan: Plan, sources: object, backbone: NetworkNotes[BackboneConfig]
) -> Study:
    """`sources` identifies the networks that the views went through."""
    samples, candidates, features, verdicts = zip(*views, strict=True)
    sizes = [len(found) for found in candidates]
    rows = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    labels = np.concatenate([label_candidates(s, found.points_um) for s, found, *_ in views])
    require_both_classes(labels)
    patches_only = not plan.training.fields
    counted = np.array([sample.is_patch == patches_only for sample in samples])

    def fold(fitted: np.ndarray, scored: np.ndarray) -> Fold:
        numbers = (np.flatnonzero(np.repeat(mask, sizes)) for mask in (fitted, scored))
        fitted_rows, predicted_rows = numbers
        require_both_classes(labels[fitted_rows])
        return Fold(
            fitted_rows, predicted_rows, [(samples[i], rows[i]) for i in np.flatnonzero(scored)]
        )

    inside = [
        np.array([plan.folds.holds(index, sample) for sample in samples])
        for index in range(len(plan.folds.groups))
    ]
    folds = [fold(~mask, mask & counted) for mask in inside]
    config = plan.config
    weight = 0 if patches_only else config.classifier.segmenter_weight
    groups = [sorted(group) for group in plan.folds.groups]
    content = [(sample.key, sample.case) for sample in samples]
    table, layout = np.concatenate([part for part in features if len(part)]), FeatureLayout()
    if backbone.channels and (shape := backbone.shape).layers:
        layout = FeatureLayout(shape.layers, backbone.channels, shape.pool_um, table.shape[1])
    return Study(
        key=compute_key(sources, content, sizes, groups, weight, config.seed),
        features=table,
        layout=layout,
        cases=np.repeat(np.unique([s.case for s in samples], return_inverse=True)[1], sizes),
        points_um=np.concatenate([found.points_um for found in candidates]),
        prior=np.concatenate([found.logits for found in candidates]),
        verdicts=None if verdicts[0] is None else np.concatenate(verdicts),
        labels=labels,
        folds=folds or [fold(np.ones_like(counted), counted)],
        segmenter_weight=weight,
        patches_only=patches_only,
        seed=config.seed,
    )


HIGHEST_CUT = -3.0


def _above(cut: float, view: View, peaks: Candidates) -> Candidates:
    return peaks if view.sample.is_patch else peaks[peaks.logits > cut]


@dataclass
class _Look:
    """A worker's job: a view's peaks, unless they are known, and with a backbone its features."""

    segmenter: Network[SegmenterConfig] | None
    backbone: Network[BackboneConfig] | None = None
    cut: float = LOWEST_LOGIT
    referee: Network[SecondStageConfig] | None = None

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
        self.backbone = StoredNetwork(run.stage("backbone", plan.backbone_key), BackboneConfig)
        self.looks: dict[str, np.ndarray] = {}  # of the images whose features were asked for
        self.segmenter = self.referee = None
        if plan.segmenter_key:
            folder = run.stage("segmenter", plan.segmenter_key)
            self.segmenter = StoredNetwork(folder, SegmenterConfig)
        if plan.referee_key:
            self.referee = StoredNetwork(run.stage("referee", plan.referee_key), SecondStageConfig)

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
        return compute_key("peaks", view.identity, self.segmenter and self.segmenter.identity)

    def _features_key(self, view: View, peaks: Candidates) -> str:
        points_um = _above(self.cut, view, peaks).points_um
        networks = [stored.identity for stored in (self.backbone, self.referee) if stored]
        return compute_key("features", view.identity, *networks, points_um.tolist())
