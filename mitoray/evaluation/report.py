"""report.html: one file with its charts and its gallery, and nothing to fetch."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from mitoray.classifiers.kinds import TITLES
from mitoray.evaluation import charts
from mitoray.evaluation.gallery import SIDE_UM, build_gallery
from mitoray.evaluation.metrics import Ranking, papers_table, reliability
from mitoray.evaluation.pages import render_page
from mitoray.evaluation.scores import NAMES, Assessment
from mitoray.evaluation.search_summary import list_stages, summarise_searches
from mitoray.geometry import MATCH_RADIUS_UM
from mitoray.inference.bundle import Manifest
from mitoray.numerics import Curve
from mitoray.search.trials import Trial


@dataclass(frozen=True)
class RunHistory:
    """What a run's report tells beyond an evaluation's."""

    curves: dict[str, Curve]
    trials: list[Trial]
    metric: str
    config: str
    notes: list[str]


def render_report(
    title: str, manifest: Manifest, assessment: Assessment | None, history: RunHistory | None = None
) -> str:
    return render_page(
        "report.html",
        title=title,
        manifest=manifest,
        names=NAMES,
        today=date.today(),
        evaluation=assessment.evaluation if assessment else None,
        history=history,
        **(_describe_results(assessment) if assessment else {}),
        **(_describe_history(history, manifest) if history else {}),
    )


def is_report(page: bytes) -> bool:
    return " · mitoray</title>".encode() in page


def _describe_results(assessment: Assessment) -> dict[str, Any]:
    outcomes, threshold = assessment.outcomes, assessment.evaluation.threshold
    ranking = Ranking(outcomes)
    counts = assessment.counts
    return {
        "counts": counts,
        "papers": papers_table(*counts),
        "precision_recall": charts.plot_precision_recall(ranking, threshold),
        "roc": charts.plot_roc(ranking, threshold),
        "reliability": charts.plot_reliability(*reliability(outcomes)),
        "shelves": build_gallery(outcomes, threshold),
        "side_um": SIDE_UM,
        "radius_um": MATCH_RADIUS_UM,
    }


def _describe_history(history: RunHistory, manifest: Manifest) -> dict[str, Any]:
    searches = summarise_searches(history.trials, manifest, history.metric)
    units = {"XGBoost": "Tree", "DBN": "Epoch"}
    curves = {n: charts.plot_training(c, units.get(n, "Step")) for n, c in history.curves.items()}
    return {
        "curves": curves,
        "searches": searches,
        "stages": list_stages(searches, manifest, TITLES),
    }
