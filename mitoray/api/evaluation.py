"""`evaluate`."""

import os
from collections.abc import Iterator
from pathlib import Path

from mitoray.api.inspection import Paths, as_paths, read_data
from mitoray.common.errors import UsageError
from mitoray.common.files import key_of, write_atomically
from mitoray.common.progress import bar
from mitoray.common.storage import as_path, is_remote, reachable
from mitoray.data.records import Dataset
from mitoray.evaluation.assessment import Answer, assess, check_comparable
from mitoray.evaluation.report import render_report
from mitoray.evaluation.scores import Evaluation
from mitoray.pipeline.pipeline import Pipeline, load


def evaluate(
    model: str | Path, data: Paths, *, mpp: float | None = None, report: str | Path | None = None
) -> Evaluation:
    """Scores `model` at its stored threshold, and writes a report.

    By default the report goes under `evaluations/`: in the run, if `model` is one that can be
    written to, and otherwise in the working directory.
    """
    if report and reachable(report).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{report}: the report is a web page. Give a name that ends in .html.")
    pipeline, place = load(model), as_path(model)
    manifest, dataset = pipeline.manifest, read_data(data, mpp)
    check_comparable(dataset, manifest.positive, detects=manifest.segmenter is not None)
    assessment = assess(_answers(pipeline, dataset), manifest)
    names = [path.resolve().name for path in as_paths(data)]
    if report is None:
        in_run = pipeline.bundle.folder != place and (is_remote(place) or os.access(place, os.W_OK))
        key = key_of(manifest.model_id, dataset.identity)
        home = place if in_run else Path()
        report = home / "evaluations" / f"{names[0]}-{key[:8]}" / "report.html"
    title = f"{place.resolve().name} on {', '.join(names)}"
    write_atomically(as_path(report), render_report(title, manifest, assessment))
    return assessment.evaluation.model_copy(update={"report": str(report)})


def _answers(pipeline: Pipeline, dataset: Dataset) -> Iterator[Answer]:
    for sample in bar("Evaluating", items=dataset.samples):
        image = sample.read()
        if sample.is_patch:
            proposal = pipeline.propose_centre(image, sample.path)
        else:
            proposal = pipeline.propose(image)
        yield sample, proposal.candidates, pipeline.probabilities(proposal)
