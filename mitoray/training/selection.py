"""The search stage: it runs trials, chooses a blend of them, and sets the model's thresholds."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from mitoray.classifiers.kinds import Kind, MemberKind, Parameters
from mitoray.data.samples import Sample, count_positives
from mitoray.device import release_freed_memory
from mitoray.domains import Space
from mitoray.errors import MitorayError
from mitoray.evaluation.counts import measure_errors
from mitoray.evaluation.metrics import Outcome, match_outcome
from mitoray.inference.bundle import Manifest
from mitoray.inference.extractor import find_accepted
from mitoray.inference.familiarity import fit_reference
from mitoray.inference.grading import ErrorRates
from mitoray.inference.pipeline import add_networks
from mitoray.numerics import logit, sigmoid
from mitoray.progress import log
from mitoray.search.trials import UNTUNED, Trial
from mitoray.training.base import (
    choose_fallback,
    hand_back,
    keep_unseen,
    open_rival,
    predict_cached,
)
from mitoray.training.config import NO_SEARCH, Config
from mitoray.training.ensembles import (
    FEWEST_TO_RANK,
    LINEAR,
    Blend,
    ScoredMember,
    choose_blend,
    fit_calibration,
    is_clear_gain,
)
from mitoray.training.features import NETWORK_STAGES, FeatureCache, Fold, load_table
from mitoray.training.history import read_trials
from mitoray.training.stages import Context, Output, Stage
from mitoray.training.trials import Journal, Objective, TrialResult, lies_in, make_space

IN_FLIGHT_SHARE = 0.25
"""A swarm learns from finished trials, so no more than this share of them run at once."""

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

    @property
    def needs_ray(self) -> bool:
        return self.plan.is_searched_by(self.config.search)

    def describe(self) -> object:
        settings = self.config.model_dump(include={"seed", "classifier", "search"})
        del settings["search"]["callbacks"]
        return settings, self.plan.training.identity, self.plan.folds.groups

    def run(self, inputs: Output, context: Context) -> Output:
        selection = ModelSelection(inputs, context, self.config)
        context.record.journal = selection.table.key
        context.run.note_progress(context.record)
        search = self.config.search
        if self.needs_ray and not search.stage_space:
            selection.run_trials(dict.fromkeys(self.config.classifier.kinds, search.trials - 1))
        else:
            selection.run_untuned()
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
        self.metric = self.search.choose_metric(bool(self.plan.training.fields))
        self.table = load_table(FeatureCache(context, inputs), self.plan, self.metric)
        self.journal = Journal(context.run.journal_folder(self.table.key))

    def count_own_trials(self, kind: Kind) -> int:
        return len(self._list_own_trials(kind))

    def _list_own_trials(self, kind: Kind) -> list[Trial]:
        """Returns the finished trials of this searcher in this space."""
        space, untuned = self._make_space(kind), self.classifier.first_trial(kind)
        finished = self.journal.list_finished(kind, self.search.label)
        return [trial for trial in finished if lies_in(trial, space, untuned)]

    def list_tunable(self) -> list[Kind]:
        return [kind for kind in self.classifier.kinds if self._make_space(kind)]

    def run_trials(self, targets: Mapping[Kind, int]) -> None:
        """Brings each classifier to its untuned trial plus its target of this searcher's."""
        missing = {k: max(0, targets[k] - self.count_own_trials(k)) for k in self.list_tunable()}
        if not missing and any(targets.values()):
            log.warning(f"search.space leaves the {self.classifier.name} nothing to vary.")
        due = sum(missing.values()) + sum(map(self._lacks_untuned, self.classifier.kinds))
        self.start_clock(due)
        self.add_trials(missing)
        self.run_untuned()

    def start_clock(self, due: int) -> None:
        """Starts the search's time, for so many trials beside those that the run has."""
        known = len(read_trials(self.context.run, self.context.record))
        self.context.pace.start_search(known, due, self.search.minutes)

    def add_trials(self, counts: Mapping[Kind, int]) -> None:
        """Runs so many trials of each classifier, which share any time that is left."""
        before, pace = len(self.journal.trials), self.context.pace
        kinds = [kind for kind, count in counts.items() if count]
        for index, kind in enumerate(kinds):
            until = time.time() + (pace.deadline - time.time()) / (len(kinds) - index)
            if not pace.is_over():
                self._run_on_ray(kind, counts[kind] + self._lacks_untuned(kind), until)
        if errors := [trial.error for trial in self.journal.trials[before:] if trial.error]:
            log.warning(f"{len(errors)} trials failed, the last with: {errors[-1]}")

    def run_untuned(self) -> None:
        """Runs each untuned trial that the journal lacks. It needs Tune only for callbacks."""
        for kind in filter(self._lacks_untuned, self.classifier.kinds):
            if self.search.callbacks or self.context.plugins.callbacks:
                self._run_on_ray(kind, 1)
            else:
                untuned = self.classifier.first_trial(kind)
                self.journal.add(kind, UNTUNED, untuned, self._cross_validate(kind, untuned))
                self.context.pace.count_trial()

    def _lacks_untuned(self, kind: Kind) -> bool:
        return self.journal.find(kind, self.classifier.first_trial(kind)) is None

    def choose_untuned(self) -> Blend:
        firsts = {kind: self._find_untuned(kind).parameters for kind in self.classifier.kinds}
        return choose_blend(self.table, [[self._load_member(*own)] for own in firsts.items()])

    def _find_untuned(self, kind: Kind) -> Trial:
        if first := self.journal.find(kind, self.classifier.first_trial(kind)):
            return first
        raise MitorayError(
            f"The untuned {kind} trial failed, as {self.journal.folder} records."
            f" Check classifier.{kind} in the configuration, and repeat the command."
        )

    def choose(self, own_trials_only: bool) -> Blend:
        """Blends the best trials: of all, or of those that the search's settings call for.

        The untuned model stands unless the blend clearly beats it.
        """
        plain, best, has_rivals = self.choose_untuned(), [], False
        for kind in self.classifier.kinds:
            first = self._find_untuned(kind)
            if own_trials_only:
                rivals = self._list_own_trials(kind)[: self.search.trials - 1]
            else:
                rivals = self._list_rivals(first)
            has_rivals |= bool(rivals)
            chosen = pick_best([first, *rivals], self.search.averaged)
            best.append([self._load_member(kind, trial.parameters) for trial in chosen])
        if not has_rivals or self._count_rarest() < FEWEST_TO_RANK:
            return plain
        linear = None if "linear_share" in self.search.fixed else self._linear_logits
        tuned = choose_blend(self.table, best, linear)
        return tuned if tuned.beats(plain) else plain

    def _count_rarest(self) -> int:
        """Returns how many cells of the rarer class the folds score, without their copies."""
        images = dict(reversed([image for fold in self.table.folds for image in fold.images]))
        labels = self.table.labels[np.concatenate(list(images.values()))]
        return min(count_positives(list(images)), int(np.sum(~labels)))

    def _list_rivals(self, untuned: Trial) -> list[Trial]:
        """Returns the other trials of a classifier that keep to the fixed settings."""
        fixed = {own for own in untuned.parameters.items() if own[0] in self.search.fixed}
        trials = self.journal.list_finished(untuned.classifier)
        return [t for t in trials if t is not untuned and fixed <= set(t.parameters.items())]

    def find_better(self, current: Manifest) -> Output | None:
        """Returns the model of the best of all trials, if that clearly beats `current`."""
        best = self.choose(own_trials_only=False)
        if self.find_fallback(best):
            log.info("Kept the model: on held-out images, the search fell short of the base model.")
            return None
        scores = "on held-out images, the search has reached the base model"
        if current.origin.search_score is not None:  # or else it is the base model
            earlier = self._load_blend(current)
            scores = f"the search reached {best.score:.4f} against its {earlier.score:.4f}"
            if not best.beats(earlier):
                log.info(f"Kept the model: {scores}, which is no gain beyond noise.")
                return None
        log.info(f"A better model: {scores}.")
        return self.fit(best)

    def _load_blend(self, model: Manifest) -> Blend:
        members = [
            self._load_member(m.kind, m.parameters, m.weight) for m in model.ensemble.members
        ]
        return Blend(self.table, members)

    def match_blend(self, blend: Blend) -> list[Outcome]:
        """Returns what a blend makes of the held-out images, with the networks' logits."""
        return self._match_held_out(self._add_networks(blend)[1])

    def match_model(self, model: Manifest) -> list[Outcome]:
        """Returns what one of this table's models, or the base model, makes of those images."""
        if model.origin.search_score is None and (rival := open_rival(self.inputs)):
            samples = list(dict(self._calibration_images.images))
            return predict_cached(self.context, rival, samples)
        return self.match_blend(self._load_blend(model))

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
        own = keep_unseen(self._match_held_out(sigmoid(slope * scores + intercept)), rival)
        theirs = predict_cached(self.context, rival, [outcome.sample for outcome in own])
        return choose_fallback(rival, theirs, own, threshold, self.metric)

    def _match_held_out(self, probabilities: np.ndarray) -> list[Outcome]:
        """Returns the outcome of each calibration image, without its copies."""
        originals = dict(reversed(self._calibration_images.images))  # each before its copies
        points_um = self.table.cells.points_um
        return [
            match_outcome(s, points_um[rows], probabilities[rows]) for s, rows in originals.items()
        ]

    def fit(self, blend: Blend) -> Output:
        """Fits the blend to all rows, and calibrates it on those that no network has seen."""
        table, settings = self.table, self.inputs.settings
        weights, scores = self._add_networks(blend)
        slope, intercept, threshold = self._calibrate(scores)
        members, output = blend.fit(self.workers)
        is_searched = self.plan.is_searched_by(self.search)
        if is_searched and (rarest := self._count_rarest()) < FEWEST_TO_RANK:
            output.notes.append(
                f"The folds score only {rarest} cells of one class, too few to rank the trials, so"
                " the classifier is untuned. Annotate more."
            )
        manifest = output.manifest
        manifest["ensemble"] = {"members": members, "network_weights": weights}
        manifest["ensemble"] |= {"slope": slope, "intercept": intercept}
        manifest["threshold"] = threshold
        manifest["origin"] = {"search_score": None}
        if self.plan.folds.groups:
            scores_by_fold = {
                "search_score": blend.score,
                "fold_scores": blend.fold_scores.tolist(),
            }
            manifest["origin"] = scores_by_fold | {"search_metric": self.metric.title}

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
        threshold = self.metric.choose_threshold(probabilities, fold.positives)
        return slope, intercept, threshold

    def _add_networks(self, blend: Blend) -> tuple[dict[str, float], np.ndarray]:
        """Returns the weights of the networks' logits, and each row's score with them added.

        The weights change only for a clear gain on images that no network has seen.
        """
        logits, weights = self.table.cells.logits, self._list_untuned_weights()

        def scale(factor: float) -> tuple[dict[str, float], np.ndarray]:
            own = {name: factor * weight for name, weight in weights.items()}
            return own, add_networks(blend.scores, logits, own, self.inputs.settings)

        is_fixed = self.search.name == NO_SEARCH or "segmenter_weight" in self.search.fixed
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

    def _make_space(self, kind: Kind) -> Space:
        return make_space(kind, self.table.layout, self.search)

    def _run_on_ray(self, kind: Kind, count: int, until: float = math.inf) -> None:
        release_freed_memory()  # this process only waits, while the workers need it
        self.workers.launch()
        from mitoray.training.journalled import JournalledSearcher, Request  # while Ray starts
        from mitoray.training.tuner import run_tuner

        context = self.context
        request = Request(
            kind=kind,
            untuned=self.classifier.first_trial(kind),
            space=self._make_space(kind),
            count=count,
            search=self.search,
            seed=self.table.seed,
            plugins=context.plugins,
            is_over=lambda: time.time() >= until or context.pace.is_over(),
        )
        searcher = JournalledSearcher(self.journal, request)
        searcher.listeners.append(context.pace.count_trial)
        objective = Objective(self.table, self.workers.device)
        placement = self.workers.place(count, max(2, int(IN_FLIGHT_SHARE * count)))
        run_tuner(objective, searcher, placement, context.run.folder)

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
