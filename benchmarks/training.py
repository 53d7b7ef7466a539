"""Training on midesec's P0_ fields: F1 in that lab and in another, and the cost."""

import json
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import yaml
from harness import Row, arguments, fresh, midesec, print_table, remembered, timed

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.evaluation.metrics import Ranking
from mitoray.evaluation.scores import assess, predict
from mitoray.storage import write_atomically

RECIPES = {
    "default": {},
    "thorough": {"preset": "thorough"},
    "from-none": {"from": "none"},
    "two-workers": {"from": "none", "resources": {"train_workers": 2}},
}


def trained(data: Path, work: Path, recipe: str, seed: int) -> Row:
    """Makes the run `work`/RECIPE-SEED, and gives its cost."""
    folders = [{"path": str(midesec(data, work)[0].absolute())}]
    config, run = work / f"{recipe}-{seed}.yaml", work / f"{recipe}-{seed}"
    settings = {"data": folders, "seed": seed} | RECIPES[recipe]
    write_atomically(config, yaml.safe_dump(settings))
    cost = work / f"{recipe}-{seed}-cost.json"
    return remembered(cost, lambda: timed("train", "--config", config, "--out", fresh(run)))


def default_run(data: Path, work: Path, seed: int) -> Row:
    return trained(data, work, "default", seed)


def scores(model: str | Path, folder: Path) -> Row:
    """Those of `evaluate`, and F1 at the threshold that would have been best."""
    pipeline, samples = mitoray.load(model), read_folders(folder, None, decode=False).samples
    assessment = assess(predict(pipeline, samples), pipeline.manifest)
    best = float(np.nanmax(Ranking(assessment.outcomes).metrics()["f1"]))
    return json.loads(assessment.evaluation.model_dump_json()) | {"best_f1": best}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["default"])
    parser.add_argument("--train-only", action="store_true")
    args = parser.parse_args()
    columns = {
        "precision": "Precision",
        "recall": "Recall",
        "average_precision": "AP",
        "best_f1": "F1 at the best threshold",
        "segmenter_f1": "Segmenter alone, F1",
        "candidate_recall": "Candidates' recall",
        "calibration_error": "Calibration error",
    }
    rows = []
    for recipe in args.recipes:
        costs = [trained(args.data, args.work, recipe, seed) for seed in args.seeds]
        minutes = ", ".join(f"{cost['seconds'] / 60:.1f}" for cost in costs)
        print(f"{recipe}: {minutes} minutes, up to {max(cost['rss'] for cost in costs):.1f} GiB")
        tests = midesec(args.data, args.work)[1], args.data / "midog094"
        for test in () if args.train_only else tests:
            runs = [args.work / f"{recipe}-{seed}" for seed in args.seeds]
            seeds = [
                remembered(Path(f"{run}-{test.name}.json"), partial(scores, run, test))
                for run in runs
            ]
            each = ", ".join(f"{seed['f1']:.3f}" for seed in seeds)
            f1 = f"{mean(seed['f1'] for seed in seeds):.3f} ({each})"
            rows.append(
                [recipe, test.name, f1, *(mean(seed[key] for seed in seeds) for key in columns)]
            )
    print_table(["Recipe", "Tested on", "F1", *columns.values()], rows)


if __name__ == "__main__":
    main()
