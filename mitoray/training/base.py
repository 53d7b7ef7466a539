"""The base model that a run starts from, and the rule that the run may not do worse than it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from mitoray.data.samples import Patch, Sample, View
from mitoray.errors import MitorayError
from mitoray.evaluation.counts import measure_errors
from mitoray.evaluation.metrics import (
    Outcome,
    Ranking,
    label_candidates,
    match_outcome,
)
from mitoray.evaluation.objectives import Metric
from mitoray.evaluation.scores import find_seen
from mitoray.inference.bundle import NEVER_REJECTED, Bundle, open_bundle
from mitoray.inference.head_models import find_model_of
from mitoray.inference.pipeline import Pipeline
from mitoray.numerics import logit, sigmoid
from mitoray.training.ensembles import FEWEST_TO_RANK, fit_calibration
from mitoray.training.features import Extracted, FeatureCache
from mitoray.training.stages import Context, Output, Stage

DRAWS = 200
LEAST_GAIN = 0.005


class BaseStage(Stage):
    """Copies the base model into the run, which then no longer depends on where it came from."""

    name = "base"

    @property
    def is_wanted(self) -> bool:
        return bool(self.plan.inherited)

    def describe(self) -> object:
        plan, data = self.plan, self.plan.training
        wanted = plan.inherited, self.config.backbone.orientations
        return plan.base_id, wanted, data.positive, data.trains_detector

    def estimate_stored_bytes(self) -> int:
        return 5 * 10**7

    def prepare(self) -> None:
        self.bundle = open_bundle(self.config.base).in_memory()
        if self.bundle.manifest.model_id != self.plan.base_id:
            raise MitorayError(
                f"{self.config.base}: is no longer the model that this run started from."
                " Repeat 'mitoray train'."
            )

    def run(self, inputs: Output, context: Context) -> Output:
        base, data = self.bundle.manifest, self.plan.training
        values = base.model_dump(mode="json")
        networks = {name: values["networks"][name] for name in self.plan.inherited}
        origin = {"base": {"model": base.model_id} | base.origin.list_seen()}
        manifest = {"networks": networks, "inference": values["inference"], "origin": origin}
        manifest["errors"] = values["errors"]
        is_same_question = base.positive == data.positive
        if is_same_question:
            manifest["heads"] = values["heads"]
            for head in manifest["heads"].values():  # the run's backbone may become another
                head["backbone"] = head["backbone"] or deepcopy(values["networks"]["backbone"])
        else:  # its logit says nothing of which cells deserve every orientation
            manifest["inference"]["rejected_logit"] = NEVER_REJECTED
        if "backbone" in networks:
            networks["backbone"]["config"]["orientations"] = self.config.backbone.orientations
            manifest["references"] = values["references"] if data.trains_detector else []
            manifest["familiarity"] = values["familiarity"]
        details: dict[str, Any] = {"inherited": list(networks), "same_question": is_same_question}
        rival = find_model_of(self.bundle, data.positive)
        if rival and len(networks) == 1 + data.trains_detector:
            details["rival"] = rival.manifest.model_dump(mode="json")
        return Output(manifest=manifest, files=dict(self.bundle.contents or {}), details=details)


def open_rival(inputs: Output) -> Bundle | None:
    """Returns the base model, if it answers the run's question and all networks came from it."""
    values = inputs.details.get("rival")
    return Bundle.from_values(values, inputs.files) if values else None


def hand_back(rival: Bundle, note: str) -> Output:
    """Returns the output that makes the run's model decide as its base does."""
    others = {"positive", "heads", "origin"}
    return Output(manifest=rival.manifest.model_dump(mode="json", exclude=others), notes=[note])


def keep_unseen(outcomes: list[Outcome], rival: Bundle) -> list[Outcome]:
    """Leaves out the images that the base model has trained on, and which so flatter it.

    They stay if too few others are left to rank two models by.
    """
    is_seen = find_seen([outcome.sample for outcome in outcomes], rival.manifest)
    unseen = [outcome for outcome, seen in zip(outcomes, is_seen, strict=True) if not seen]
    positives = sum(outcome.positives for outcome in unseen)
    others = sum(int(np.sum(~label_candidates(own.sample, own.points_um))) for own in unseen)
    return unseen if min(positives, others) >= FEWEST_TO_RANK else outcomes


