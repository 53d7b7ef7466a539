"""`evaluate`."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from mitoray.api.inspection import read_data
from mitoray.data.samples import Sample
from mitoray.device import announce_device, map_in_threads, split_chunks
from mitoray.errors import UsageError
from mitoray.evaluation.report import is_report, render_report
from mitoray.evaluation.scores import Answer, Evaluation, assess, check_comparable
from mitoray.inference.pipeline import PATCHES_AT_ONCE, Pipeline, load
from mitoray.io.images import Raster
from mitoray.progress import show_progress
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
    report: str | Path | None = None,
    device: str | None = None,
) -> Evaluation:
    """Scores `model` at its stored threshold, and writes a report.

    By default the report goes under `evaluations/`: in the run, if `model` is one that can be
    written to, and otherwise in the working directory.
    """
    if report:
        _check_report_path(reach_path(report))
    pipeline, place = load(model, device), as_path(model)
    manifest, dataset = pipeline.manifest, read_data(data, mpp, decode=False)
    check_comparable(dataset, manifest.positive, detects=manifest.segmenter is not None)
    announce_device(pipeline.device)
    assessment = assess(answers(pipeline, dataset.samples), manifest)
    names = [path.resolve().name for path in as_paths(data)]
    if report is None:
        in_run = pipeline.bundle.folder != place and (is_remote(place) or os.access(place, os.W_OK))
        key = compute_key(manifest.model_id, dataset.identity)
        home = place if in_run else Path()
        report = home / "evaluations" / f"{names[0]}-{key[:8]}" / "report.html"
    title = f"{place.resolve().name} on {', '.join(names)}"
    write_atomically(as_path(report), render_report(title, manifest, assessment))
    return assessment.evaluation.model_copy(update={"report": str(report)})


def _check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path}: the report is a web page. Give a name that ends in .html.")
    if path.exists() and not is_report(path.read_bytes()):
        raise UsageError(
            f"{path}: is there already, and is no report of mitoray's. Give a new name."
        )


def answers(pipeline: Pipeline, samples: Sequence[Sample]) -> Iterator[Answer]:
    def of_fields(group: list[Sample]) -> list[Answer]:
        cells = pipeline.search(Raster.of(group[0].read())).cells
        return [(group[0], cells.candidates, cells.chances)]

    def of_patches(group: list[Sample]) -> list[Answer]:
        cells = pipeline.judge(pipeline.centres([sample.read() for sample in group]))
        rows = (cells[index : index + 1] for index in range(len(group)))
        return [(s, row.candidates, row.chances) for s, row in zip(group, rows, strict=True)]

    job, size = (of_patches, PATCHES_AT_ONCE) if samples[0].is_patch else (of_fields, 1)
    answers = chain.from_iterable(map_in_threads(job, split_chunks(samples, size), pipeline.device))
    return iter(show_progress("Evaluating", len(samples), answers))
