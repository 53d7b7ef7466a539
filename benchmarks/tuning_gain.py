"""What the default search gains on unseen cases, over the untuned model on the same features."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    Row,
    arguments,
    atypical_patches,
    fresh,
    midesec,
    print_table,
    remembered,
    show_median,
)
from patch_runs import train_untuned, write_headless

import mitoray
from mitoray.training.history import Status


def compare(untuned: Status, tuned: Status, measure: str) -> Row:
    """Sets two models of one run side by side. The test set is scored, and chooses nothing."""
    scores = mitoray.trials(tuned.run).score
    before, after = (getattr(own.quality, measure) for own in (untuned, tuned))
    return {
        "Trials": len(scores),
        "Gain in the folds": scores.max() - scores.iloc[0],
        "Untuned": before,
        "Tuned": after,
        "Gain": after - before,
    }


def measure_patches(data: Path, work: Path, minutes: float, seed: int) -> dict[str, Row]:
    """Searches once. The trials also serve `pretrained` with its head, whose features they had."""
    training, test = atypical_patches(data, work)
    untuned = train_untuned(data, work, run := work / f"gain-patches-{seed}", seed=seed)
    train = partial(mitoray.train, training, test=test, out=run, seed=seed)
    tuned = train(base=write_headless(work), minutes=minutes)
    own = compare(untuned, tuned, "balanced_accuracy")
    with_head = train(searcher="none")
    default = compare(with_head, mitoray.tune(run, searcher="none"), "balanced_accuracy")
    return {"Patches": default, "Patches, without `pretrained`'s head": own}


def measure_fields(data: Path, work: Path, seed: int) -> dict[str, Row]:
    training, test = midesec(data, work)
    run = fresh(work / f"gain-midesec-{seed}")
    train = partial(mitoray.train, training, test=test, out=run, seed=seed)
    return {"`midesec`": compare(train(searcher="none"), train(), "f1")}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=30, help="of each search on patches")
    parser.add_argument("--only", choices=("patches", "midesec"))
    args = parser.parse_args()
    tasks: dict[str, Callable[[int], dict[str, Row]]] = {
        "patches": partial(measure_patches, args.data, args.work, args.minutes),
        "midesec": partial(measure_fields, args.data, args.work),
    }
    columns, rows = ["Gain in the folds", "Untuned", "Tuned", "Gain"], []
    for name in [args.only] if args.only else tasks:
        seeds = [
            remembered(args.work / f"gain-{name}-{seed}.json", partial(tasks[name], seed))
            for seed in args.seeds
        ]
        for title in seeds[0]:
            cells = (show_median([seed[title][column] for seed in seeds]) for column in columns)
            rows.append([title, round(median(seed[title]["Trials"] for seed in seeds)), *cells])
    print_table(["Data", "Trials", *columns], rows)


if __name__ == "__main__":
    main()
