"""`train` and `tune`: the list of stages, run in order, and the search over them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mitoray.cluster.workers import Workers
from mitoray.device import release_freed_memory
from mitoray.errors import UsageError
from mitoray.inference.bundle import Manifest
from mitoray.progress import log
from mitoray.storage import compute_key, is_remote, require_space, require_temporary_space
from mitoray.training import history
from mitoray.training.base import BaseStage
from mitoray.training.config import NO_SEARCH, Config, Values
from mitoray.training.features import NETWORK_STAGES, FeatureCache, FeaturesStage, load_table
from mitoray.training.heads import HeadStage
from mitoray.training.migration import migrate_folder
from mitoray.training.network_stages import BackboneStage, SegmenterStage
from mitoray.training.packing import install, make_manifest, pack, report_replacement
from mitoray.training.plan import Plan, vary_plan
from mitoray.training.plugins import Plugins
from mitoray.training.run import CHECKPOINT, Record, Run, Tuning, Variant
from mitoray.training.selection import ModelSelection, SearchStage
from mitoray.training.stages import Context, Output, Stage, compute_stage_keys, estimate_disk
from mitoray.training.thresholds import ThresholdStage
from mitoray.training.variants import PipelineSearch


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


def _make_record(plan: Plan) -> Record:
    keys = compute_stage_keys(list_stages(plan))
    metric = plan.config.search.choose_metric(bool(plan.training.fields))
    return Record(**dict(plan), stage_keys=keys, recipe=compute_key(keys), metric=metric)


def train_run(
    run: Run, plan: Plan, address: str | None, device: str | None, plugins: Plugins
) -> None:
    """Trains a run. A finished one stays as it is until the new bundle and report are complete."""
    record = _make_record(plan)
    plugins.check(plan.config.search, run.folder)
    with Workers(address, plan.config.resources, device) as workers:
        context = Context(run, record, workers, plugins)
        context.pace.planned = _count_planned(plan)
        due = _prepare_stages(list_stages(plan), context, needs_test_images=True)
        workers.announce_device()
        with run.lock():
            migrate_folder(run, workers)
            history.keep_current(run)
            before = run.bundle()
            earlier = run.record() if before else record
            record.predates_base = run.predates_base
            record.variants = _recall_variants(run, record)
            run.note_progress(record)
            with _work_in_turn(context):
                _run_stages(due, context)
                if not record.journal and SearchStage.name in record.stage_keys:
                    record.journal = _find_journal(context)
                if before and (kept := _carry_on(earlier, record, before.manifest)):
                    context, bundle = context.with_record(kept), before
                else:
                    context, output = _complete_search(context)
                    bundle = pack(context, output)
                install(context, bundle, "train")
                run.forget_pending()
    if before and before.manifest.model_id != bundle.manifest.model_id:
        report_replacement(before, earlier, context.record)


def _count_planned(plan: Plan) -> int | None:
    search = plan.config.search
    each = search.trials if plan.is_searched_by(search) else 1
    return None if search.minutes else each * len(plan.config.classifier.kinds)


def _recall_variants(run: Run, record: Record) -> list[Variant]:
    """Returns the variants that an interrupted training with the same recipe has tried."""
    earlier = run.read_pending() or (run.record() if run.record_path.exists() else None)
    return earlier.variants if earlier and earlier.recipe == record.recipe else []


def _carry_on(earlier: Record, asked: Record, model: Manifest) -> Record | None:
    """Returns the record of the run's model, if that is the one asked for, or better."""
    made_by = model.origin.recipe
    if made_by == asked.recipe:
        kept = ["curves", "model_notes"]
        kept += ["journal", "metric", "variants"] * (earlier.recipe == asked.recipe)
        return asked.model_copy(update={name: getattr(earlier, name) for name in kept})
    if (made_by, asked.recipe) != (earlier.recipe, earlier.varied_from):
        return None
    outside = {name: getattr(asked.config, name) for name in ("data", "test", "resources")}
    config = earlier.config.model_copy(update=outside)
    return earlier.model_copy(
        update={"config": config, "training": asked.training, "test": asked.test}
    )


@contextmanager
def _work_in_turn(context: Context) -> Iterator[None]:
    with context.pace.announce():
        context.workers.take_turn()
        context.pace.start_work()
        yield


def _complete_search(context: Context) -> tuple[Context, Output]:
    """Returns the finished stages' model, or that of a clearly better variant of them."""
    record, config = context.record, context.record.config
    output = context.read_outputs(record.stage_keys)
    if not (_varies_stages(config) and record.folds.groups):
        return context, output
    search = _open_pipeline_search(context, config, partial(context.run.note_progress, record))
    known = len(history.read_trials(context.run, record))
    search.run(config.search.trials * len(config.classifier.kinds) - known)
    better = search.find_better(make_manifest(context, output))
    return _adopt(context, *better) if better else (context, output)


