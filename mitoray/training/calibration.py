"""Refits a model's probabilities and threshold to a few of another lab's images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import safetensors.numpy
from scipy.optimize import minimize

from mitoray.classifiers.linear import fit_scaling, signed_sqrt, standardise
from mitoray.data.samples import Field, Patch, Sample, count_positives
from mitoray.data.splits import Folds
from mitoray.device import map_in_threads
from mitoray.evaluation.metrics import (
    Outcome,
    choose_threshold,
    label_candidates,
    match_outcome,
)
from mitoray.evaluation.scores import Scores, compute_figures, list_units
from mitoray.inference.bundle import Bundle, InferenceSettings, Member, name_file
from mitoray.inference.candidates import Cells
from mitoray.inference.extractor import find_accepted
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.quality import Condition, QualityLimits
from mitoray.io.images import Raster
from mitoray.numerics import sigmoid
from mitoray.progress import show_progress

PENALTIES = {"threshold": None, "classifier and threshold": 1000.0}
"""What may be refitted, the least first, with the penalty on the features' weights."""

SLOPE_PENALTY, INTERCEPT_PENALTY = 10.0, 0.1
CANDIDATES_PER_MITOSIS = 5
TOLERATED_BIAS, BIAS_COST = 0.1, 0.5
"""A count that is a third off costs about 0.1 of F1, which hardly notices such a bias by itself."""


@dataclass(frozen=True)
class LabImages:
    """A lab's images, each with its stain and its embedded cells above `candidate_logit`.

    `quality` holds the model's limits, widened to admit these images.
    """

    samples: Sequence[Sample]
    cells: Sequence[Cells]
    stains: Sequence[np.ndarray | None]
    candidate_logit: float
    quality: QualityLimits

    @cached_property
    def labels(self) -> list[np.ndarray]:
        pairs = zip(self.samples, self.cells, strict=True)
        return [label_candidates(sample, cells.points_um) for sample, cells in pairs]

    @property
    def measure(self) -> str:
        first = self.samples[0]
        return "balanced_accuracy" if isinstance(first, Patch) and not first.is_lone else "f1"

    def match(self, models: Sequence[Pipeline]) -> list[Outcome]:
        """Returns each image's outcome under its own model, with scores that decide at zero."""
        outcomes = []
        for sample, cells, model in zip(self.samples, self.cells, models, strict=True):
            scored = model.score(
                model.select_candidates(cells) if isinstance(sample, Field) else cells
            )
            margins = scored.probabilities - model.manifest.threshold
            outcomes.append(match_outcome(sample, scored.points_um, margins))
        return outcomes

    def score(self, outcomes: Sequence[Outcome]) -> Scores:
        units = list_units(outcomes)[1]
        return Scores.model_validate(compute_figures(outcomes, 0, units, ranked=False))


def weigh_option(scores: Scores, measure: str) -> float:
    """Returns what a refit is worth: its measure, less a cost for a biased count."""
    bias = 0 if scores.count_ratio is None else abs(np.log(max(scores.count_ratio, 1e-3)))
    return float((getattr(scores, measure) or 0) - BIAS_COST * max(0, bias - TOLERATED_BIAS))


