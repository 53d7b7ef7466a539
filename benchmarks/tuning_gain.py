"""Average precision on unseen cases, with and without the search, on the same features."""

import shutil
from pathlib import Path
from statistics import mean

from harness import Row, arguments, fresh, midesec, print_table, remembered
from training import default_run

import mitoray

TESTS = ("P00", "midog094")
VARIANTS = {
    "Untuned": {"search.name": "none"},
    "Best trial alone": {
        "search.averaged": 1,
        "search.fixed": ["linear_share", "segmenter_weight"],
    },
    "Best few averaged": {"search.fixed": ["linear_share", "segmenter_weight"]},
    "And the segmenter's weight": {"search.fixed": ["linear_share"]},
    "And the linear model (default)": {},
}


def scores(data: Path, work: Path, seed: int) -> Row:
    """Every variant starts from the default run's networks, features and trials."""
    default_run(data, work, seed)
    run = shutil.copytree(work / f"default-{seed}", fresh(work / "variant"))

    training, own_lab = midesec(data, work)
    tests = own_lab, data / "midog094"

    def quality(settings: Row, test: Path) -> Row:
        options = {"out": run, "seed": seed, "set": settings, "test": test}
        return mitoray.train(training, **options).quality.model_dump()

    return {name: [quality(own, test) for test in tests] for name, own in VARIANTS.items()}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    seeds = [
        remembered(args.work / f"gain-{seed}.json", lambda s=seed: scores(args.data, args.work, s))
        for seed in range(args.seeds)
    ]

    def cell(variant: str, test: int, measure: str) -> str:
        values = [seed[variant][test][measure] for seed in seeds]
        return f"{mean(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})"

    columns = [(test, m) for m in ("average_precision", "f1") for test in range(len(TESTS))]
    print_table(
        ["Bundle", *(f"{TESTS[test]}, {measure}" for test, measure in columns)],
        ([name, *(cell(name, *column) for column in columns)] for name in VARIANTS),
    )


if __name__ == "__main__":
    main()
