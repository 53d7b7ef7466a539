"""Default training on mitos14: F1 on its test cases, time and memory; and the demo's time."""

import json
from pathlib import Path
from statistics import mean

from harness import Row, arguments, fresh, print_table, remembered, timed

import mitoray


def default_run(data: Path, work: Path, seed: int) -> Row:
    run = work / f"default-{seed}"

    def train() -> Row:
        return timed("train", data / "mitos14/train", "--out", fresh(run), "--seed", seed)

    def evaluate() -> Row:
        return json.loads(mitoray.evaluate(run, data / "mitos14/test").model_dump_json())

    cost = remembered(work / f"default-{seed}-cost.json", train)
    return cost | remembered(work / f"default-{seed}-scores.json", evaluate)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    columns = {
        "f1": "F1",
        "precision": "Precision",
        "recall": "Recall",
        "average_precision": "AP",
        "segmenter_f1": "Segmenter alone, F1",
        "segmenter_best_f1": "The same at its best threshold",
        "candidate_recall": "Candidates' recall",
    }
    runs = [default_run(args.data, args.work, seed) for seed in range(args.seeds)]
    average = {key: mean(run[key] for run in runs) for key in (*columns, "seconds", "gib")}
    print_table(
        ["Seed", *columns.values(), "Minutes", "Peak GiB"],
        (
            [name, *(r[key] for key in columns), f"{r['seconds'] / 60:.1f}", f"{r['gib']:.1f}"]
            for name, r in [*enumerate(runs), ("Mean", average)]
        ),
    )
    folder = args.work / "demo"
    demo = remembered(args.work / "demo.json", lambda: timed("demo", "--out", fresh(folder)))
    print(f"Demo: {demo['seconds']:.0f} s, {demo['gib']:.1f} GiB")


if __name__ == "__main__":
    main()
