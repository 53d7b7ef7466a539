"""report.html: one file, with nothing to fetch."""

import base64
import functools
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from PIL import Image as Pillow

from mitoray.data.samples import Sample, View
from mitoray.errors import MitorayError
from mitoray.evaluation import plots
from mitoray.evaluation.metrics import Outcome, Ranking, papers_table, reliability
from mitoray.evaluation.scores import NAMES, Assessment
from mitoray.geometry import MATCH_RADIUS_UM
from mitoray.inference.bundle import Manifest
from mitoray.io.images import Image
from mitoray.numerics import Curve
from mitoray.search.trials import Trial

SHOWN = 16
SIDE_PX, SIDE_UM = 128, 32


@dataclass(frozen=True)
class Cell:
    """A cell to show. `probability` is None for a mitosis that never became a candidate."""

    sample: Sample
    point_um: np.ndarray
    probability: float | None


@dataclass(frozen=True)
class Shelf:
    title: str
    total: int
    pictures: list[tuple[Cell, str]]


def build_gallery(outcomes: Sequence[Outcome], threshold: float) -> list[Shelf]:
    """Picks hits, misses and false alarms, each spread evenly over its probabilities."""
    cells: dict[str, list[Cell]] = {"Hits": [], "Misses": [], "False alarms": []}
    for outcome in outcomes:
        called = outcome.scores >= threshold
        for index in np.flatnonzero(called | outcome.hits):
            title = (
                "False alarms" if not outcome.hits[index] else "Hits" if called[index] else "Misses"
            )
            cells[title].append(
                Cell(outcome.sample, outcome.points_um[index], outcome.scores[index])
            )
        for point_um in np.delete(outcome.sample.positives_um, outcome.found[outcome.hits], axis=0):
            cells["Misses"].append(Cell(outcome.sample, point_um, None))
    read = functools.lru_cache(1)(_read_if_there)
    shelves = []
    for title, group in cells.items():
        group.sort(key=lambda cell: -(cell.probability or 0))
        picks = np.linspace(0, len(group) - 1, min(SHOWN, len(group))).round().astype(int)
        shown = ((group[pick], read(group[pick].sample)) for pick in picks)
        pictures = [(cell, _encode_picture(image, cell)) for cell, image in shown if image]
        shelves.append(Shelf(title, len(group), pictures))
    return shelves


def _read_if_there(sample: Sample) -> Image | None:
    """Reads an image unless it has moved, as it may have before the run is tuned."""
    try:
        return View(sample).read()
    except MitorayError:
        return None


def _encode_picture(image: Image, cell: Cell) -> str:
    patch = image.patches(cell.point_um[None], SIDE_PX, SIDE_UM / SIDE_PX)[0]
    jpeg = io.BytesIO()
    Pillow.fromarray(patch).save(jpeg, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


@dataclass(frozen=True)
class RunHistory:
    """What a run's report tells beyond an evaluation's."""

    positives: int
    curves: dict[str, Curve]
    trials: list[Trial]
    config: str
    notes: list[str]


def render_report(
    title: str, manifest: Manifest, assessment: Assessment | None, history: RunHistory | None = None
) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mitoray.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = _format_figure
    return templates.get_template("report.html").render(
        title=title,
        manifest=manifest,
        names=NAMES,
        evaluation=assessment.evaluation if assessment else None,
        history=history,
        **(_describe_results(assessment) if assessment else {}),
        **(_describe_history(history, manifest) if history else {}),
    )


def is_report(page: bytes) -> bool:
    return " · mitoray</title>".encode() in page


def _format_figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def _describe_results(assessment: Assessment) -> dict[str, Any]:
    outcomes, threshold = assessment.outcomes, assessment.evaluation.threshold
    ranking = Ranking(outcomes)
    counts = np.sum([outcome.count(threshold) for outcome in outcomes], axis=0).tolist()
    return {
        "counts": counts,
        "papers": papers_table(*counts),
        "precision_recall": plots.precision_recall(ranking, threshold),
        "roc": plots.roc(ranking, threshold),
        "reliability": plots.reliability(*reliability(outcomes)),
        "shelves": build_gallery(outcomes, threshold),
        "side_um": SIDE_UM,
        "radius_um": MATCH_RADIUS_UM,
    }


def _describe_history(history: RunHistory, manifest: Manifest) -> dict[str, Any]:
    measure = "Average precision" if manifest.networks.segmenter else "AUC"
    searches = []
    for kind in dict.fromkeys(trial.classifier for trial in history.trials):
        trials = [t for t in history.trials if t.classifier == kind and t.score is not None]
        if trials:
            searches.append(
                {
                    "kind": kind,
                    "trials": trials,
                    "chart": plots.search(trials, measure),
                    "best": max(trials, key=lambda trial: trial.score or 0),
                    "used": sum(member.kind == kind for member in manifest.ensemble.members),
                    "stopped": sum(t.classifier == kind and not t.error for t in history.trials)
                    - len(trials),
                }
            )
    units = {"XGBoost": "Tree", "DBN": "Epoch"}
    curves = {
        name: plots.training(c, units.get(name, "Step")) for name, c in history.curves.items()
    }
    return {"curves": curves, "searches": searches}
