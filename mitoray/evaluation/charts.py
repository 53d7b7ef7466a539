"""The reports' charts, each as the address of an SVG."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mitoray.evaluation.metrics import Ranking
from mitoray.evaluation.pages import encode_file
from mitoray.numerics import Curve, ratio
from mitoray.search.trials import Trial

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
    chart.address = encode_file("image/svg+xml", svg.getvalue())


def _operating_curve(labels: tuple[str, str], x: np.ndarray, y: np.ndarray, called: int) -> str:
    """Draws a curve. `called` is the number of thresholds at or above the stored one."""
    with _chart(*labels) as chart:
        chart.axes.plot(x, y, color=PURPLE, linewidth=1.8)
        if called:
            chart.axes.plot(x[called - 1], y[called - 1], "o", color=PINK, label="Stored threshold")
            chart.axes.legend(loc="lower center")
        chart.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return chart.address


def plot_precision_recall(ranking: Ranking, threshold: float) -> str:
    metrics = ranking.metrics()
    called = int(np.sum(ranking.thresholds >= threshold))
    return _operating_curve(
        ("Recall", "Precision"), metrics["recall"], metrics["precision"], called
    )


def plot_roc(ranking: Ranking, threshold: float) -> str:
    x = np.append(0, ratio(ranking.fp, ranking.negatives))
    y = np.append(0, ratio(ranking.tp, ranking.positives))
    called = 1 + int(np.sum(ranking.thresholds >= threshold))
    return _operating_curve(("False positive rate", "True positive rate"), x, y, called)


def plot_reliability(counts: np.ndarray, said: np.ndarray, found: np.ndarray) -> str:
    with _chart("Probability given", "Share that is right") as chart:
        chart.axes.plot((0, 1), (0, 1), color=GREY, linestyle="--", linewidth=1)
        errors = np.sqrt(said * (1 - said) / counts)
        chart.axes.errorbar(said, found, errors, color=PURPLE, marker="o", elinewidth=0.8)
        chart.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return chart.address


def plot_training(curve: Curve, x_label: str) -> str:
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


def plot_search(trials: Sequence[Trial], untuned: Trial | None, measure: str) -> str:
    scores = np.array([trial.score for trial in trials], float)
    numbers = [trial.number for trial in trials]
    with _chart("Trial", measure, width=5.4) as chart:
        axes = chart.axes
        axes.plot(numbers, scores, "o", color=PURPLE, alpha=0.45, markersize=4, label="Trial")
        axes.step(numbers, np.fmax.accumulate(scores), where="post", color=PURPLE, label="Best")
        if untuned:
            axes.axhline(
                untuned.score or 0, color=PINK, linestyle="--", linewidth=1, label="Untuned"
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return chart.address
