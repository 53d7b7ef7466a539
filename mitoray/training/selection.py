"""The search stage: it runs trials, chooses a blend of them, and sets the model's thresholds."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from mitoray.classifiers.kinds import Kind, MemberKind, Parameters
from mitoray.data.samples import Sample, count_positives
from mitoray.device import release_freed_memory
from mitoray.errors import MitorayError
from mitoray.evaluation.counts import measure_errors
from mitoray.evaluation.metrics import Outcome, choose_threshold, match_outcome
from mitoray.inference.bundle import Manifest
from mitoray.inference.extractor import find_accepted
from mitoray.inference.familiarity import fit_reference
from mitoray.inference.grading import ErrorRates
from mitoray.inference.pipeline import add_networks
from mitoray.numerics import logit, sigmoid
from mitoray.progress import log
from mitoray.search.trials import UNTUNED, Trial
from mitoray.training.base import choose_fallback, hand_back, open_rival, predict_cached
from mitoray.training.config import PLAIN_ROWS, Config
from mitoray.training.ensembles import (
    LINEAR,
    Blend,
    ScoredMember,
    choose_blend,
    fit_calibration,
    is_clear_gain,
)
from mitoray.training.features import NETWORK_STAGES, FeatureCache, Fold, load_table
from mitoray.training.stages import Context, Output, Stage
from mitoray.training.trials import Journal, Objective, TrialResult, make_space

IN_FLIGHT_SHARE = 0.25
"""A swarm learns from finished trials, so no more than this share of them run at once."""

FEWEST_TO_RANK = 20
"""With fewer held-out cells of either class, the best trial is merely the luckiest."""

TRIALS_PER_AVERAGED = 4
REFEREE_WEIGHT = 2.0
WEIGHT_FACTORS = {"segmenter": (1, 0.7, 0.5, 0.35, 1.4), "backbone": (1, 0.5, 2, 4)}
"""What the networks' weights may be multiplied by, by the last network that has a logit."""

ROWS_IN_A_REFERENCE = 4096


class SearchStage(Stage):
    name = "search"
    inputs = (*NETWORK_STAGES, "features")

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
        blend = selection.choose(own_trials_only=True)
        return selection.find_fallback(blend) or selection.fit(blend)


