"""The search stage: it runs trials, chooses a blend of them, and sets the model's thresholds."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from mitoray.classifiers.kinds import Kind, MemberKind, Parameters
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import choose_threshold
from mitoray.inference.bundle import Ensemble
from mitoray.inference.extractor import find_accepted
from mitoray.inference.familiarity import fit_reference
from mitoray.inference.pipeline import add_networks
from mitoray.numerics import logit, sigmoid
from mitoray.progress import log
from mitoray.search.trials import UNTUNED, Trial
from mitoray.training.config import PLAIN_ROWS, Config
from mitoray.training.ensembles import (
    LINEAR,
    Blend,
    ScoredMember,
    choose_blend,
    fit_calibration,
    is_clear_gain,
)
from mitoray.training.features import NETWORKS, FeatureCache, Fold, load_table
from mitoray.training.stages import Context, Output, Stage
from mitoray.training.trials import Journal, Objective, TrialResult, make_space

IN_FLIGHT_SHARE = 0.25
"""A swarm learns from finished trials, so no more than this share of them run at once."""

TRIALS_PER_AVERAGED = 4
SECOND_STAGE_WEIGHT = 2.0
WEIGHT_FACTORS = (1, 0.7, 0.5, 0.35, 1.4)
"""What the segmenter's weight may be multiplied by."""

SKIPPED_SHARE = 0.1
"""The share of the detections that a higher threshold on the candidates may lose."""

HIGHEST_RAISED_LOGIT, HIGHEST_RAISED_LOGIT_WITH_PATCHES = -1.0, 0.0
"""A segmenter that saw extra mitoses scores every cell higher."""

ROWS_IN_A_REFERENCE = 4096


class SearchStage(Stage):
    name = "search"
    inputs = (*NETWORKS, "features")

    @property
    def is_wanted(self) -> bool:
        return self.plan.training.has_truth

    def describe(self) -> object:
        settings = self.config.model_dump(include={"seed", "classifier", "search"})
        return settings, self.plan.training.identity, self.plan.folds.groups

    def run(self, inputs: Output, context: Context) -> Output:
        selection = ModelSelection(inputs, context, self.config)
        context.record.journal = selection.table.key
        context.run.note_progress(context.record)
        is_tunable = self.config.search.name != "none" and self.plan.folds.groups
        target = self.config.search.trials - 1 if is_tunable else 0
        selection.run_trials(dict.fromkeys(self.config.classifier.kinds, target))
        return selection.fit(selection.choose(own_trials_only=True))


