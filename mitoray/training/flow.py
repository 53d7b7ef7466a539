"""`train` and `tune`: the stages in order, each skipped when its result is already there."""

from collections.abc import Mapping

from mitoray.classifiers.settings import ClassifierSettings, Kind
from mitoray.cluster.embedded import embedded_ray
from mitoray.common.device import best_device, cpu_count
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.files import key_of, write_atomically
from mitoray.common.progress import bar, notice
from mitoray.data.views import View
from mitoray.evaluation.assessment import assess
from mitoray.evaluation.report import RunStory, render_report
from mitoray.pipeline.bundle import Bundle
from mitoray.pipeline.pipeline import Pipeline
from mitoray.search.settings import SearchSettings
from mitoray.search.trials import UNTUNED
from mitoray.training.extraction import Extractor
from mitoray.training.journal import Journal
from mitoray.training.objective import Objective
from mitoray.training.packing import CURVES, curves_path, pack
from mitoray.training.plan import Plan
from mitoray.training.run import Run, Tuning
from mitoray.training.selection import Choice, choose, winner
from mitoray.training.status import quality_path
from mitoray.training.study import Study, build_study


def train_run(run: Run, plan: Plan) -> None:
    from mitoray.training.network_stages import NetworkStages  # tuning needs no torch

    networks = NetworkStages(run, plan)
    with run.locked():
        run.begin(plan)
        extractor = Extractor(run, plan)
        networks.complete(extractor)
        session = _Session(run, extractor)
        classifier, search = plan.config.classifier, plan.config.search
        tunable = search.name != "none" and plan.folds.groups
        targets = dict.fromkeys(classifier.kinds, search.trials - 1 if tunable else 0)
        session.search(classifier, search, targets)
        bundle = run.bundle()
        # A bundle of this recipe is the one to be made, or a better one from `tune`.
        origin = bundle and bundle.manifest.origin
        if not (origin and (origin.recipe, origin.study) == (plan.recipe, session.study.key)):
            choice = session.choose(classifier, search.label, search.trials - 1)
            bundle = pack(run, extractor, session.study, choice)
        assert bundle
        session.report(bundle)


def tune_run(run: Run, classifier: ClassifierSettings, search: SearchSettings) -> None:
    with run.locked():
        record, bundle = run.record(), run.bundle()
        plan = record.plan()
        if bundle is None or bundle.manifest.origin.recipe != plan.recipe:
            raise UsageError(f"{run.folder}: is not trained yet. Repeat its 'mitoray train' first.")
        if not plan.folds.groups:
            raise UsageError(f"{run.folder}: has too few images to score a trial. Add more data.")
        session = _Session(run, Extractor(run, plan))
        request = key_of(classifier.name, search.model_dump())
        tuning = record.tuning
        if tuning is None or tuning.request != request:
            more = search.trials * (search.name != "none")
            done = {k: len(session.journal.finished(k, search.label)) for k in classifier.kinds}
            tuning = Tuning(request=request, targets={k: n + more for k, n in done.items()})
            run.update(tuning=tuning)
        session.search(classifier, search, {k: tuning.targets[k] for k in classifier.kinds})
        choice = session.choose(classifier)
        before = bundle.manifest.origin.search_score or 0
        if choice.score > before:
            bundle = pack(run, session.extractor, session.study, choice)
            notice(
                f"Replaced the bundle: {choice.score:.4f} against {before:.4f} on the same folds."
            )
        else:
            notice(f"Kept the bundle: {before:.4f} against {choice.score:.4f} on the same folds.")
        session.report(bundle)
        run.update(tuning=None)


class _Session:
    """A run's features and journal, in memory."""

    def __init__(self, run: Run, extractor: Extractor) -> None:
        self.run, self.extractor, self.plan = run, extractor, extractor.plan
        self.study = self._read_study()
        self.journal = Journal(run.stage("search", self.study.key))
        run.update(study=self.study.key)

    def _read_study(self) -> Study:
        config, extractor = self.plan.config, self.extractor
        copies = range(1 + config.classifier.copies)
        views = [
            View(sample, copy, config.seed) for sample in self.plan.examples for copy in copies
        ]
        networks = [
            stored.identity for stored in (extractor.segmenter, extractor.backbone) if stored
        ]
        sources = networks, extractor.cut
        rows = [(v.sample, *extractor.features(v)) for v in bar("Features", items=views)]
        return build_study(rows, self.plan, sources)

    def search(
        self, classifier: ClassifierSettings, search: SearchSettings, targets: Mapping[Kind, int]
    ) -> None:
        """Brings each classifier to the untuned trial plus its target of this searcher's."""
        missing = {}
        for kind, target in targets.items():
            untuned = classifier.untuned(kind)
            lacks_untuned = self.journal.find(kind, untuned) is None
            if (count := target - len(self.journal.finished(kind, search.label))) > 0:
                missing[kind] = count + lacks_untuned
            elif lacks_untuned:
                steps = Objective(self.study, kind, best_device(), cpu_count()).trial(untuned)
                *_, end = bar(f"Scoring {kind}", len(self.study.folds), steps)
                self.journal.add(kind, UNTUNED, untuned, end)
        if missing:
            before = len(self.journal.trials)
            with embedded_ray():
                from mitoray.training.tuner import run_trials

                for kind, count in missing.items():
                    run_trials(
                        self.study, self.journal, kind, classifier.untuned(kind), search, count
                    )
            if errors := [trial.error for trial in self.journal.trials[before:] if trial.error]:
                notice(f"{len(errors)} trials failed, the last with: {errors[-1]}")

    def choose(
        self, classifier: ClassifierSettings, searcher: str | None = None, most: int | None = None
    ) -> Choice:
        """Among the first `most` trials of one searcher, or among all."""
        members = []
        for kind in classifier.kinds:
            untuned = self.journal.find(kind, classifier.untuned(kind))
            if untuned is None:
                raise MitorayError(
                    f"The untuned {kind} trial failed, as {self.journal.folder} records."
                    f" Check classifier.{kind} in the configuration, and repeat the command."
                )
            members.append(winner(untuned, self.journal.finished(kind, searcher)[:most]))
        return choose(self.study, self.journal, members)

    def report(self, bundle: Bundle) -> None:
        manifest, assessment = bundle.manifest, None
        if self.plan.test.samples:
            pipeline, answers = Pipeline(bundle), []
            for sample in bar("Scoring held-out images", items=self.plan.test.samples):
                found, features = self.extractor.features(View(sample))
                answers.append((sample, found, pipeline.score(features, found.logits)))
            assessment = assess(answers, manifest)
            path = quality_path(self.run, manifest, self.plan)
            write_atomically(path, assessment.evaluation.model_dump_json(indent=1))
        story = RunStory(
            mitoses=self.plan.training.mitoses,
            curves=CURVES.validate_json(curves_path(self.run, manifest).read_bytes()),
            trials=self.journal.trials if self.plan.folds.groups else [],
            config=(self.run.folder / "config.yaml").read_text(encoding="utf-8"),
            notes=self.plan.notes(),
        )
        page = render_report(self.run.folder.resolve().name, manifest, assessment, story)
        write_atomically(self.run.report_path, page)