def embed_lab_images(pipeline: Pipeline, samples: Sequence[Sample]) -> LabImages:
    """Embeds the images' candidates. More are let through if this lab's mitoses score low."""
    extractor, threshold = pipeline.extractor, pipeline.manifest.inference.candidate_logit
    lowest = InferenceSettings().candidate_logit
    limits = extractor.settings.quality
    changes = {"candidate_logit": lowest, "quality": limits.without_exclusion()}
    lenient = replace(extractor, settings=extractor.settings.model_copy(update=changes))

    def propose(sample: Sample) -> tuple[Cells, np.ndarray | None, Condition | None]:
        if not isinstance(sample, Field):
            return extractor.propose_centres([sample.read()]), None, None
        scan = lenient.scanner.scan(Raster.of(sample.read()))
        logits = scan.cells.logits["segmenter"]
        most = 50 + 10 * CANDIDATES_PER_MITOSIS * len(sample.positives_um)  # bounds the memory
        is_kept = (np.argsort(np.argsort(-logits)) < most) | (logits > threshold)
        kept = scan.cells[is_kept]
        return Cells(kept.points_um, kept.logits, patches=kept.patches), scan.stain, scan.condition

    proposed = map_in_threads(propose, samples, pipeline.device)
    shown = show_progress("Finding candidates", len(samples), proposed)
    groups, stains, conditions = zip(*shown, strict=True)
    if isinstance(samples[0], Field):
        logits = np.sort(np.concatenate([cells.logits["segmenter"] for cells in groups]))[::-1]
        beyond_wanted = logits[CANDIDATES_PER_MITOSIS * count_positives(samples) :]
        threshold = min(threshold, float(beyond_wanted.max(initial=lowest)))
        groups = tuple(cells[cells.logits["segmenter"] > threshold] for cells in groups)
    embedded = extractor.embed(Cells.join(groups))
    quality = limits.admit(list(filter(None, conditions)))
    return LabImages(samples, embedded.split(list(map(len, groups))), stains, threshold, quality)


def refit(
    pipeline: Pipeline, lab: LabImages, images: Sequence[int], penalty: float | None
) -> Bundle:
    """Returns the model refitted to some of the images, and held near what it was.

    With a `penalty`, it gains a linear member. `pipeline`'s bundle must be in memory.
    """
    manifest, ensemble = pipeline.manifest, pipeline.manifest.ensemble
    cells = Cells.join([lab.cells[index] for index in images])
    labels = np.concatenate([lab.labels[index] for index in images])
    before = pipeline.compute_log_odds(cells)
    features = signed_sqrt(cells.features) if penalty else np.empty((len(cells), 0))
    scaling = fit_scaling(features)
    # No member has a say on a cell that the second stage rejects.
    is_accepted = find_accepted(cells.logits, len(cells), manifest.inference)
    features = standardise(scaling, features) * is_accepted[:, None]
    inputs = np.c_[before, np.ones(len(cells)), features]
    penalties = np.r_[SLOPE_PENALTY, INTERCEPT_PENALTY, np.full(features.shape[1], penalty or 0)]

    def compute_loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        logits = before + inputs @ change
        loss = np.sum(np.logaddexp(0, logits) - labels * logits) + penalties @ change**2 / 2
        return loss, inputs.T @ (sigmoid(logits) - labels) + penalties * change

    bounds = [(-0.95, None)] + [(None, None)] * (len(penalties) - 1)  # the slope stays positive
    change = minimize(compute_loss, np.zeros(len(penalties)), jac=True, bounds=bounds).x
    slope = (1 + change[0]) * ensemble.slope
    intercept = (1 + change[0]) * ensemble.intercept + change[1]
    members = list(ensemble.members)
    contents = dict(pipeline.bundle.contents or {})
    if penalty:
        arrays = scaling | {"weights": change[2:] / slope, "bias": np.zeros(1)}
        content = safetensors.numpy.save({k: v.astype(np.float32) for k, v in arrays.items()})
        name = name_file("linear", content, ".safetensors")
        members.append(Member(kind="linear", file=name, parameters={}))
        contents[name] = content
    positives = count_positives([lab.samples[index] for index in images])
    refitted = {"members": members, "slope": slope, "intercept": intercept}
    aim = "count_ratio" if lab.measure == "f1" else lab.measure
    changes = {
        "ensemble": ensemble.model_copy(update=refitted),
        "threshold": choose_threshold(sigmoid(before + inputs @ change), positives, aim),
        "inference": manifest.inference.with_candidate_logit(lab.candidate_logit),
    }
    return replace(pipeline.bundle, manifest=manifest.model_copy(update=changes), contents=contents)


def cross_validate(
    pipeline: Pipeline, lab: LabImages, folds: Folds, penalty: float | None
) -> list[Outcome]:
    """Scores each image with a model that was refitted without its fold."""
    fold_of = [folds.find(sample) for sample in lab.samples]
    models = {}
    for fold in set(fold_of):
        others = [index for index, own in enumerate(fold_of) if own != fold]
        models[fold] = Pipeline(refit(pipeline, lab, others, penalty))
    return lab.match([models[fold] for fold in fold_of])
