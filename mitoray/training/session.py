"""A run's features and journal in memory: searching them, and choosing a model from them."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from mitoray.classifiers.settings import ClassifierSettings, Kind, Parameters
from mitoray.cluster.workers import Workers
from mitoray.common.errors import MitorayError
from mitoray.common.progress import notice
from mitoray.data.views import View
from mitoray.pipeline.manifest import Manifest
from mitoray.search.settings import SearchSettings
from mitoray.search.trials import UNTUNED, Trial
from mitoray.training.extraction import Extractor
from mitoray.training.journal import Journal
from mitoray.training.objective import Objective
from mitoray.training.run import Run
from mitoray.training.selection import LINEAR, Choice, Part, best_few, blend
from mitoray.training.space import trial_space, untuned
from mitoray.training.study import Study, build_study

IN_FLIGHT_SHARE = 0.25
"""A swarm learns from finished trials, so no more than this share of them run at once."""


def read_study(extractor: Extractor) -> Study:
    plan, config = extractor.plan, extractor.plan.config
    copies = range(1 + config.classifier.copies)
    views = [View(sample, copy, config.seed) for sample in plan.examples for copy in copies]
    stages = extractor.segmenter, extractor.referee, extractor.backbone
    networks = [stored.identity for stored in stages if stored]
    sources = networks, extractor.cut
    return build_study(extractor.features(views), plan, sources, extractor.backbone.notes)


def search_on_ray(
    workers: Workers,
    study: Study,
    journal: Journal,
    kind: Kind,
    first: Parameters,
    search: SearchSettings,
    count: int,
) -> None:
    placement = workers.place(count, max(2, int(IN_FLIGHT_SHARE * count)))
    from mitoray.training.ledger import Ledger
    from mitoray.training.tuner import run_trials

    space = trial_space(kind, study.layout, search.fixed)
    ledger = Ledger(journal, kind, first, space, search, study.seed)
    run_trials(Objective(study, workers.device), ledger, count, placement)


class Session:
    def __init__(self, run: Run, extractor: Extractor) -> None:
        self.workers, self.study = extractor.workers, read_study(extractor)
        self.journal = Journal(run.stage("search", self.study.key))

    def search(
        self, classifier: ClassifierSettings, search: SearchSettings, targets: Mapping[Kind, int]
    ) -> None:
        """Brings each classifier to the untuned trial plus its target of this searcher's."""
        before = len(self.journal.trials)
        for kind, target in targets.items():
            first = untuned(classifier, kind)
            lacks_first = self.journal.find(kind, first) is None
            missing = target - len(self.journal.finished(kind, search.label))
            if missing > 0 and trial_space(kind, self.study.layout, search.fixed):
                count = missing + lacks_first
                search_on_ray(self.workers, self.study, self.journal, kind, first, search, count)
            elif lacks_first:
                trial = partial(Objective(self.study, self.workers.device).trial, kind, first)
                self.journal.add(kind, UNTUNED, first, self.workers.call(f"Scoring {kind}", trial))
        if errors := [trial.error for trial in self.journal.trials[before:] if trial.error]:
            notice(f"{len(errors)} trials failed, the last with: {errors[-1]}")

    def choose(self, classifier: ClassifierSettings, search: SearchSettings, own: bool) -> Choice:
        """From all the trials, or from those that `search` alone calls for."""
        firsts, groups, searched = [], [], False
        for kind in classifier.kinds:
            first = self.journal.find(kind, untuned(classifier, kind))
            if first is None:
                raise MitorayError(
                    f"The untuned {kind} trial failed, as {self.journal.folder} records."
                    f" Check classifier.{kind} in the configuration, and repeat the command."
                )
            rivals = [
                trial
                for trial in self.journal.finished(kind, search.label if own else None)
                if trial is not first
                and all(trial.parameters.get(k) == first.parameters.get(k) for k in search.fixed)
            ][: search.trials - 1 if own else None]
            searched |= bool(rivals)
            firsts.append(self._part(first))
            groups.append([self._part(t) for t in best_few([first, *rivals], search.averaged)])
        plain = Choice(self.study, firsts, self.study.segmenter_weight)
        if not searched:
            return plain
        linear = None if "linear_share" in search.fixed else self._linear_logits
        # Beside a referee, held-out cases and other labs did best with the weight left alone.
        free_weight = "segmenter_weight" not in search.fixed and self.study.verdicts is None
        tuned = blend(self.study, groups, linear, free_weight)
        return tuned if tuned.score > plain.score else plain

    def choice_of(self, manifest: Manifest) -> Choice:
        """Returns the choice that a bundle of this run was packed from."""
        parts = []
        for member in manifest.members:
            if member.kind == "linear":
                logits = self._linear_logits
            elif trial := self.journal.find(member.kind, member.parameters):
                logits = self.journal.logits(trial)
            else:
                score = partial(Objective(self.study, self.workers.device).trial, member.kind)
                logits = self.workers.call(
                    "Scoring the bundle", partial(score, member.parameters)
                ).logits
            parts.append(Part(member.kind, member.parameters, logits, member.share))
        return Choice(self.study, parts, manifest.segmenter.weight if manifest.segmenter else 0)

    @cached_property
    def _linear_logits(self) -> np.ndarray:
        trial = partial(Objective(self.study).trial, "linear", LINEAR)
        return self.workers.call("Scoring a linear model", trial).logits

    def _part(self, trial: Trial) -> Part:
        return Part(trial.classifier, trial.parameters, self.journal.logits(trial))
