"""What `evaluate` has measured of a run's models, for the run's status and its report."""

import re
from datetime import date

from pydantic import BaseModel

from mitoray.evaluation.scores import NAMES, Evaluation
from mitoray.storage import read_if_present, write_atomically
from mitoray.training.plan import NO_FIGURE
from mitoray.training.run import Run

EVALUATIONS, ENTRY = "evaluations", "scores.json"
_SECTION = re.compile(r"(?s)(<!-- evaluations -->).*(<!-- end of evaluations -->)")


class Evaluated(BaseModel, frozen=True):
    """One evaluation of the run's `model`. `report` is as seen from the run, if it lies there."""

    model: str
    data: str
    date: date
    images: int
    cases: int
    seen_in_training: int
    threshold: float
    figures: dict[str, float | None]
    intervals: dict[str, tuple[float, float]]
    report: str


def add_evaluation(run: Run, name: str, model: str, data: str, evaluation: Evaluation) -> None:
    """Notes an evaluation under the run, and shows it in the run's report."""
    figures = {NAMES[own]: getattr(evaluation, own) for own in evaluation.headlines}
    entry = Evaluated(
        **evaluation.model_dump(include={"images", "seen_in_training", "threshold"}),
        model=model,
        data=data,
        date=date.today(),
        cases=len(evaluation.cases),
        figures=figures,
        intervals={NAMES[own]: ends for own, ends in evaluation.intervals.items()},
        report=(evaluation.report or "").removeprefix(f"{run.folder}/"),
    )
    write_atomically(run.folder / EVALUATIONS / name / ENTRY, entry.model_dump_json(indent=1))
    show_in_report(run, model)


def list_evaluations(run: Run, model: str | None) -> list[Evaluated]:
    paths = run.folder.glob(f"{EVALUATIONS}/*/{ENTRY}")
    entries = (Evaluated.model_validate_json(path.read_bytes()) for path in paths)
    return sorted(
        (own for own in entries if own.model == model), key=lambda own: (own.date, own.data)
    )


def has_unseen(evaluations: list[Evaluated]) -> bool:
    """Tells whether any of them measures the model's quality, on data that it has not seen."""
    return any(not own.seen_in_training for own in evaluations)


def show_in_report(run: Run, model: str) -> None:
    """Brings the evaluations in the run's report up to date."""
    from mitoray.evaluation.pages import render_page

    page = (read_if_present(run.report_path) or b"").decode()
    evaluations = list_evaluations(run, model)
    lacks_figure = not run.record().test.samples and not has_unseen(evaluations)
    section = render_page("evaluations.html", rows=evaluations, notes=[NO_FIGURE] * lacks_figure)
    if (updated := _SECTION.sub(lambda old: old[1] + section + old[2], page)) != page:
        write_atomically(run.report_path, updated)
