"""Atypical against normal mitoses on AMi-Br, in five folds by case."""

from statistics import mean, stdev

from harness import Row, arguments, divide, linked, print_table, remembered

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.splits import split

VARIANTS = {
    "default": {},
    "fine-tuned": {"finetune.epochs": 6, "backbone.orientations": 4, "search.name": "none"},
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=VARIANTS)
    args = parser.parse_args()
    source = args.data / "amibr"
    data = read_folders(source, None)
    folds = split(data.samples, 5, seed=0).groups

    def measure(variant: str, cases: list[str]) -> Row:
        """The folds share a run: its cache holds features of pixels, and no labels."""
        rest, held = divide(data.samples, cases)
        training = linked(rest, source, args.work / "data/amibr-train")
        test = linked(held, source, args.work / "data/amibr-test")
        run = args.work / f"amibr-{variant}"
        status = mitoray.train(training, test=test, out=run, set=VARIANTS[variant])
        return status.quality.model_dump()

    rows = []
    for variant in [args.only] if args.only else VARIANTS:
        runs = [
            remembered(
                args.work / f"amibr-{variant}-{i}.json", lambda v=variant, c=c: measure(v, c)
            )
            for i, c in enumerate(folds)
        ]
        scores = [run["balanced_accuracy"] for run in runs]
        each = ", ".join(f"{score:.3f}" for score in scores)
        auc = mean(run["auc"] for run in runs)
        rows.append([variant, f"{mean(scores):.3f} ± {stdev(scores):.3f}", each, auc])
    print_table(["Settings", "Balanced accuracy", "By fold", "AUC"], rows)


if __name__ == "__main__":
    main()
