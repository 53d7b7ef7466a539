"""The feature cache, the stage that fills it, and the table that classifiers learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from mitoray.classifiers.kinds import Parameters
from mitoray.data.samples import Field, Patch, Sample, View, count_positives
from mitoray.data.splits import Folds
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import Outcome, Ranking, label_candidates, match_outcome
from mitoray.evaluation.objectives import Metric
from mitoray.geometry import MATCH_RADIUS_UM, distances
from mitoray.inference.bundle import InferenceSettings
from mitoray.inference.candidates import Cells
from mitoray.inference.extractor import Extractor
from mitoray.inference.familiarity import fit_reference, measure_stain
from mitoray.inference.quality import Condition
from mitoray.inference.scanning import find_tissue
from mitoray.io.images import Raster
from mitoray.networks.config import FeatureLayout, select_columns
from mitoray.progress import log
from mitoray.storage import compute_key, read_if_present, write_atomically
from mitoray.training.plan import Plan
from mitoray.training.stages import Context, Output, Stage

NETWORKS = ("segmenter", "referee", "backbone")
NETWORK_STAGES = ("base", *NETWORKS)
HIGHEST_CANDIDATE_LOGIT = -3.0
CANDIDATE_RECALL, MOST_CANDIDATES_PER_MM2 = 0.98, 1000
"""The threshold is lowered until it holds this share of the mitoses, or lets so many through."""

ROW_BYTES = 6200  # of the default backbone's features
PATCHES_IN_A_REFERENCE = 256
FEW_ROWS = 20.0
"""Added to the size of every case, so that balancing does not blow up the smallest."""

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Extracted:
    """A view's embedded cells, in its sample's coordinates, its stain, and a field's condition."""

    view: View
    cells: Cells
    stain: np.ndarray | None
    condition: Condition | None


@dataclass(frozen=True)
class _ExtractionJob:
    """Takes a view through the first half of the inference path, or embeds given points of it."""

    extractor: Extractor

    def __call__(self, task: tuple[View, np.ndarray | None]) -> Arrays:
        view, points_um = task
        image = view.read()
        extractor = self.extractor
        settings = self.extractor.settings
        stain = condition = None
        if points_um is not None:
            cells = extractor.embed(extractor.propose_at(image, points_um))
        elif isinstance(view.sample, Patch):
            cells = extractor.embed(extractor.propose_centres([image]))
            tissue = find_tissue(image.at(settings.tissue_cell_um).pixels, settings, settings.glass)
            stain = measure_stain(image, tissue)
        else:
            scan = extractor.scanner.scan(Raster.of(image), extractor.embed)
            cells, stain = scan.cells, scan.stain
            condition = np.frombuffer(scan.condition.model_dump_json().encode(), np.uint8)
        arrays = {"points_um": view.to_sample(cells.points_um), "features": cells.features}
        arrays |= cells.logits | {"stain": stain, "condition": condition}  # type: ignore[arg-type]
        return {name: array for name, array in arrays.items() if array is not None}


class FeatureCache:
    """Embedded cells of each view, under a key of all that produced them.

    Only the command's own process touches the files. Workers compute what is lacking.
    """

    def __init__(self, context: Context, inputs: Output) -> None:
        self.folder = context.run.feature_folder
        self.workers = context.workers
        self.inputs = inputs
        extractor = inputs.make_extractor("cpu")
        self.networks = extractor.networks
        sources = extractor.networks.model_dump(), extractor.settings.model_dump()
        self.key = compute_key(FeaturesStage.version, sources)

    def extract[Result](
        self,
        views: Sequence[View],
        label: str,
        then: Callable[[Extracted], Result],
        points_um: Sequence[np.ndarray] | None = None,
    ) -> list[Result]:
        """Returns what `then` makes of each view's candidates, or else of its given points."""
        tasks = [(view, points_um[i] if points_um else None) for i, view in enumerate(views)]
        found = {}
        for index, task in enumerate(tasks):
            if arrays := read_arrays(self._path(*task)):
                found[index] = then(_unpack(views[index], arrays))
        if missing := [index for index in range(len(tasks)) if index not in found]:
            job = _ExtractionJob(self.inputs.make_extractor(self.workers.device))
            results = self.workers.map(label, job, [tasks[index] for index in missing])
            for index, arrays in zip(missing, results, strict=True):
                self.store(arrays, *tasks[index])
                found[index] = then(_unpack(views[index], arrays))
        return [found[index] for index in range(len(tasks))]

    def store(self, arrays: Arrays, view: View, points_um: np.ndarray | None = None) -> None:
        packed = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_atomically(self._path(view, points_um), safetensors.numpy.save(packed))

    def _path(self, view: View, points_um: np.ndarray | None) -> Path:
        points = None if points_um is None else points_um.tolist()
        return locate_entry(self.folder, compute_key(self.key, view.identity, points))


