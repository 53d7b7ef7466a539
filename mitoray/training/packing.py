"""From the stages' output to the run's bundle, its held-out figures and its report."""

import math
from collections.abc import Sequence
from importlib.metadata import distributions

from mitoray import __version__
from mitoray.data.samples import Field, ImageGoneError, Sample, View
from mitoray.evaluation.methods import summarise_data
from mitoray.evaluation.scores import Assessment, Prediction, assess
from mitoray.inference.bundle import Bundle, Manifest, write_bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.progress import log
from mitoray.training import history
from mitoray.training.config import merge_settings
from mitoray.training.features import Extracted, FeatureCache
from mitoray.training.plan import NO_FIGURE
from mitoray.training.run import Record, format_config
from mitoray.training.stages import Context, Output

LIBRARIES = ("torch", "timm", "segmentation-models-pytorch", "xgboost", "onnxruntime")


def make_manifest(context: Context, output: Output) -> Manifest:
    record = context.record
    versions = {name: found.version for name in LIBRARIES for found in distributions(name=name)}
    origin = {
        "cases": record.training.cases,
        "images": [sample.digest for sample in record.training.samples],
        "training": summarise_data(record.training, record.folds).model_dump(),
        "synthetic": record.synthetic,
        "recipe": record.recipe,
        "versions": {"mitoray": __version__} | versions,
    }
    own = {"positive": record.training.positive, "origin": origin}
    return Manifest.model_validate(merge_settings(output.manifest, own)).share_backbones()


def pack(context: Context, output: Output) -> Bundle:
    """Writes the stages' joined output as a bundle, among the run's models."""
    record, manifest = context.record, make_manifest(context, output)
    record.model_notes = output.notes
    record.curves = output.curves
    record.quality = None
    return write_bundle(context.run.model_folder(manifest.model_id), manifest, output.files)


def install(context: Context, bundle: Bundle, command: history.Command) -> None:
    """Scores the held-out images, writes the report, and makes the bundle the run's own."""
    from mitoray.evaluation.report import RunHistory, render_report

    run, record = context.run, context.record
    try:
        samples = record.test.samples
        assessment = assess_samples(context, bundle, samples) if samples else None
        record.quality = assessment.evaluation.without_cells() if assessment else None
    except ImageGoneError:  # `tune` goes on without the images
        log.warning(
            "The held-out images have moved or changed, and are unscored. Run 'mitoray evaluate'."
        )
        assessment = None
    told = RunHistory(
        curves=record.curves,
        trials=history.read_trials(run, record) if record.folds.groups else [],
        metric=record.search_metric.title,
        config=format_config(record.config.model_dump(mode="json")),
        notes=[note for note in record.list_notes() if note != NO_FIGURE],
    )
    report = render_report(run.folder.resolve().name, bundle.manifest, assessment, told)
    if record.quality and not assessment and run.report_path.exists():
        report = run.report_path.read_text(encoding="utf-8")  # it has the figures that still hold
    history.install(run, bundle.manifest.model_id, record, report, command)


def assess_samples(context: Context, bundle: Bundle, samples: Sequence[Sample]) -> Assessment:
    """Scores as `evaluate` does, with the first half of the path cached."""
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


def report_replacement(before: Bundle, earlier: Record, later: Record) -> None:
    comparison = ""
    if earlier.quality and later.quality and earlier.test.identity == later.test.identity:
        name = later.quality.headlines[0]
        old, new = (getattr(record.quality, name) or 0 for record in (earlier, later))
        comparison = f" On the held-out images, {name} went from {old:.3f} to {new:.3f}."
    log.info(
        f"The run's earlier model, {before.manifest.model_id}, is kept.{comparison}"
        " 'mitoray rollback' returns to it."
    )
