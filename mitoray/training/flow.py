"""`train` and `tune`: the list of stages, run in order, and the bundle that their outputs make."""

import math
from collections.abc import Sequence
from importlib.metadata import distributions

from mitoray import __version__
from mitoray.cluster.workers import Workers
from mitoray.data.samples import Field, ImageGoneError, View, count_positives
from mitoray.device import release_freed_memory
from mitoray.errors import UsageError
from mitoray.evaluation.scores import Assessment, Prediction, assess
from mitoray.inference.bundle import Bundle, Manifest, write_bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.progress import log
from mitoray.storage import compute_key, is_remote, require_space, require_temporary_space
from mitoray.training import history
from mitoray.training.base import BaseStage
from mitoray.training.config import Config, merge_settings
from mitoray.training.features import Extracted, FeatureCache, FeaturesStage, load_table
from mitoray.training.heads import HeadStage
from mitoray.training.migration import migrate_folder
from mitoray.training.network_stages import BackboneStage, SegmenterStage
from mitoray.training.plan import Plan
from mitoray.training.run import CHECKPOINT, Record, Run, Tuning, format_config
from mitoray.training.selection import ModelSelection, SearchStage
from mitoray.training.stages import Context, Output, Stage, compute_stage_keys, estimate_disk
from mitoray.training.thresholds import ThresholdStage
from mitoray.training.trials import Journal

LIBRARIES = ("torch", "timm", "segmentation-models-pytorch", "xgboost", "onnxruntime")


def list_stages(plan: Plan) -> list[Stage]:
    """Returns a run's stages, in order. Nothing else lists them."""
    stages = [
        BaseStage(plan),
        SegmenterStage(plan),
        BackboneStage(plan),
        FeaturesStage(plan),
        ThresholdStage(plan),
        *(HeadStage(plan, head) for head in plan.config.heads),
        SearchStage(plan),
    ]
    return [stage for stage in stages if stage.is_wanted]


def train_run(run: Run, plan: Plan, address: str | None, device: str | None) -> None:
    """Trains a run. A finished one stays as it is until the new bundle and report are complete."""
    stages = list_stages(plan)
    keys = compute_stage_keys(stages)
    record = Record(**dict(plan), stage_keys=keys, recipe=compute_key(keys))
    with Workers(address, plan.config.resources, device) as workers:
        context = Context(run, record, workers)
        due = _prepare_stages(stages, context, needs_test_images=True)
        with run.lock():
            migrate_folder(run, workers)
            history.keep_current(run)
            before = run.bundle()
            earlier = run.record() if before else record
            record.predates_base = run.predates_base
            run.note_progress(record)
            _run_stages(due, context)
            if not record.journal and SearchStage.name in keys:
                record.journal = _find_journal(context)
            if before and before.manifest.origin.recipe == record.recipe:
                bundle = before  # the one to be made, or a better one from `tune`
                record.curves = earlier.curves
                record.model_notes = earlier.model_notes
            else:
                bundle = _pack(context, context.read_outputs(keys))
            _install(context, bundle, "train")
            run.forget_pending()
    if before and before.manifest.model_id != bundle.manifest.model_id:
        _report_replacement(before, earlier, context.record)


def tune_run(run: Run, config: Config, address: str | None, device: str | None) -> None:
    """Adds trials to a trained run, and replaces its bundle if they clearly beat it."""
    classifier, search = config.classifier, config.search
    with run.lock(), Workers(address, config.resources, device) as workers:
        record = run.record()
        bundle = run.bundle()
        if bundle is None or bundle.manifest.origin.recipe != record.recipe:
            raise UsageError(f"{run.folder}: is not trained yet. Repeat its 'mitoray train' first.")
        if not record.folds.groups:
            raise UsageError(
                f"{run.folder}: has too few annotated images to score a trial. Add more of them."
            )
        migrate_folder(run, workers)
        context = Context(run, record := run.record(), workers)
        stages = [stage for stage in list_stages(record) if not isinstance(stage, SearchStage)]
        _run_stages(_prepare_stages(stages, context), context)
        history.keep_current(run)
        inputs = context.read_outputs(
            name for name in record.stage_keys if name != SearchStage.name
        )
        selection = ModelSelection(inputs, context, config)
        record.journal = selection.table.key

        request = compute_key(classifier.name, search.model_dump())
        if record.tuning is None or record.tuning.request != request:
            more = 0 if search.name == "none" else search.trials
            list_finished = selection.journal.list_finished
            targets = {k: len(list_finished(k, search.label)) + more for k in classifier.kinds}
            record.tuning = Tuning(request=request, targets=targets)
            run.commit(record)
        selection.run_trials({kind: record.tuning.targets[kind] for kind in classifier.kinds})
        record.tuning = None

        if better := selection.find_better(bundle.manifest):
            bundle = _pack(context, Output.merge([inputs, better]))
        _install(context, bundle, "tune")