def choose_fallback(
    rival: Bundle, theirs: list[Outcome], own: list[Outcome], threshold: float, metric: Metric
) -> Output | None:
    """Returns the base model, unless the run's own ranks and decides at least as well.

    `theirs` and `own` are the two models' probabilities on the same held-out images.
    """
    is_patches = isinstance(own[0].sample, Patch)
    ranks = [Ranking(outcomes).average_precision() for outcomes in (own, theirs)]
    decisions = [metric.decide(own, threshold), metric.decide(theirs, rival.manifest.threshold)]
    if ranks[0] >= ranks[1] and decisions[0] >= decisions[1]:
        return None
    note = (
        f"On held-out images the tuned classifier had an average precision of {ranks[0]:.3f} and"
        f" {metric.deciding.title} {decisions[0]:.3f}, against the base model's {ranks[1]:.3f} and"
        f" {decisions[1]:.3f}. The base model stands"
    )
    if is_patches and rival.manifest.networks.segmenter:  # patches must not move a detector's
        return hand_back(rival, f"{note}.")
    log_odds = logit(np.concatenate([outcome.scores for outcome in theirs]).clip(1e-9, 1 - 1e-9))
    hits = np.concatenate([label_candidates(o.sample, o.points_um) for o in theirs])
    slope, intercept = fit_calibration(log_odds, hits)
    positives = sum(outcome.positives for outcome in theirs)
    threshold = metric.choose_threshold(sigmoid(slope * log_odds + intercept), positives)
    as_before = float(sigmoid((logit(threshold) - intercept) / slope))
    if metric.decide(theirs, as_before) <= decisions[1]:
        return hand_back(rival, f"{note}.")
    output = hand_back(rival, f"{note}, with its threshold refitted.")
    ensemble = output.manifest["ensemble"]
    ensemble["intercept"] = slope * ensemble["intercept"] + intercept
    ensemble["slope"] *= slope
    output.manifest["threshold"] = threshold
    if not is_patches:
        errors = measure_errors(rival.manifest.errors, theirs, as_before)
        output.manifest["errors"] = errors.model_dump()
    return output


def predict_cached(context: Context, bundle: Bundle, samples: Sequence[Sample]) -> list[Outcome]:
    """Scores images with a model, through the run's cache."""
    values = bundle.manifest.model_dump(mode="json", include={"networks", "inference"})
    cache = FeatureCache(context, Output(manifest=values, files=bundle.contents))
    pipeline = Pipeline(bundle)

    def predict(found: Extracted) -> Outcome:
        scored = pipeline.score(found.cells)
        return match_outcome(found.view.sample, scored.points_um, scored.probabilities)

    return cache.extract(list(map(View, samples)), "Scoring the base model", predict)


def rank_by_network(context: Context, networks: Output, name: str) -> Ranking:
    """Ranks the validation images' candidates by one network's own logit."""

    def predict(found: Extracted) -> Outcome:
        return match_outcome(found.view.sample, found.cells.points_um, found.cells.logits[name])

    plan = context.record
    views = [View(sample) for sample in plan.training.scored if sample in plan.validation]
    cache = FeatureCache(context, networks.keep_segmenter() if name == "segmenter" else networks)
    return Ranking(cache.extract(views, f"Validating the {name}", predict))


def measure_gain(before: Ranking, after: Ranking, metric: Metric) -> tuple[float, bool]:
    """Returns the gain in a metric, and whether it exceeds its paired standard error."""
    count = before.images
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    gains = []
    for weights in np.ones(count), *draws:
        before.weigh(weights)
        after.weigh(weights)
        gains.append(metric.score(after) - metric.score(before))
    return gains[0], count > 1 and bool(gains[0] > max(LEAST_GAIN, np.nanstd(gains[1:])))
