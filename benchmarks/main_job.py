"""Training on mitos14, alone and with amibr: F1 in its own lab and in another, and the cost."""

import json
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import yaml
from harness import Row, arguments, fresh, print_table, remembered, timed

import mitoray
from mitoray.api.evaluation import answers
from mitoray.api.inspection import read_data
from mitoray.common.files import write_atomically
from mitoray.evaluation.assessment import assess
from mitoray.evaluation.metrics import Ranking

RECIPES = ("default", "amibr", "thorough")
TESTS = ("mitos14/test", "midesec")


def trained(data: Path, work: Path, recipe: str, seed: int) -> Row:
    """Makes the run `work`/RECIPE-SEED, and gives its cost."""
    folders = [{"path": str((data / "mitos14/train").absolute())}]
    if recipe == "amibr":
        both = {"positive": ["normal", "atypical"], "negative": []}
        folders.append({"path": str((data / "amibr").absolute()), **both})
    config, run = work / f"{recipe}-{seed}.yaml", work / f"{recipe}-{seed}"
    preset = "thorough" if recipe == "thorough" else "default"
    write_atomically(config, yaml.safe_dump({"data": folders, "preset": preset, "seed": seed}))
    cost = work / f"{recipe}-{seed}-cost.json"
    return remembered(cost, lambda: timed("train", "--config", config, "--out", fresh(run)))


def default_run(data: Path, work: Path, seed: int) -> Row:
    return trained(data, work, "default", seed)


def scores(model: Path, folder: Path) -> Row:
    """Those of `evaluate`, and F1 at the threshold that would have been best."""
    pipeline, samples = mitoray.load(model), read_data(folder, None, decode=False).samples
    assessment = assess(answers(pipeline, samples), pipeline.manifest)
    best = float(np.nanmax(Ranking(assessment.outcomes).metrics()["f1"]))
    return json.loads(assessment.evaluation.model_dump_json()) | {"best_f1": best}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:2])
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
        print(f"{recipe}: {minutes} minutes, up to {max(cost['gib'] for cost in costs):.1f} GiB")
        for test in () if args.train_only else TESTS:
            runs = [args.work / f"{recipe}-{seed}" for seed in args.seeds]
            seeds = [
                remembered(
                    Path(f"{run}-{Path(test).name}.json"), partial(scores, run, args.data / test)
                )
                for run in runs
            ]
            each = ", ".join(f"{seed['f1']:.3f}" for seed in seeds)
            f1 = f"{mean(seed['f1'] for seed in seeds):.3f} ({each})"
            rows.append([recipe, test, f1, *(mean(seed[key] for seed in seeds) for key in columns)])
    print_table(["Recipe", "Tested on", "F1", *columns.values()], rows)


if __name__ == "__main__":
    main()