class ModelSelection:
    """A run's feature table and its journal: it searches them, and makes a model of the best."""

    def __init__(self, inputs: Output, context: Context, config: Config) -> None:
        self.inputs = inputs
        self.plan = context.record
        self.workers = context.workers
        self.classifier = config.classifier
        self.search = config.search
        self.table = load_table(FeatureCache(context, inputs), self.plan)
        self.settings = inputs.make_extractor("cpu").settings
        self.journal = Journal(context.run.journal_folder(self.table.key))

    def run_trials(self, targets: Mapping[Kind, int]) -> None:
        """Brings each classifier to its untuned trial plus its target of this searcher's."""
        before = len(self.journal.trials)
        for kind, target in targets.items():
            untuned = self._list_untuned(kind)
            lacks_untuned = self.journal.find(kind, untuned) is None
            missing = target - len(self.journal.list_finished(kind, self.search.label))
            if missing > 0 and make_space(kind, self.table.layout, self.search.fixed):
                self._run_on_ray(kind, missing + lacks_untuned)
            elif lacks_untuned:
                self.journal.add(kind, UNTUNED, untuned, self._cross_validate(kind, untuned))
        if errors := [trial.error for trial in self.journal.trials[before:] if trial.error]:
            log.warning(f"{len(errors)} trials failed, the last with: {errors[-1]}")

    def choose(self, own_trials_only: bool) -> Blend:
        """Blends the best trials: of all, or of those that the search's settings call for."""
        untuned, best, has_rivals = [], [], False
        for kind in self.classifier.kinds:
            first = self.journal.find(kind, self._list_untuned(kind))
            if first is None:
                raise MitorayError(
                    f"The untuned {kind} trial failed, as {self.journal.folder} records."
                    f" Check classifier.{kind} in the configuration, and repeat the command."
                )
            rivals = self._list_rivals(first, own_trials_only)
            has_rivals |= bool(rivals)
            untuned.append([self._load_member(kind, first.parameters)])
            chosen = pick_best([first, *rivals], self.search.averaged)
            best.append([self._load_member(kind, trial.parameters) for trial in chosen])
        plain = choose_blend(self.table, untuned)
        if not has_rivals:
            return plain
        linear = None if "linear_share" in self.search.fixed else self._linear_logits
        tuned = choose_blend(self.table, best, linear)
        return tuned if tuned.score > plain.score else plain

    def _list_rivals(self, untuned: Trial, own_trials_only: bool) -> list[Trial]:
        """Returns the other trials of a classifier that keep to the fixed settings."""
        search = self.search
        fixed = {(key, value) for key, value in untuned.parameters.items() if key in search.fixed}
        searcher = search.label if own_trials_only else None
        trials = self.journal.list_finished(untuned.classifier, searcher)
        rivals = [t for t in trials if t is not untuned and fixed <= set(t.parameters.items())]
        return rivals[: search.trials - 1] if own_trials_only else rivals

    def recover_blend(self, ensemble: Ensemble) -> Blend:
        """Returns the blend that an ensemble of this run was made from."""
        members = [self._load_member(m.kind, m.parameters, m.weight) for m in ensemble.members]
        return Blend(self.table, members)

    def fit(self, blend: Blend) -> Output:
        """Fits the blend to all rows, and calibrates it on those that no network has seen."""
        table, settings = self.table, self.settings
        weights = self._choose_network_weights(blend)
        scores = add_networks(blend.scores, table.cells.logits, weights, settings)
        slope, intercept, threshold = self._calibrate(scores)
        members, output = blend.fit(self.workers)
        manifest = output.manifest
        manifest["ensemble"] = {"members": members, "network_weights": weights}
        manifest["ensemble"] |= {"slope": slope, "intercept": intercept}
        manifest["threshold"] = threshold
        manifest["origin"] = {"search_score": blend.score if self.plan.folds.groups else None}

        # A reference holds such cells as detection embeds, or its own kind would look unfamiliar.
        is_embedded = find_accepted(table.cells.logits, len(scores), settings)
        if table.is_detection:
            peaks = table.cells.logits["segmenter"]
            is_called = sigmoid(slope * scores + intercept) >= threshold
            candidate_logit = self._raise_candidate_logit(is_called)
            is_embedded &= peaks > candidate_logit
            own_slope, own_intercept, own_threshold = self._calibrate(peaks)
            manifest["inference"] = {"candidate_logit": candidate_logit}
            manifest["segmenter_threshold"] = (logit(own_threshold) - own_intercept) / own_slope
        rows = np.flatnonzero(is_embedded | table.labels)
        rows = rows[:: -(-len(rows) // ROWS_IN_A_REFERENCE)]
        reference = fit_reference(table.stains, table.cells.features[rows].astype(np.float32))
        others = self.inputs.manifest.get("references", [])
        manifest["references"] = [reference.model_dump(), *others]
        return output

    @cached_property
    def _validation_folds(self) -> list[Fold]:
        """The folds' images that no network has seen, in the folds where they hold a positive."""
        folds = (fold.keep(self.plan.validation.__contains__) for fold in self.table.folds)
        return [fold for fold in folds if fold.positives]

    @cached_property
    def _calibration_images(self) -> Fold:
        """The validation images or, if there are none, all that the folds score."""
        scored = Fold(np.empty(0), [image for fold in self.table.folds for image in fold.images])
        unseen = scored.keep(self.plan.validation.__contains__)
        return unseen if unseen.images else scored

    def _calibrate(self, scores: np.ndarray) -> tuple[float, float, float]:
        """Returns the slope and intercept that make probabilities of scores, and a threshold."""
        fold = self._calibration_images
        scores = scores[fold.predicted]
        slope, intercept = fit_calibration(scores, self.table.labels[fold.predicted])
        measure = "f1" if self.table.is_detection else "balanced_accuracy"
        threshold = choose_threshold(sigmoid(slope * scores + intercept), fold.positives, measure)
        return slope, intercept, threshold

    def _choose_network_weights(self, blend: Blend) -> dict[str, float]:
        """Weighs the networks' logits. The segmenter's changes for a clear gain in validation."""
        logits, untuned = self.table.cells.logits, self.classifier.segmenter_weight
        if "segmenter" not in logits:
            return {}
        if "referee" in logits:  # beside it, other labs did best with the weight left alone
            return {"segmenter": untuned, "referee": SECOND_STAGE_WEIGHT}
        is_fixed = self.search.name == "none" or "segmenter_weight" in self.search.fixed
        if is_fixed or len(self._validation_folds) < 2:
            return {"segmenter": untuned}

        def score_folds(weight: float) -> np.ndarray:
            scores = add_networks(blend.scores, logits, {"segmenter": weight}, self.settings)
            return np.array([self.table.score_fold(scores, f) for f in self._validation_folds])

        scores = {factor: score_folds(factor * untuned) for factor in WEIGHT_FACTORS}
        best = max(scores, key=lambda factor: scores[factor].mean())
        return {"segmenter": untuned * (best if is_clear_gain(scores[best] - scores[1]) else 1)}

    def _raise_candidate_logit(self, is_called: np.ndarray) -> float:
        """Returns a threshold that spares the backbone the candidates that are rarely called."""
        rows = self._calibration_images.predicted
        called = self.table.cells.logits["segmenter"][rows[is_called[rows]]]
        if not self.plan.validation.groups or not len(called):
            return self.settings.candidate_logit
        has_patches = bool(self.plan.training.patches)
        highest = HIGHEST_RAISED_LOGIT_WITH_PATCHES if has_patches else HIGHEST_RAISED_LOGIT
        lowest = self.settings.candidate_logit
        return float(np.clip(np.quantile(called, SKIPPED_SHARE), lowest, highest))

    def _list_untuned(self, kind: Kind) -> Parameters:
        return self.classifier.untuned(kind) | PLAIN_ROWS

    def _run_on_ray(self, kind: Kind, count: int) -> None:
        placement = self.workers.place(count, max(2, int(IN_FLIGHT_SHARE * count)))
        from mitoray.training.tuner import JournalledSearcher, run_tuner  # once Ray has started

        space = make_space(kind, self.table.layout, self.search.fixed)
        untuned = self._list_untuned(kind)
        seed = self.table.seed
        searcher = JournalledSearcher(self.journal, kind, untuned, space, self.search, seed)
        run_tuner(Objective(self.table, self.workers.device), searcher, count, placement)

    def _cross_validate(self, kind: MemberKind, parameters: Parameters) -> TrialResult:
        objective = Objective(self.table, self.workers.device)
        return self.workers.call(f"Scoring {kind}", partial(objective.run_trial, kind, parameters))

    @cached_property
    def _linear_logits(self) -> np.ndarray:
        return self._cross_validate("linear", LINEAR).logits

    def _load_member(
        self, kind: MemberKind, parameters: Parameters, weight: float = 1
    ) -> ScoredMember:
        if kind == "linear":
            logits = self._linear_logits
        elif trial := self.journal.find(kind, parameters):
            logits = self.journal.read_logits(trial)
        else:
            logits = self._cross_validate(kind, parameters).logits
        return ScoredMember(kind, parameters, logits, weight)


def pick_best(trials: Sequence[Trial], most: int) -> list[Trial]:
    """Returns the best quarter of the trials, since the very best owes its place partly to luck."""
    scored = sorted((t for t in trials if t.score is not None), key=lambda t: -(t.score or 0))
    return scored[: min(most, max(1, len(trials) // TRIALS_PER_AVERAGED))]