def locate_entry(folder: Path, key: str) -> Path:
    return folder / key[:2] / f"{key}.safetensors"


def read_arrays(path: Path) -> Arrays | None:
    """Reads an entry of the cache, or returns None if it is missing or damaged."""
    try:
        return safetensors.numpy.load(read_if_present(path) or b"")
    except safetensors.SafetensorError:
        return None


def _unpack(view: View, arrays: Arrays) -> Extracted:
    logits = {name: arrays[name] for name in NETWORKS if name in arrays}
    cells = Cells(arrays["points_um"], logits, features=arrays.get("features", np.empty((0, 0))))
    told = arrays.get("condition")
    condition = None if told is None else Condition.model_validate_json(told.tobytes())
    return Extracted(view, cells, arrays.get("stain"), condition)


def halve_precision(found: Extracted) -> Extracted:
    largest = np.finfo(np.float16).max
    features = found.cells.features.clip(-largest, largest).astype(np.float16)
    return replace(found, cells=replace(found.cells, features=features))


class FeaturesStage(Stage):
    """Sets the candidates' threshold and the quality limits, and caches the table's features."""

    name = "features"
    inputs = NETWORK_STAGES
    version = 2

    @property
    def is_wanted(self) -> bool:
        return self.plan.training.has_truth

    def describe(self) -> object:
        config, plan = self.config, self.plan
        examples = [(s.key, plan.folds.find(s), s in plan.validation) for s in plan.examples]
        settings = config.classifier.model_dump(include={"copies", "max_rows"})
        return examples, settings, config.segmenter.candidates_per_mitosis, config.seed

    def estimate_stored_bytes(self) -> int:
        def count_rows(samples: Sequence[Sample]) -> float:
            fields = [sample for sample in samples if isinstance(sample, Field)]
            candidates = max(
                self.config.segmenter.candidates_per_mitosis * count_positives(fields),
                MOST_CANDIDATES_PER_MM2 * sum(field.area_mm2 for field in fields),
            )
            return candidates + len(samples) - len(fields)

        classifier = self.config.classifier
        wanted = count_rows(self.plan.examples) * (1 + classifier.copies)
        training = min(wanted, classifier.max_rows)
        return round(ROW_BYTES * (training + count_rows(self.plan.test.samples)))

    def run(self, inputs: Output, context: Context) -> Output:
        output = Output()
        views = self.plan.list_views()
        if fields := self.plan.training.fields:
            cache = FeatureCache(context, inputs.keep_segmenter())
            found = cache.extract(list(map(View, fields)), "Finding candidates", lambda own: own)
            peaks = [own.cells for own in found]
            quality = inputs.settings.quality.admit(
                [own.condition for own in found if own.condition]
            )
            threshold = self._choose_candidate_logit(dict(zip(fields, peaks, strict=True)), inputs)
            rows = {
                field: int(np.sum(own.logits["segmenter"] > threshold))
                for field, own in zip(fields, peaks, strict=True)
            }
            output.manifest["inference"] = {
                "candidate_logit": threshold,
                "quality": quality.model_dump(),
            }
            output.details["views"] = chosen = self._choose_views(views, rows)
            views = [views[index] for index in chosen]
        cache = FeatureCache(context, Output.merge([inputs, output]))
        cache.extract(views, "Features", lambda _: None)
        has_learnt_patches = self.config.finetune.steps and not inputs.is_inherited("backbone")
        if fields and has_learnt_patches and (patches := self.plan.training.patches):
            some = patches[:: -(-len(patches) // PATCHES_IN_A_REFERENCE)]
            found = cache.extract(list(map(View, some)), "Measuring the patches", lambda own: own)
            features = Cells.join([own.cells for own in found]).features
            reference = fit_reference([own.stain for own in found], features)
            output.manifest["references"] = [reference.model_dump()]
        return output

    def _choose_candidate_logit(self, peaks: dict[Field, Cells], inputs: Output) -> float:
        """Returns the threshold on the segmenter's peaks, which recall on unseen fields lowers."""
        logits = [cells.logits["segmenter"] for cells in peaks.values()]
        if inputs.is_inherited("segmenter"):
            highest, unseen = inputs.manifest["inference"]["candidate_logit"], list(peaks)
        else:
            highest = find_logit_per_mitosis(logits, self.plan)
            unseen = [field for field in peaks if field in self.plan.validation]
        held = [list_best_logits(peaks[field], field.positives_um) for field in unseen]
        if not len(best := np.concatenate([[], *held])):
            return float(highest)
        by_recall = np.quantile(best, 1 - CANDIDATE_RECALL, method="lower") - 0.5
        most = MOST_CANDIDATES_PER_MM2 * sum(field.area_mm2 for field in peaks)
        return float(min(highest, max(by_recall, find_nth_logit(logits, round(most)))))

    def _choose_views(self, views: Sequence[View], rows: dict[Field, int]) -> list[int]:
        """Returns the numbers of the views that fit in `max_rows`: originals first, then copies.

        They are drawn at random, but each fold keeps an image with a positive, in validation and
        outside it.
        """
        order = np.random.default_rng(self.config.seed).permutation(len(views)).tolist()
        order.sort(key=lambda index: views[index].copy)
        kept: dict[object, int] = {}
        for index in order:
            if len((sample := views[index].sample).positives_um):
                group = self.plan.folds.find(sample), sample in self.plan.validation
                kept.setdefault(group, index)
        sizes = [rows.get(views[index].sample, 1) for index in order]  # type: ignore[arg-type]
        count = int(np.sum(np.cumsum(sizes) <= self.config.classifier.max_rows))
        chosen = sorted({*order[:count], *kept.values()})
        if len(chosen) < len(views):
            log.info(
                f"The classifier learns from {len(chosen)} of {len(views)} images and restained"
                " copies. Raise classifier.max_rows for more."
            )
        return chosen


def find_logit_per_mitosis(peak_logits: Sequence[np.ndarray], plan: Plan) -> float:
    """Returns the logit that lets a fixed number of the fields' peaks through for each mitosis."""
    mitoses = count_positives(plan.training.fields)
    wanted = round(plan.config.segmenter.candidates_per_mitosis * mitoses)
    return min(HIGHEST_CANDIDATE_LOGIT, find_nth_logit(peak_logits, wanted))


def find_nth_logit(peak_logits: Sequence[np.ndarray], count: int) -> float:
    """Returns the threshold above which `count` peaks lie, or the lowest that there is."""
    logits = np.sort(np.concatenate(peak_logits))[::-1]
    return float(logits[count:].max(initial=InferenceSettings().candidate_logit))


def list_best_logits(peaks: Cells, mitoses_um: np.ndarray) -> np.ndarray:
    """Returns the logit of the best peak on each mitosis that has any."""
    is_on = distances(mitoses_um, peaks.points_um) <= MATCH_RADIUS_UM
    best = np.where(is_on, peaks.logits["segmenter"], -np.inf).max(axis=1, initial=-np.inf)
    return np.asarray(best[np.isfinite(best)])


@dataclass(frozen=True)
class Fold:
    """The numbers of the rows to fit on, and the images to score with the rows of each."""

    fitted: np.ndarray
    images: list[tuple[Sample, np.ndarray]]

    @property
    def predicted(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.images])

    @property
    def positives(self) -> int:
        return count_positives([sample for sample, _ in self.images])

    def keep(self, is_wanted: Callable[[Sample], bool]) -> "Fold":
        """Returns the fold with only some of its images to score."""
        return replace(self, images=[image for image in self.images if is_wanted(image[0])])


@dataclass(frozen=True)
class FeatureTable:
    """A row for each cell of each view, with folds: all that a trial needs.

    `key` changes whenever a trial's score could. The features are in half precision. In a table
    that `is_detection`, the rows are fields' candidates, which may have missed some mitoses.
    """

    key: str
    cells: Cells
    labels: np.ndarray
    cases: np.ndarray
    stains: list[np.ndarray | None]
    layout: FeatureLayout
    folds: list[Fold]
    is_detection: bool
    seed: int
    metric: Metric

    def select(self, rows: np.ndarray | slice, parameters: Parameters) -> np.ndarray:
        """Returns the features of some rows, in the columns that a trial has chosen."""
        columns = self.layout.columns(parameters["layer"], parameters["pool_um"])
        return select_columns(self.cells.features[rows], columns)

    def weigh(self, rows: np.ndarray | slice, parameters: Parameters) -> np.ndarray:
        """Returns weights with a mean of 1. At a `case_balance` of 1, large cases count equally."""
        labels = self.labels[rows]
        groups = 2 * self.cases[rows] + labels
        weights = (np.bincount(groups)[groups] + FEW_ROWS) ** -float(parameters["case_balance"])
        weights[labels] *= float(parameters["positive_weight"]) / weights[labels].mean()
        weights[~labels] /= weights[~labels].mean()
        return np.asarray(weights / weights.mean())

    def score_fold(self, scores: np.ndarray, fold: Fold) -> float:
        """Returns the metric of a fold's images."""
        points_um = self.cells.points_um
        if self.is_detection:
            outcomes = [match_outcome(s, points_um[rows], scores[rows]) for s, rows in fold.images]
            return self.metric.score(Ranking(outcomes))
        rows = fold.predicted
        labels = self.labels[rows]
        pooled = Outcome(fold.images[0][0], points_um[rows], scores[rows], labels - 1, labels.sum())
        return self.metric.score(Ranking([pooled]))


def build_table(
    cache: FeatureCache, found: Sequence[Extracted], labels: np.ndarray, folds: Folds, seed: int
) -> FeatureTable:
    """Joins extracted views into a table that scores classification. Without folds, all are one."""
    samples = [own.view.sample for own in found]
    sizes = [len(own.cells) for own in found]
    images = list(zip(samples, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))
    fold_of = [folds.find(sample) for sample in samples]
    own_folds = []
    for fold in range(len(folds.groups)):
        is_held = [own == fold for own in fold_of]
        held = [image for image, inside in zip(images, is_held, strict=True) if inside]
        own_folds.append(Fold(np.flatnonzero(~np.repeat(is_held, sizes)), held))
    cells = Cells.join([own.cells for own in found])
    backbone = cache.networks.backbone
    assert backbone and backbone.config.layers
    shape = backbone.config.layers, backbone.channels, backbone.config.pool_um
    content = [(sample.key, sample.case) for sample in samples]
    return FeatureTable(
        key=compute_key(cache.key, content, sizes, fold_of, seed),
        cells=cells,
        labels=labels,
        cases=np.repeat(np.unique([s.case for s in samples], return_inverse=True)[1], sizes),
        stains=[own.stain for own in found if not own.view.copy],
        layout=FeatureLayout(*shape, cells.features.shape[1]),
        folds=own_folds or [Fold(np.arange(len(labels)), images)],
        is_detection=False,
        seed=seed,
        metric=Metric.usual(is_detection=False),
    )


def load_table(cache: FeatureCache, plan: Plan, metric: Metric | None = None) -> FeatureTable:
    """Returns the table of a run's candidates. Patches beside fields are fitted, never scored."""
    views = plan.list_views()
    chosen = cache.inputs.details.get("views", range(len(views)))
    found = cache.extract([views[index] for index in chosen], "Features", halve_precision)
    labels = np.concatenate([label_candidates(f.view.sample, f.cells.points_um) for f in found])
    _require_both_classes(labels)
    table = build_table(cache, found, labels, plan.folds, plan.config.seed)
    for fold in table.folds:
        _require_both_classes(labels[fold.fitted])
    folds = table.folds
    if "backbone" in plan.inherited and not cache.inputs.is_inherited("backbone"):
        # Now that it is adapted, it remembers all but the validation images.
        unseen = (fold.keep(plan.validation.__contains__) for fold in folds)
        folds = [fold for fold in unseen if fold.positives]
    if plan.training.fields:
        folds = [fold.keep(lambda sample: isinstance(sample, Field)) for fold in folds]
    usual = Metric.usual(is_detection := bool(plan.training.fields))
    metric = metric or usual
    key = table.key if metric == usual else compute_key(table.key, metric.title)
    return replace(table, key=key, folds=folds, is_detection=is_detection, metric=metric)


def _require_both_classes(labels: np.ndarray) -> None:
    if labels.all() or not labels.any():
        raise MitorayError(
            f"The segmenter's candidates hold {'only' if labels.any() else 'no'} mitoses, so no"
            " classifier can learn from them. Check mpp and that the marks lie on the cells, and"
            " give more fields or a higher segmenter.steps."
        )