def _prepare_stages(
    stages: Sequence[Stage], context: Context, needs_test_images: bool = False
) -> list[Stage]:
    """Returns the stages that are still to do, after refusing whatever would stop them."""
    run, record, workers = context.run, context.record, context.workers
    due: list[Stage] = []
    for stage in stages:
        has_new_input = any(earlier.name in stage.inputs for earlier in due)
        if has_new_input or not run.is_done(stage.name, record.stage_keys[stage.name]):
            due.append(stage)
    samples = record.training.samples * bool(due) + record.test.samples * needs_test_images
    stored_bytes, tile_bytes = estimate_disk(due)
    workers.check([sample.path for sample in samples], tile_bytes)
    if tiles := run.find_tile_folder(workers.address):
        stored_bytes += tile_bytes - sum(path.stat().st_size for path in tiles.glob("*"))
    elif not workers.address:
        require_temporary_space(tile_bytes)
    if not is_remote(run.folder):
        require_space(run.folder, stored_bytes, "Or give --out a folder on another disk.")
    for stage in due:
        stage.prepare()
    workers.announce_device()
    return due


def _run_stages(stages: Sequence[Stage], context: Context) -> None:
    for stage in stages:
        folder = context.folder(stage.name)
        stage.run(context.read_outputs(stage.inputs), context).write(folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)
        release_freed_memory()


def _find_journal(context: Context) -> str:
    """Returns the journal's key, for a run whose search was done by an earlier command."""
    cache = FeatureCache(context, context.read_outputs(SearchStage.inputs))
    return load_table(cache, context.record).key


def _pack(context: Context, output: Output) -> Bundle:
    """Writes the stages' joined output as a bundle, among the run's models."""
    record = context.record
    versions = {name: found.version for name in LIBRARIES for found in distributions(name=name)}
    origin = {
        "cases": record.training.cases,
        "images": [sample.digest for sample in record.training.samples],
        "synthetic": record.synthetic,
        "recipe": record.recipe,
        "versions": {"mitoray": __version__} | versions,
    }
    own = {"positive": record.training.positive, "origin": origin}
    manifest = Manifest.model_validate(merge_settings(output.manifest, own)).share_backbones()
    record.model_notes = output.notes
    record.curves = output.curves
    record.quality = None
    return write_bundle(context.run.model_folder(manifest.model_id), manifest, output.files)


def _install(context: Context, bundle: Bundle, command: history.Command) -> None:
    """Scores the held-out images, writes the report, and makes the bundle the run's own."""
    from mitoray.evaluation.report import RunHistory, render_report

    run, record = context.run, context.record
    try:
        assessment = _assess_held_out(context, bundle)
        record.quality = assessment.evaluation.without_cells() if assessment else None
    except ImageGoneError:  # `tune` goes on without the images
        log.warning(
            "The held-out images have moved or changed, and are unscored. Run 'mitoray evaluate'."
        )
        assessment = None
    has_trials = record.journal and record.folds.groups
    told = RunHistory(
        positives=count_positives(record.training.samples),
        curves=record.curves,
        trials=Journal(run.journal_folder(record.journal)).trials if has_trials else [],
        config=format_config(record.config.model_dump(mode="json")),
        notes=record.list_notes(),
    )
    report = render_report(run.folder.resolve().name, bundle.manifest, assessment, told)
    if record.quality and not assessment and run.report_path.exists():
        report = run.report_path.read_text(encoding="utf-8")  # it has the figures that still hold
    history.install(run, bundle.manifest.model_id, record, report, command)


def _assess_held_out(context: Context, bundle: Bundle) -> Assessment | None:
    """Scores as `evaluate` does, with the first half of the path cached."""
    if not (samples := context.record.test.samples):
        return None
    pipeline = Pipeline(bundle := bundle.in_memory())
    values = bundle.manifest.model_dump(mode="json", include={"networks", "inference"})
    # The table's lower threshold serves every model of the run, even once the images have gone.
    table = context.read_outputs(["features"]).manifest.get("inference", {})
    own = values["inference"]
    own["candidate_logit"] = min(own["candidate_logit"], table.get("candidate_logit", math.inf))
    cache = FeatureCache(context, Output(manifest=values, files=bundle.contents))

    def predict(found: Extracted) -> Prediction:
        sample, cells = found.view.sample, found.cells
        if isinstance(sample, Field):
            cells = pipeline.select_candidates(cells)
        return Prediction(sample, pipeline.score(cells), found.condition, found.stain)

    predictions = cache.extract(list(map(View, samples)), "Scoring held-out images", predict)
    return assess(predictions, bundle.manifest)


def _report_replacement(before: Bundle, earlier: Record, later: Record) -> None:
    comparison = ""
    if earlier.quality and later.quality and earlier.test.identity == later.test.identity:
        name = later.quality.headlines[0]
        old, new = (getattr(record.quality, name) or 0 for record in (earlier, later))
        comparison = f" On the held-out images, {name} went from {old:.3f} to {new:.3f}."
    log.info(
        f"The run's earlier model, {before.manifest.model_id}, is kept.{comparison}"
        " 'mitoray rollback' returns to it."
    )
