"""Trials that each searcher needs to reach the value that Optuna's TPE has after 100."""

import argparse
import time
import warnings
from pathlib import Path

import models
import numpy as np
import problems
from contenders import CONTENDERS, losses
from harness import print_table, remembered
from matplotlib.figure import Figure

from mitoray.search import AHBASearch, CBOASearch
from mitoray.search.space import domain_of

TRIALS, PEER = 100, "Optuna TPE"
GROUPS = problems.FUNCTIONS | models.MODELS
Curves = dict[str, dict[str, np.ndarray]]


def best_so_far(work: Path, group: str, name: str, contender: str, seeds: int) -> np.ndarray:
    """The median over the seeds, after each trial."""

    def pose(seed: int) -> problems.Problem:
        is_real = group in models.MODELS
        return models.problem(group, name) if is_real else problems.problem(group, name, seed)

    def tried(seed: int) -> list[float]:
        return remembered(
            work / "searchers" / contender / f"{name}-{seed}.json",
            lambda: {"losses": losses(contender, pose(seed), TRIALS, seed)},
        )["losses"]

    return np.median([np.minimum.accumulate(tried(seed)) for seed in range(seeds)], axis=0)


def trials_needed(curves: Curves, contender: str) -> list[float]:
    reached = (curve <= curves[PEER][name][-1] for name, curve in curves[contender].items())
    return [hits.argmax() + 1 if hits.any() else np.inf for hits in reached]


def plot(curves: Curves, path: Path) -> None:
    names = list(curves[PEER])
    figure = Figure(figsize=(12, 3 * -(-len(names) // 3) + 0.6), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(-(-len(names) // 3), 3, index + 1, title=name, xlabel="Trials")
        for contender, own in curves.items():
            width = 2.4 if contender in ("AHBA", "CBOA") else 1
            axes.plot(np.arange(1, TRIALS + 1), own[name], label=contender, linewidth=width)
        axes.axhline(curves[PEER][name][-1], color="black", linestyle=":", linewidth=1)
        axes.set(ylabel="Best loss", yscale="log")
        axes.set_ylim(top=max(own[name][5] for own in curves.values()))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=80)


def suggestion_ms(kind: type, in_flight: int) -> list[float]:
    """The median and the slowest of 100 suggestions, after 1,000 trials on 12 axes."""
    problem = problems.problem("reporting", "different powers", 0)
    space = {name: domain_of(axis) for name, axis in problem.space.items()}
    searcher, configs, times = kind(space, "loss", "min", seed=0), [], []
    for number in range(1100):
        started = time.perf_counter()
        configs.append(searcher.suggest(str(number)))
        times.append(1000 * (time.perf_counter() - started))
        if (done := number - in_flight) >= 0:
            searcher.on_trial_complete(str(done), {"loss": problem.loss(configs[done])})
    return [float(np.median(times[-100:])), max(times[-100:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("benchmark-runs"))
    parser.add_argument("--group", choices=GROUPS, default="reporting")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    names = list(GROUPS[args.group])
    curves = {
        contender: {n: best_so_far(args.work, args.group, n, contender, args.seeds) for n in names}
        for contender in CONTENDERS
        if contender in (PEER, *args.only)
    }
    rows = []
    for contender in curves:
        needed = trials_needed(curves, contender)
        cells = (f"{n:g}" if np.isfinite(n) else "-" for n in (np.median(needed), *needed))
        rows.append([contender, *cells])
    print_table(["Searcher", "Median", *names], rows)
    plot(curves, args.work / "searchers.png")
    print_table(
        ["Searcher", "In flight", "Median ms", "Slowest ms"],
        (
            [kind.__name__, count, *(f"{ms:.0f}" for ms in suggestion_ms(kind, count))]
            for kind in (AHBASearch, CBOASearch)
            for count in (0, 16)
        ),
    )


if __name__ == "__main__":
    main()