class ModelSelection:
    """A run's feature table and its journal: it searches them, and makes a model of the best."""

    def __init__(self, inputs: Output, context: Context, config: Config) -> None:
        self.inputs = inputs
        self.context = context
        self.plan = context.record
        self.workers = context.workers
        self.config = config
        self.classifier = config.classifier
        self.search = config.search
        self.table = load_table(FeatureCache(context, inputs), self.plan)
        self.settings = inputs.settings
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
        if not has_rivals or self._count_rarest() < FEWEST_TO_RANK:
            return plain
        linear = None if "linear_share" in self.search.fixed else self._linear_logits
        tuned = choose_blend(self.table, best, linear)
        return tuned if tuned.score > plain.score else plain

    def _count_rarest(self) -> int:
        """Returns how many cells of the rarer class the folds score, without their copies."""
        images = dict(reversed([image for fold in self.table.folds for image in fold.images]))
        labels = self.table.labels[np.concatenate(list(images.values()))]
        return min(count_positives(list(images)), int(np.sum(~labels)))

    def _list_rivals(self, untuned: Trial, own_trials_only: bool) -> list[Trial]:
        """Returns the other trials of a classifier that keep to the fixed settings."""
        search = self.search
        fixed = {(key, value) for key, value in untuned.parameters.items() if key in search.fixed}
        searcher = search.label if own_trials_only else None
        trials = self.journal.list_finished(untuned.classifier, searcher)
        rivals = [t for t in trials if t is not untuned and fixed <= set(t.parameters.items())]
        return rivals[: search.trials - 1] if own_trials_only else rivals

    def find_better(self, current: Manifest) -> Output | None:
        """Returns the model of the best of all trials, if that clearly beats `current`."""
        best = self.choose(own_trials_only=False)
        if self.find_fallback(best):
            log.info(
                "Kept the bundle: on held-out images, the search fell short of the base model."
            )
            return None
        scores = "on held-out images, the search has reached the base model"
        if current.origin.search_score is not None:  # or else it is the base model
            members = current.ensemble.members
            own = [self._load_member(m.kind, m.parameters, m.weight) for m in members]
            earlier = Blend(self.table, own)
            scores = f"the search reached {best.score:.4f} against its {earlier.score:.4f}"
            if not best.beats(earlier):
                log.info(f"Kept the bundle: {scores}, which is no gain beyond noise.")
                return None
        log.info(f"Replacing the bundle: {scores}. 'mitoray rollback' undoes it.")
        return self.fit(best)

    def find_fallback(self, blend: Blend) -> Output | None:
        """Returns the base model if the blend does worse on held-out images, or cannot be tested.

        The base's threshold is refitted if that gains.
        """
        if not (rival := open_rival(self.inputs)):
            return None
        if not self.plan.folds.groups:
            return hand_back(rival, "No gain could be measured, so the base model stands.")
        scores = self._add_networks(blend)[1]
        slope, intercept, threshold = self._calibrate(scores)
        own = self._match_held_out(sigmoid(slope * scores + intercept))
        theirs = predict_cached(self.context, rival, [outcome.sample for outcome in own])
        return choose_fallback(rival, theirs, own, threshold, self._measure)

    def _match_held_out(self, probabilities: np.ndarray) -> list[Outcome]:
        """Returns the outcome of each calibration image, without its copies."""
        originals = dict(reversed(self._calibration_images.images))  # each before its copies
        points_um = self.table.cells.points_um
        return [
            match_outcome(s, points_um[rows], probabilities[rows]) for s, rows in originals.items()
        ]

    def fit(self, blend: Blend) -> Output:
        """Fits the blend to all rows, and calibrates it on those that no network has seen."""
        table, settings = self.table, self.settings
        weights, scores = self._add_networks(blend)
        slope, intercept, threshold = self._calibrate(scores)
        members, output = blend.fit(self.workers)
        is_searched = self.search.name != "none" and self.plan.folds.groups
        if is_searched and (rarest := self._count_rarest()) < FEWEST_TO_RANK:
            output.notes.append(
                f"The folds score only {rarest} cells of one class, too few to rank the trials, so"
                " the classifier is untuned. Annotate more."
            )
        manifest = output.manifest
        manifest["ensemble"] = {"members": members, "network_weights": weights}
        manifest["ensemble"] |= {"slope": slope, "intercept": intercept}
        manifest["threshold"] = threshold
        manifest["origin"] = {"search_score": blend.score if self.plan.folds.groups else None}

        # A reference holds such cells as detection embeds, or its own kind would look unfamiliar.
        is_embedded = find_accepted(table.cells.logits, len(scores), settings)
        if table.is_detection:
            outcomes = self._match_held_out(sigmoid(slope * scores + intercept))
            earlier = ErrorRates(**self.inputs.manifest.get("errors", {}))
            manifest["errors"] = measure_errors(earlier, outcomes, threshold).model_dump()
            own_slope, own_intercept, own_threshold = self._calibrate(
                table.cells.logits["segmenter"]
            )
            manifest["segmenter_threshold"] = (logit(own_threshold) - own_intercept) / own_slope
        rows = np.flatnonzero(is_embedded | table.labels)
        rows = rows[:: -(-len(rows) // ROWS_IN_A_REFERENCE)]
        reference = fit_reference(table.stains, table.cells.features[rows].astype(np.float32))
        others = self.inputs.manifest.get("references", [])
        manifest["references"] = [reference.model_dump(), *others]
        return output

    def _is_unseen(self, sample: Sample) -> bool:
        """Tells whether no network has trained on a sample."""
        names = ["backbone"] * bool(self.config.finetune.epochs or self.config.finetune.steps)
        names += ["segmenter"] * self.table.is_detection
        return sample in self.plan.validation or all(map(self.inputs.is_inherited, names))

    @cached_property
    def _unseen_folds(self) -> list[Fold]:
        """The folds' images that no network has seen, in the folds where they hold a positive."""
        folds = (fold.keep(self._is_unseen) for fold in self.table.folds)
        return [fold for fold in folds if fold.positives]

    @cached_property
    def _calibration_images(self) -> Fold:
        """The images that no network has seen or, if there are none, all that the folds score."""
        scored = Fold(np.empty(0), [image for fold in self.table.folds for image in fold.images])
        unseen = scored.keep(self._is_unseen)
        return unseen if unseen.images else scored

    def _calibrate(self, scores: np.ndarray) -> tuple[float, float, float]:
        """Returns the slope and intercept that make probabilities of scores, and a threshold."""
        fold = self._calibration_images
        scores = scores[fold.predicted]
        slope, intercept = fit_calibration(scores, self.table.labels[fold.predicted])
        probabilities = sigmoid(slope * scores + intercept)
        threshold = choose_threshold(probabilities, fold.positives, self._measure)
        return slope, intercept, threshold

    @property
    def _measure(self) -> str:
        return "f1" if self.table.is_detection else "balanced_accuracy"

    def _add_networks(self, blend: Blend) -> tuple[dict[str, float], np.ndarray]:
        """Returns the weights of the networks' logits, and each row's score with them added.

        The weights change only for a clear gain on images that no network has seen.
        """
        logits, weights = self.table.cells.logits, self._list_untuned_weights()

        def scale(factor: float) -> tuple[dict[str, float], np.ndarray]:
            own = {name: factor * weight for name, weight in weights.items()}
            return own, add_networks(blend.scores, logits, own, self.settings)

        is_fixed = self.search.name == "none" or "segmenter_weight" in self.search.fixed
        # Beside a referee, other labs did best with the weights left alone.
        if is_fixed or not weights or "referee" in weights or len(self._unseen_folds) < 2:
            return scale(1)
        scores = {
            factor: np.array(
                [self.table.score_fold(scale(factor)[1], f) for f in self._unseen_folds]
            )
            for factor in WEIGHT_FACTORS[list(weights)[-1]]
        }
        best = max(scores, key=lambda factor: scores[factor].mean())
        return scale(best if is_clear_gain(scores[best] - scores[1]) else 1)

    def _list_untuned_weights(self) -> dict[str, float]:
        weights = {"segmenter": self.classifier.segmenter_weight, "referee": REFEREE_WEIGHT}
        # An inherited logit may answer another question than this run's.
        if not self.inputs.is_inherited("backbone") or self.inputs.details["same_question"]:
            weights["backbone"] = 1.0
        return {name: w for name, w in weights.items() if name in self.table.cells.logits}

    def _list_untuned(self, kind: Kind) -> Parameters:
        return self.classifier.untuned(kind) | PLAIN_ROWS

    def _run_on_ray(self, kind: Kind, count: int) -> None:
        release_freed_memory()  # this process only waits, while the workers need it
        placement = self.workers.place(count, max(2, int(IN_FLIGHT_SHARE * count)))
        from mitoray.training.tuner import JournalledSearcher, run_tuner  # once Ray has started

        space = make_space(kind, self.table.layout, self.search.fixed)
        untuned = self._list_untuned(kind)
        seed = self.table.seed
        searcher = JournalledSearcher(self.journal, kind, untuned, space, self.search, seed, count)
        run_tuner(Objective(self.table, self.workers.device), searcher, placement)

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
