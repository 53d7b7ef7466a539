"""report.html: one file with its charts and its gallery, and nothing to fetch."""

import base64
import functools
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image as Pillow

from mitoray.data.samples import Sample, View
from mitoray.errors import MitorayError
from mitoray.evaluation.metrics import Outcome, Ranking, papers_table, reliability
from mitoray.evaluation.scores import NAMES, Assessment
from mitoray.geometry import MATCH_RADIUS_UM
from mitoray.inference.bundle import Manifest
from mitoray.io.images import Image
from mitoray.numerics import Curve, ratio
from mitoray.search.trials import UNTUNED, Trial

PURPLE, PINK, GREY = "#5b3a9e", "#d6558f", "#77718a"


class _Chart:
    def __init__(self, x_label: str, y_label: str, width: float) -> None:
        self.figure = Figure(figsize=(width, 3.2), layout="constrained")
        self.axes: Axes = self.figure.subplots()
        self.axes.set(xlabel=x_label, ylabel=y_label)
        self.address = ""


@contextmanager
def _chart(x_label: str, y_label: str, width: float = 4.2) -> Iterator[_Chart]:
    with matplotlib.rc_context(
        {
            "font.size": 9.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.edgecolor": GREY,
            "axes.grid": True,
            "axes.axisbelow": True,
            "grid.color": "#ece9f2",
            "xtick.color": GREY,
            "ytick.color": GREY,
            "legend.frameon": False,
        }
    ):
        chart = _Chart(x_label, y_label, width)
        yield chart
        svg = io.BytesIO()
        chart.figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    chart.address = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _operating_curve(labels: tuple[str, str], x: np.ndarray, y: np.ndarray, called: int) -> str:
    """Draws a curve. `called` is the number of thresholds at or above the stored one."""
    with _chart(*labels) as chart:
        chart.axes.plot(x, y, color=PURPLE, linewidth=1.8)
        if called:
            chart.axes.plot(x[called - 1], y[called - 1], "o", color=PINK, label="Stored threshold")
            chart.axes.legend(loc="lower center")
        chart.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return chart.address


def _plot_precision_recall(ranking: Ranking, threshold: float) -> str:
    metrics = ranking.metrics()
    called = int(np.sum(ranking.thresholds >= threshold))
    return _operating_curve(
        ("Recall", "Precision"), metrics["recall"], metrics["precision"], called
    )


def _plot_roc(ranking: Ranking, threshold: float) -> str:
    x = np.append(0, ratio(ranking.fp, ranking.negatives))
    y = np.append(0, ratio(ranking.tp, ranking.positives))
    called = 1 + int(np.sum(ranking.thresholds >= threshold))
    return _operating_curve(("False positive rate", "True positive rate"), x, y, called)


def _plot_reliability(counts: np.ndarray, said: np.ndarray, found: np.ndarray) -> str:
    with _chart("Probability given", "Share that is right") as chart:
        chart.axes.plot((0, 1), (0, 1), color=GREY, linestyle="--", linewidth=1)
        errors = np.sqrt(said * (1 - said) / counts)
        chart.axes.errorbar(said, found, errors, color=PURPLE, marker="o", elinewidth=0.8)
        chart.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return chart.address


def _plot_training(curve: Curve, x_label: str) -> str:
    with _chart(x_label, "") as chart:
        chart.axes.plot(curve.steps, curve.loss, color=PURPLE, label="Loss")
        chart.axes.plot(curve.steps, curve.quality, color=PINK, label=curve.measure)
        if curve.validation:
            chart.axes.plot(
                *np.transpose(curve.validation), "--", color=GREY, label="Validation loss"
            )
        chart.axes.set_ylim(bottom=0)
        chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        chart.axes.legend()
    return chart.address


def _plot_search(trials: Sequence[Trial], measure: str) -> str:
    scores = np.array([trial.score for trial in trials], float)
    numbers = np.arange(1, len(trials) + 1)
    with _chart("Trial", measure, width=5.4) as chart:
        axes = chart.axes
        axes.plot(numbers, scores, "o", color=PURPLE, alpha=0.45, markersize=4, label="Trial")
        axes.step(numbers, np.fmax.accumulate(scores), where="post", color=PURPLE, label="Best")
        for score in [trial.score for trial in trials if trial.searcher == UNTUNED][-1:]:
            axes.axhline(score or 0, color=PINK, linestyle="--", linewidth=1, label="Untuned")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return chart.address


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
    titles = {"hit": "Hits", "miss": "Misses", "false alarm": "False alarms"}
    cells: dict[str, list[Cell]] = {title: [] for title in titles.values()}
    for outcome in outcomes:
        for point_um, probability, verdict in outcome.list_verdicts(threshold):
            cells[titles[verdict]].append(Cell(outcome.sample, point_um, probability))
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
    metric: str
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
    counts = assessment.counts
    return {
        "counts": counts,
        "papers": papers_table(*counts),
        "precision_recall": _plot_precision_recall(ranking, threshold),
        "roc": _plot_roc(ranking, threshold),
        "reliability": _plot_reliability(*reliability(outcomes)),
        "shelves": build_gallery(outcomes, threshold),
        "side_um": SIDE_UM,
        "radius_um": MATCH_RADIUS_UM,
    }


def _describe_history(history: RunHistory, manifest: Manifest) -> dict[str, Any]:
    measure = history.metric[0].upper() + history.metric[1:]
    searches = []
    for kind in dict.fromkeys(trial.classifier for trial in history.trials):
        trials = [t for t in history.trials if t.classifier == kind and t.score is not None]
        if trials:
            searches.append(
                {
                    "kind": kind,
                    "trials": trials,
                    "chart": _plot_search(trials, measure),
                    "best": max(trials, key=lambda trial: trial.score or 0),
                    "used": sum(member.kind == kind for member in manifest.ensemble.members),
                    "stopped": sum(t.classifier == kind and not t.error for t in history.trials)
                    - len(trials),
                }
            )
    units = {"XGBoost": "Tree", "DBN": "Epoch"}
    curves = {
        name: _plot_training(c, units.get(name, "Step")) for name, c in history.curves.items()
    }
    return {"curves": curves, "searches": searches}
