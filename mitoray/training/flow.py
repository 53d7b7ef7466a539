"""`train` and `tune`: the stages in order, each skipped when its result is already there."""

from mitoray.cluster.workers import Workers
from mitoray.common.errors import UsageError
from mitoray.common.files import key_of, write_atomically
from mitoray.common.progress import notice
from mitoray.data.views import View
from mitoray.evaluation.assessment import assess
from mitoray.evaluation.report import RunStory, render_report
from mitoray.pipeline.bundle import Bundle
from mitoray.pipeline.pipeline import Pipeline
from mitoray.training.config import Config
from mitoray.training.extraction import Extractor
from mitoray.training.journal import Journal
from mitoray.training.packing import CURVES, curves_path, pack
from mitoray.training.plan import Plan
from mitoray.training.run import Run, Tuning
from mitoray.training.session import Session
from mitoray.training.status import quality_path


def train_run(run: Run, plan: Plan, address: str | None) -> None:
    from mitoray.training.network_stages import NetworkStages  # tuning needs no torch

    classifier, search = plan.config.classifier, plan.config.search
    with Workers(address, plan.config.resources) as workers:
        workers.check([sample.path for sample in plan.training.samples + plan.test.samples])
        networks = NetworkStages(run, plan)
        with run.locked():
            plan = run.begin(plan)
            extractor = Extractor(run, plan, workers)
            networks.complete(extractor)
            session = Session(run, extractor)
            tunable = search.name != "none" and plan.folds.groups
            targets = dict.fromkeys(classifier.kinds, search.trials - 1 if tunable else 0)
            session.search(classifier, search, targets)
            bundle = run.bundle()
            # A bundle of this recipe is the one to be made, or a better one from `tune`.
            origin = bundle and bundle.manifest.origin
            if not (origin and (origin.recipe, origin.study) == (plan.recipe, session.study.key)):
                bundle = pack(run, extractor, session.choose(classifier, search, own=True))
            assert bundle
            _report(run, extractor, session.journal, bundle)


def tune_run(run: Run, config: Config, address: str | None) -> None:
    classifier, search = config.classifier, config.search
    with run.locked(), Workers(address, config.resources) as workers:
        record, bundle = run.record(), run.bundle()
        plan = record.plan()
        if bundle is None or bundle.manifest.origin.recipe != plan.recipe:
            raise UsageError(f"{run.folder}: is not trained yet. Repeat its 'mitoray train' first.")
        if not plan.folds.groups:
            raise UsageError(f"{run.folder}: has too few images to score a trial. Add more data.")
        workers.check()
        extractor = Extractor(run, plan, workers)
        session = Session(run, extractor)
        request = key_of(classifier.name, search.identity)
        tuning = record.tuning
        if tuning is None or tuning.request != request:
            more = search.trials * (search.name != "none")
            done = {k: len(session.journal.finished(k, search.label)) for k in classifier.kinds}
            tuning = Tuning(request=request, targets={k: n + more for k, n in done.items()})
            run.update(tuning=tuning)
        session.search(classifier, search, {k: tuning.targets[k] for k in classifier.kinds})
        choice = session.choose(classifier, search, own=False)
        before = session.score_of(bundle.manifest)
        if choice.score > before:
            bundle = pack(run, extractor, choice)
            notice(
                f"Replaced the bundle: {choice.score:.4f} against {before:.4f} on the same folds."
            )
        else:
            notice(f"Kept the bundle: {before:.4f} against {choice.score:.4f} on the same folds.")
        _report(run, extractor, session.journal, bundle)
        run.update(tuning=None)


def _report(run: Run, extractor: Extractor, journal: Journal, bundle: Bundle) -> None:
    plan, manifest, assessment = extractor.plan, bundle.manifest, None
    if plan.test.samples:
        pipeline, views = Pipeline(bundle), [View(sample) for sample in plan.test.samples]
        answers = []
        for sample, found, features, verdicts in extractor.features(
            views, "Scoring held-out images"
        ):
            look = None if sample.is_patch else extractor.looks.get(sample.digest)
            kept = (found.logits > pipeline.cut(look)) | sample.is_patch
            chances = pipeline.score(features, found.logits, verdicts)[kept]
            answers.append((sample, found[kept], pipeline.allowing(chances, look)))
        assessment = assess(answers, manifest)
        path = quality_path(run, manifest, plan)
        write_atomically(path, assessment.evaluation.model_dump_json(indent=1))
    story = RunStory(
        mitoses=plan.training.mitoses,
        curves=CURVES.validate_json(curves_path(run, manifest).read_bytes()),
        trials=journal.trials if plan.folds.groups else [],
        config=(run.folder / "config.yaml").read_text(encoding="utf-8"),
        notes=plan.notes(),
    )
    page = render_report(run.folder.resolve().name, manifest, assessment, story)
    write_atomically(run.report_path, page)
