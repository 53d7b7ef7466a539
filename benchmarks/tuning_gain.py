"""What the default search gains on unseen cases, over the untuned model on the same features."""

import shutil
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Row, arguments, atypical_patches, fresh, midesec, print_table, remembered

import mitoray


def measure(
    training: list[Path], test: Path, run: Path, minutes: float | None, **given: Any
) -> Row:
    """Trains without a search, and then with one. The test set is scored, and chooses nothing."""
    options = {"test": test} | given
    untuned = mitoray.train(training, out=run, searcher="none", **options)
    searched = shutil.copytree(run, fresh(run.with_name(f"{run.name}-searched")))
    tuned = mitoray.train(training, out=searched, minutes=minutes, **options)
    trials = mitoray.trials(searched)
    scores = {"trials": len(trials), "first": trials.score.iloc[0], "best": trials.score.max()}
    return scores | {"untuned": untuned.quality.model_dump(), "tuned": tuned.quality.model_dump()}


def summarise(title: str, measure_name: str, seeds: list[Row]) -> list[object]:
    def cell(values: list[float]) -> str:
        return f"{median(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})"

    untuned, tuned = ([seed[kind][measure_name] for seed in seeds] for kind in ("untuned", "tuned"))
    gains = [after - before for before, after in zip(untuned, tuned, strict=True)]
    in_folds = [seed["best"] - seed["first"] for seed in seeds]
    trials = round(median(seed["trials"] for seed in seeds))
    return [title, trials, *map(cell, (in_folds, untuned, tuned, gains))]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=30, help="of each search on patches")
    parser.add_argument("--only", choices=("patches", "midesec"))
    parser.add_argument("--from", dest="base", choices=("none",), help="start from ImageNet")
    args = parser.parse_args()
    own_lab, own_lab_test = midesec(args.data, args.work)
    tasks = {
        "patches": (*atypical_patches(args.data, args.work), args.minutes, "balanced_accuracy"),
        "midesec": ([own_lab], own_lab_test, None, "f1"),
    }
    rows = []
    for name in [args.only] if args.only else tasks:
        training, test, minutes, measure_name = tasks[name]
        seeds = []
        for seed in range(args.seeds):
            run = args.work / "-".join(filter(None, (name, args.base, str(seed))))
            job = partial(measure, training, test, run, minutes, seed=seed, base=args.base)
            seeds.append(remembered(args.work / f"gain-{run.name}.json", job))
        rows.append(summarise(f"{name}, {measure_name}", measure_name, seeds))
    print_table(["Data", "Trials", "Gain in the folds", "Untuned", "Tuned", "Gain"], rows)


if __name__ == "__main__":
    main()
