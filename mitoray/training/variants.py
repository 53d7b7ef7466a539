"""A search over a whole pipeline: variants of its stages, and classifiers on the best of them.

A variant gives a value to each key of the space that is no classifier's parameter. It runs the
stages whose keys are new, and takes the others from the run's cache.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

from mitoray.domains import assemble, flatten_keys, list_axes
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import Outcome, Ranking
from mitoray.inference.bundle import Manifest
from mitoray.progress import log
from mitoray.search.trials import UNTUNED
from mitoray.training.base import measure_gain
from mitoray.training.config import Values
from mitoray.training.history import find_last_number
from mitoray.training.plugins import SCORE
from mitoray.training.run import Variant
from mitoray.training.selection import ModelSelection
from mitoray.training.stages import Output
from mitoray.training.trials import Journal

FIRST_VARIANTS = 4
"""So many are tried before their gains are weighed, if that leaves half of the trials."""

ROUND = 16
"""Trials of each classifier, between two weighings."""

MOST_REPEATS = 64
"""A searcher that proposes so many variants in a row that take no new trial has run out."""


@dataclass
class Avenue:
    """One way to spend time: the scores that it has given, and what each cost in seconds."""

    scores: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def worth(self) -> float:
        """The expected gain in a second. The best of n draws rises by about 1/n of their spread."""
        if len(self.scores) < 2 or not self.seconds:
            return float("inf")
        return pstdev(self.scores) / len(self.scores) / fmean(self.seconds)


class PipelineSearch:
    """Shares a number of trials between new variants and the classifiers of the best one.

    `own` is the run as it stands. `open_variant` runs a variant's stages, and `save` stores the
    run's record.
    """

    def __init__(
        self,
        own: ModelSelection,
        open_variant: Callable[[Values], ModelSelection],
        save: Callable[[], None],
    ) -> None:
        self.own = self.best = own
        self.open_variant, self.save = open_variant, save
        self.context, self.record = own.context, own.context.record
        self.metric = own.metric
        self.space = own.search.stage_space
        self.stages, self.classifiers = Avenue(), Avenue()
        self.best_score = -float("inf")

    def run(self, trials: int) -> None:
        """Adds trials, until there are so many more, the time is over or nothing is left to try."""
        pace = self.context.pace
        self.own.start_clock(trials)
        self.own.journal = self._open_journal(self.own, {})
        self.own.run_untuned()
        self._start()
        first = max(2, min(FIRST_VARIANTS, trials // 2))
        has_variants = True
        while (left := trials - pace.done) > 0 and not pace.is_over():
            is_due = len(self.stages.scores) < first or self.stages.worth > self.classifiers.worth
            if has_variants and (is_due or not self.best.list_tunable()):
                has_variants = self._try_variant()
            elif not self._run_round(min(ROUND, left) if has_variants else left, left):
                break

    def find_better(self, current: Manifest) -> tuple[ModelSelection, Output] | None:
        """Returns the best variant and its model, if that clearly beats the run's `current` one."""
        if self.best is not self.own:
            blend = self.best.choose(own_trials_only=False)
            rankings = _pair(self.own.match_model(current), self.best.match_blend(blend))
            gain, is_clear = measure_gain(*rankings, self.metric)
            variant = _describe(self.best.journal.settings)
            told = f"{variant} changes the {self.metric.title} by {gain:+.4f}"
            if is_clear:
                log.info(f"A better model: on held-out images, {told}.")
                return self.best, self.best.find_fallback(blend) or self.best.fit(blend)
            log.info(f"On held-out images, {told}, which is no gain beyond noise.")
        better = self.own.find_better(current)
        return (self.own, better) if better else None

    def _start(self) -> None:
        """Scores the run's own stages, and goes on from the best variant so far."""
        own, record = self.own, self.record
        record.variants = [variant for variant in record.variants if variant.score is not None]
        self.reference = own.match_blend(own.choose_untuned())
        self.best_score = self.own_score = self.metric.score(Ranking(self.reference))
        values = dict(flatten_keys(own.config.model_dump(mode="json")))
        own.journal.settings = settings = {key: values[key] for key in self.space if key in values}
        if all(variant.journal != own.table.key for variant in record.variants):
            self._add(Variant(settings=settings, journal=own.table.key, score=self.own_score))
        seed = own.table.seed + len(record.variants)
        self.searcher = self.context.plugins.make_searcher(own.search, list_axes(self.space), seed)
        self.stages.scores = [variant.score or 0 for variant in record.variants]
        leader = max(record.variants, key=lambda variant: variant.score or 0)
        if (leader.score or 0) > self.own_score:
            self._evaluate(leader.settings)

    def _try_variant(self) -> bool:
        """Scores the searcher's variants until one takes a new trial. Returns whether one did."""
        pace = self.context.pace
        done = pace.done
        for _ in range(MOST_REPEATS):
            name = f"variant-{time.monotonic_ns()}"
            if not isinstance(drawn := self.searcher.suggest(name), dict):
                return False
            settings = dict(flatten_keys(assemble(self.space, drawn)))
            tried = next((v for v in self.record.variants if v.settings == settings), None)
            score = (tried or self._measure(settings)).score
            result = None if score is None else {SCORE: score}
            self.searcher.on_trial_complete(name, result, error=result is None)
            if pace.done > done or pace.is_over():
                break
        return pace.done > done

    def _measure(self, settings: Values) -> Variant:
        log.info(f"Trying {_describe(settings)}.")
        started = time.monotonic()
        self._add(variant := self._evaluate(settings))
        if variant.score is not None:
            self.stages.scores.append(variant.score)
            self.stages.seconds.append(time.monotonic() - started)
        return variant

    def _evaluate(self, settings: Values) -> Variant:
        """Scores a variant's untuned model, as the run's own score plus its gain over that."""
        try:
            selection = self.open_variant(settings)
            selection.journal = self._open_journal(selection, settings)
            selection.run_untuned()
            outcomes = selection.match_blend(selection.choose_untuned())
            before, after = map(self.metric.score, _pair(self.reference, outcomes))
        except MitorayError as error:
            log.warning(f"{_describe(settings)} failed: {error}")
            journal = self._open_journal(self.own, settings)
            journal.add(self.own.classifier.kinds[0], UNTUNED, {}, str(error))
            self.context.pace.count_trial()
            return Variant(settings=settings, journal=self.own.table.key, score=None)
        score = self.own_score + after - before
        if score > self.best_score:
            log.info(f"{_describe(settings)} is the best pipeline so far: {score:.4f}.")
            self.best, self.best_score, self.classifiers = selection, score, Avenue()
        return Variant(settings=settings, journal=selection.table.key, score=score)

    def _run_round(self, each: int, left: int) -> bool:
        """Runs trials of the best variant's classifiers. Returns whether any ran."""
        selection, started = self.best, time.monotonic()
        journal = selection.journal = self._open_journal(selection, selection.journal.settings)
        known = len(journal.trials)
        kinds = selection.list_tunable()
        total = min(left, each * len(kinds))
        shares = {kind: (total + index) // len(kinds) for index, kind in enumerate(kinds)}
        selection.add_trials(shares)
        new = journal.trials[known:]
        self.classifiers.scores += [trial.score for trial in new if trial.score is not None]
        self.classifiers.seconds += [(time.monotonic() - started) / len(new) for _ in new]
        return bool(new)

    def _open_journal(self, selection: ModelSelection, settings: Values) -> Journal:
        """Opens a variant's journal, for trials with these settings and with unused numbers."""
        last_number = find_last_number(self.context.run, self.record)
        return Journal(selection.journal.folder, last_number, settings)

    def _add(self, variant: Variant) -> None:
        self.record.variants.append(variant)
        self.save()


def _pair(first: Sequence[Outcome], second: Sequence[Outcome]) -> tuple[Ranking, Ranking]:
    """Ranks the outcomes of the images that both hold out."""
    others = {outcome.sample.key: outcome for outcome in second}
    shared = [outcome for outcome in first if outcome.sample.key in others]
    if not any(outcome.positives for outcome in shared):
        raise MitorayError(
            "It holds out other images than the run does, so the two cannot be compared. Give"
            " segmenter.validation_share and finetune.scoring_share one value."
        )
    return Ranking(shared), Ranking([others[outcome.sample.key] for outcome in shared])


def _describe(settings: Values) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
