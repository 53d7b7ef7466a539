"""report.html: one file, with nothing to fetch."""

import math
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from mitoray.common.curves import Curve
from mitoray.evaluation import plots
from mitoray.evaluation.assessment import Assessment
from mitoray.evaluation.gallery import SIDE_UM, gallery
from mitoray.evaluation.metrics import Ranking, papers_table, reliability
from mitoray.evaluation.scores import NAMES
from mitoray.geometry.matching import MATCH_RADIUS_UM
from mitoray.pipeline.manifest import Manifest
from mitoray.search.trials import Trial


@dataclass(frozen=True)
class RunStory:
    """What a run's report tells beyond an evaluation's."""

    mitoses: int
    curves: dict[str, Curve]
    trials: list[Trial]
    config: str
    notes: list[str]


def render_report(
    title: str, manifest: Manifest, assessment: Assessment | None, story: RunStory | None = None
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mitoray.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = _figure
    return templates.get_template("report.html").render(
        title=title,
        manifest=manifest,
        names=NAMES,
        evaluation=assessment.evaluation if assessment else None,
        story=story,
        **(_results(assessment) if assessment else {}),
        **(_history(story, manifest) if story else {}),
    )


def is_report(page: bytes) -> bool:
    return " · mitoray</title>".encode() in page


def _figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def _results(assessment: Assessment) -> dict[str, Any]:
    outcomes, threshold = assessment.outcomes, assessment.evaluation.threshold
    ranking = Ranking(outcomes)
    counts = np.sum([outcome.counts(threshold) for outcome in outcomes], axis=0).tolist()
    return {
        "counts": counts,
        "papers": papers_table(*counts),
        "precision_recall": plots.precision_recall(ranking, threshold),
        "roc": plots.roc(ranking, threshold),
        "reliability": plots.reliability(*reliability(outcomes)),
        "shelves": gallery(outcomes, threshold),
        "side_um": SIDE_UM,
        "radius_um": MATCH_RADIUS_UM,
    }


def _history(story: RunStory, manifest: Manifest) -> dict[str, Any]:
    measure = "Average precision" if manifest.segmenter else "AUC"
    searches = []
    for kind in dict.fromkeys(trial.classifier for trial in story.trials):
        trials = [t for t in story.trials if t.classifier == kind and t.score is not None]
        if trials:
            searches.append(
                {
                    "kind": kind,
                    "trials": trials,
                    "chart": plots.search(trials, measure),
                    "best": max(trials, key=lambda trial: trial.score or 0),
                    "used": sum(member.kind == kind for member in manifest.members),
                    "stopped": sum(t.classifier == kind and not t.error for t in story.trials)
                    - len(trials),
                }
            )
    units = {"XGBoost": "Tree", "DBN": "Epoch"}
    curves = {name: plots.training(c, units.get(name, "Step")) for name, c in story.curves.items()}
    return {"curves": curves, "searches": searches}