def tune_run(
    run: Run, config: Config, address: str | None, device: str | None, plugins: Plugins
) -> None:
    """Adds trials to a trained run, and replaces its bundle if they clearly beat it."""
    plugins.check(config.search, run.folder)
    with run.lock(), Workers(address, config.resources, device) as workers:
        record = run.record()
        bundle = run.bundle()
        if bundle is None or bundle.manifest.origin.recipe != record.recipe:
            raise UsageError(f"{run.folder}: is not trained yet. Repeat its 'mitoray train' first.")
        if not record.folds.groups:
            raise UsageError(
                f"{run.folder}: has too few annotated images to score a trial. Add more of them."
            )
        metric = config.search.choose_metric(bool(record.training.fields))
        migrate_folder(run, workers)
        context = Context(run, record := run.record(), workers, plugins)
        due = _prepare_stages(_list_earlier_stages(record), context)
        workers.announce_device()
        with _work_in_turn(context):
            _run_stages(due, context)
            if config.search.name != NO_SEARCH:
                workers.launch()
            history.keep_current(run)
            if metric != record.search_metric:
                record.metric, record.variants = metric, []
            if better := _search_on(context, config, bundle.manifest):
                context, output = _adopt(context, *better)
                bundle = pack(context, output)
                log.info("Replacing the bundle. 'mitoray rollback' undoes it.")
            install(context, bundle, "tune")


def _search_on(
    context: Context, config: Config, current: Manifest
) -> tuple[ModelSelection, Output] | None:
    """Runs the trials that a `tune` asks for, or the rest of them. Returns any better model."""
    record, search, kinds = context.record, config.search, config.classifier.kinds
    more = 0 if search.name == NO_SEARCH else search.trials

    def resume(targets: dict[str, int]) -> dict[str, int]:
        request = compute_key(config.classifier.name, search.model_dump())
        if record.tuning is None or record.tuning.request != request:
            record.tuning = Tuning(request=request, targets=targets)
            context.run.commit(record)
        return record.tuning.targets

    if _varies_stages(config):
        pipelines = _open_pipeline_search(context, config, partial(context.run.commit, record))
        known = len(history.read_trials(context.run, record))
        pipelines.run(resume({"all": known + more * len(kinds)})["all"] - known)
        record.tuning = None
        return pipelines.find_better(current)
    selection = _open_selection(context, config)
    selection.journal.last_number = history.find_last_number(context.run, record)
    targets = resume({kind: selection.count_own_trials(kind) + more for kind in kinds})
    selection.run_trials({kind: targets[kind] for kind in kinds})
    record.tuning = None
    better = selection.find_better(current)
    return (selection, better) if better else None


def _varies_stages(config: Config) -> bool:
    return config.search.name != NO_SEARCH and bool(config.search.stage_space)


def _list_earlier_stages(plan: Plan) -> list[Stage]:
    return [stage for stage in list_stages(plan) if not isinstance(stage, SearchStage)]


def _open_selection(context: Context, config: Config) -> ModelSelection:
    """Opens the table of the context's stages, and makes its journal the record's."""
    earlier = (name for name in context.record.stage_keys if name != SearchStage.name)
    selection = ModelSelection(context.read_outputs(earlier), context, config)
    context.record.journal = selection.table.key
    return selection


def _open_pipeline_search(
    context: Context, config: Config, save: Callable[[], None]
) -> PipelineSearch:
    def open_variant(settings: Values) -> ModelSelection:
        own = context.with_record(_make_record(vary_plan(context.record, config, settings)))
        _run_stages(_prepare_stages(_list_earlier_stages(own.record), own), own)
        return _open_selection(own, own.record.config)

    return PipelineSearch(_open_selection(context, config), open_variant, save)


def _adopt(context: Context, selection: ModelSelection, model: Output) -> tuple[Context, Output]:
    """Makes a selection's stages the run's own. Returns their context, and their whole model."""
    own, record = context.record, selection.context.record
    if record is not own:
        kept = {name: getattr(own.config, name) for name in ("search", "resources")}
        update = {name: getattr(own, name) for name in ("variants", "predates_base")}
        update["varied_from"] = own.varied_from or own.recipe
        record = record.model_copy(
            update=update | {"config": record.config.model_copy(update=kept)}
        )
    return context.with_record(record), Output.merge([selection.inputs, model])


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
    return due


def _run_stages(stages: Sequence[Stage], context: Context) -> None:
    needs_ray = any(stage.needs_ray for stage in stages)
    for stage in stages:
        if needs_ray and stage.name not in NETWORK_STAGES:  # whose training needs the memory
            context.workers.launch()
        folder = context.folder(stage.name)
        stage.run(context.read_outputs(stage.inputs), context).write(folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)
        release_freed_memory()


def _find_journal(context: Context) -> str:
    """Returns the journal's key, for a run whose search was done by an earlier command."""
    cache = FeatureCache(context, context.read_outputs(SearchStage.inputs))
    return load_table(cache, context.record, context.record.metric).key
