"""`evaluate` and `compare`."""

import os
from dataclasses import replace
from pathlib import Path

from mitoray.data.discovery import read_folders
from mitoray.data.samples import Dataset
from mitoray.device import announce_device, choose_device
from mitoray.errors import UsageError
from mitoray.evaluation.comparison import Comparison, compare_assessments
from mitoray.evaluation.groups import add_group_scores, assign_groups
from mitoray.evaluation.scores import (
    Evaluation,
    assess,
    check_comparable,
    predict,
)
from mitoray.inference.bundle import (
    Bundle,
    locate_model,
    open_bundle,
)
from mitoray.inference.head_models import find_model_of
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.results import check_threshold
from mitoray.storage import (
    Paths,
    as_path,
    as_paths,
    compute_key,
    is_remote,
    reach_path,
    write_atomically,
)


def evaluate(
    model: str | Path,
    data: Paths,
    *,
    mpp: float | None = None,
    by: str | None = None,
    threshold: float | None = None,
    report: str | Path | None = None,
    device: str | None = None,
) -> Evaluation:
    """Scores a model, or its head of the data's positive class, and writes a report.

    Args:
        model: "pretrained", a bundle or a run folder.
        data: Folders of annotated fields, or of class folders of patches.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        by: A column of each folder's cases.csv. Each of its values gets scores, in `groups`.
        threshold: The probability from which a cell counts. By default, the model's own.
        report: An HTML file. By default, under `evaluations/` in the run or the working directory.
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The data cannot be read, or asks another question than the model answers.
    """
    from mitoray.evaluation.report import render_report

    if report:
        _check_report_path(reach_path(report))
    bundle, place = open_bundle(model), locate_model(model)
    device = choose_device(device)
    dataset = _read_scored(data, mpp)
    pipeline = _open_for(dataset, bundle, threshold, device)
    manifest = pipeline.manifest
    groups = assign_groups(dataset.samples, as_paths(data), by) if by else {}
    announce_device(pipeline.device)
    assessment = assess(predict(pipeline, dataset.samples), manifest)
    if by:
        assessment = add_group_scores(assessment, by, groups)
    names = [path.resolve().name for path in as_paths(data)]
    in_run = bundle.folder != place and (is_remote(place) or os.access(place, os.W_OK))
    name = f"{names[0]}-{compute_key(manifest.model_id, dataset.identity, *groups.values())[:8]}"
    report = report or (place if in_run else Path()) / "evaluations" / name / "report.html"
    title = f"{place.resolve().name} on {', '.join(names)}"
    write_atomically(as_path(report), render_report(title, manifest, assessment))
    evaluation = assessment.evaluation.model_copy(update={"report": str(report)})
    if in_run:
        from mitoray.training.evaluations import add_evaluation
        from mitoray.training.run import Run

        if (run := Run(place)).record_path.exists():
            add_evaluation(run, name, bundle.manifest.model_id, ", ".join(names), evaluation)
    return evaluation


def compare(
    first: str | Path,
    second: str | Path,
    data: Paths,
    *,
    mpp: float | None = None,
    device: str | None = None,
) -> Comparison:
    """Scores two models on the same data, with paired intervals and the cells that differ.

    Args:
        first: "pretrained", a bundle or a run folder.
        second: Another such model. Differences are its figures less the first's.
        data: Folders of annotated fields, or of class folders of patches.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The data cannot be read, or asks another question than a model answers.
    """
    bundles, device = (open_bundle(first), open_bundle(second)), choose_device(device)
    dataset = _read_scored(data, mpp)
    pipelines = [_open_for(dataset, bundle, None, device) for bundle in bundles]
    announce_device(device)
    return compare_assessments(
        *(assess(predict(p, dataset.samples), p.manifest) for p in pipelines)
    )


def _read_scored(data: Paths, mpp: float | None) -> Dataset:
    """Reads data. Of a review that has complete areas, its single cells are left out."""
    dataset = read_folders(data, mpp, decode=False)
    is_review = all(patch.is_lone for patch in dataset.patches)
    return dataset.with_samples(dataset.scored) if is_review else dataset


def _open_for(data: Dataset, bundle: Bundle, threshold: float | None, device: str) -> Pipeline:
    """Opens the model, or that head of it, which answers the data's question."""
    check_threshold(threshold)
    bundle = find_model_of(bundle, data.positive) or bundle
    if threshold is not None:
        manifest = bundle.manifest.model_copy(update={"threshold": threshold})
        bundle = replace(bundle, manifest=manifest)
    manifest = bundle.manifest
    check_comparable(data, manifest.positive, detects=manifest.networks.segmenter is not None)
    return Pipeline(bundle, device).open()


def _check_report_path(path: Path) -> None:
    from mitoray.evaluation.report import is_report

    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path}: the report is a web page. Give a name that ends in .html.")
    if path.exists() and not is_report(path.read_bytes()):
        raise UsageError(
            f"{path}: is there already, and is no report of mitoray's. Give a new name."
        )
