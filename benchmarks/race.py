"""Wall time to the score that a peer has after its trials, on the same data, folds and cores.

Each racer is a fresh process, so its imports, its reading of the data and Ray's start all count.
"""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, arguments, atypical_patches, fresh, print_table, remembered, show_median
from patch_runs import train_untuned

from mitoray.training.config import PLAIN_ROWS

OWN_TRIALS = 300
PEERS = {
    "optuna": ("Optuna in-process, pruned", 100),
    "stock": ("Tune, OptunaSearch, scikit-learn", 100),
    "wrapped": ("Optuna around `mitoray.train`", 50),
}
"""Each peer's title and its trials. The last searches a whole pipeline, and the others a table."""


def race(out: Path, words: list[object], goal: float = np.inf) -> Row:
    """Returns each trial with the second at which it ended. The racer is stopped at `goal`."""
    fresh(out).mkdir(parents=True)
    script, started = Path(__file__).with_name("racers.py"), time.time()
    ended: dict[Path, Row] = {}

    def look() -> list[Row]:
        for path in set(out.glob("search/*/trial-*.json")) - ended.keys():
            ended[path] = json.loads(path.read_bytes()) | {"end": path.stat().st_mtime - started}
        return sorted(ended.values(), key=lambda trial: trial["end"])

    command = [sys.executable, script, out, *map(str, words)]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            time.sleep(2)
            if find_first(look(), goal):
                process.terminate()
                return {"trials": look()}
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"trials": look()}


def find_first(trials: list[Row], goal: float) -> Row | None:
    return next((trial for trial in trials if (trial["score"] or 0) >= goal), None)


def find_best(trials: list[Row]) -> Row:
    return max(trials, key=lambda trial: trial["score"] or 0)


def score_on_test(data: Path, work: Path, seed: int, trial: Row) -> float:
    """Returns the balanced accuracy of a trial's XGBoost alone, fitted to all of the table."""
    settings = {
        f"classifier.{'xgboost.' * (name not in PLAIN_ROWS)}{name}": value
        for name, value in trial["parameters"].items()
    }
    run = fresh(work / "race-chosen")
    status = train_untuned(data, work, run, seed=seed, classifier="xgboost", set=settings)
    shutil.rmtree(run)
    return status.quality.balanced_accuracy


def race_seed(data: Path, work: Path, peer: str, seed: int) -> Row:
    if is_pipeline := peer == "wrapped":
        source = atypical_patches(data, work)[0][0]
    else:
        train_untuned(data, work, source := work / f"patches-{seed}", seed=seed, test=())

    def list_trials(racer: str, count: int, goal: float = np.inf) -> list[Row]:
        job = partial(race, work / "race", [racer, source, count, seed], goal)
        return remembered(work / f"race-{peer}-{seed}-{racer}.json", job)["trials"]

    best = find_best(theirs := list_trials(peer, PEERS[peer][1]))
    ours = list_trials("pipeline" if is_pipeline else "table", OWN_TRIALS, best["score"])
    match = find_first(ours, best["score"])
    row = {
        "Its score": best["score"],
        "All its trials, s": theirs[-1]["end"],
        "Its best trial, s": best["end"],
        "Ours reaches it, s": match["end"] if match else np.inf,
        "Sooner": theirs[-1]["end"] / match["end"] if match else 0,
    }
    if not is_pipeline:
        row["Its test score"] = score_on_test(data, work, seed, best)
        row["Our test score"] = score_on_test(data, work, seed, match or find_best(ours))
    return row


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    for peer in args.only:
        seeds = [
            remembered(
                args.work / f"race-{peer}-{seed}.json",
                partial(race_seed, args.data, args.work, peer, seed),
            )
            for seed in range(args.seeds)
        ]
        rows = ([name, show_median([own[name] for own in seeds], ".3g")] for name in seeds[0])
        print_table(["Measure", PEERS[peer][0]], rows)


if __name__ == "__main__":
    main()
