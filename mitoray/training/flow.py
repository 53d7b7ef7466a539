"""`train` and `tune`: the stages in order, each skipped when its result is already there."""

from mitoray.cluster.workers import Workers
from mitoray.data.samples import View
from mitoray.errors import UsageError
from mitoray.evaluation.report import RunStory, render_report
from mitoray.evaluation.scores import assess
from mitoray.inference.bundle import Bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.progress import log
from mitoray.storage import compute_key, write_atomically
from mitoray.training import history
from mitoray.training.config import Config
from mitoray.training.features import Extractor
from mitoray.training.history import quality_path, read_quality
from mitoray.training.plan import Plan
from mitoray.training.run import Record, Run, Tuning, config_text
from mitoray.training.selection import CURVES, Session, curves_path, pack
from mitoray.training.trials import Journal


def train_run(run: Run, plan: Plan, address: str | None, device: str | None) -> None:
    """A finished run stays as it is until the new bundle and its report are complete."""
    from mitoray.training.networks import NetworkStages  # tuning needs no torch

    classifier, search = plan.config.classifier, plan.config.search
    with Workers(address, plan.config.resources, device) as workers:
        workers.check([sample.path for sample in plan.training.samples + plan.test.samples])
        networks = NetworkStages(run, plan)
        workers.announce_device()
        with run.locked():
            history.keep_current(run)
            record = Record.of(plan)
            run.note_progress(record)
            plan = record.plan()
            extractor = Extractor(run, plan, workers)
            networks.complete(extractor)
            session = Session(run, extractor)
            record = record.model_copy(update={"study": session.study.key})
            run.note_progress(record)
            tunable = search.name != "none" and plan.folds.groups
            targets = dict.fromkeys(classifier.kinds, search.trials - 1 if tunable else 0)
            session.search(classifier, search, targets)
            bundle = before = run.bundle()
            # A bundle of this recipe is the one to be made, or a better one from `tune`.
            origin = bundle and bundle.manifest.origin
            if not (origin and (origin.recipe, origin.study) == (plan.recipe, session.study.key)):
                bundle = pack(run, extractor, session.choose(classifier, search, own=True))
            assert bundle
            report = _report(run, extractor, session.journal, bundle)
            history.install(run, bundle.manifest.model_id, record, report, "train")
            run.forget_pending()
            if before and before.manifest.model_id != bundle.manifest.model_id:
                _tell_replacement(run, plan, before, bundle)


def tune_run(run: Run, config: Config, address: str | None, device: str | None) -> None:
    classifier, search = config.classifier, config.search
    with run.locked(), Workers(address, config.resources, device) as workers:
        record, bundle = run.record(), run.bundle()
        plan = record.plan()
        if bundle is None or bundle.manifest.origin.recipe != plan.recipe:
            raise UsageError(f"{run.folder}: is not trained yet. Repeat its 'mitoray train' first.")
        if not plan.folds.groups:
            raise UsageError(f"{run.folder}: has too few images to score a trial. Add more data.")
        workers.check()
        workers.announce_device()
        history.keep_current(run)
        extractor = Extractor(run, plan, workers)
        session = Session(run, extractor)
        request = compute_key(classifier.name, search.identity)
        tuning = record.tuning
        if tuning is None or tuning.request != request:
            more = search.trials * (search.name != "none")
            done = {k: len(session.journal.finished(k, search.label)) for k in classifier.kinds}
            tuning = Tuning(request=request, targets={k: n + more for k, n in done.items()})
            run.commit(record.model_copy(update={"tuning": tuning}))
        session.search(classifier, search, {k: tuning.targets[k] for k in classifier.kinds})
        choice = session.choose(classifier, search, own=False)
        held = session.choice_of(bundle.manifest)
        scores = f"{choice.score:.4f} against its {held.score:.4f} on the same folds"
        if choice.beats(held):
            log.info(
                f"Replacing the bundle: the search reached {scores}. 'mitoray rollback' undoes it."
            )
            bundle = pack(run, extractor, choice)
        else:
            log.info(
                f"Kept the bundle: the search reached {scores}, which is no gain beyond noise."
            )
        report = _report(run, extractor, session.journal, bundle)
        record = record.model_copy(update={"study": session.study.key, "tuning": None})
        history.install(run, bundle.manifest.model_id, record, report, "tune")


def _tell_replacement(run: Run, plan: Plan, before: Bundle, after: Bundle) -> None:
    old, new = (read_quality(run, bundle.manifest, plan) for bundle in (before, after))
    comparison = ""
    if old and new:
        name = new.headlines[0]
        scores = (f"{getattr(quality, name) or 0:.3f}" for quality in (old, new))
        comparison = (
            f" On the held-out images, its {name} was {' and the new one has '.join(scores)}."
        )
    log.info(
        f"The run's earlier model, {before.manifest.model_id}, is kept.{comparison}"
        " 'mitoray rollback' returns to it."
    )


def _report(run: Run, extractor: Extractor, journal: Journal, bundle: Bundle) -> str:
    """Scores the held-out images, stores those figures, and returns the report's HTML."""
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
        config=config_text(plan.config),
        notes=plan.notes(),
    )
    return render_report(run.folder.resolve().name, manifest, assessment, story)
