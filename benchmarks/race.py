"""Wall time to the score that a peer has after 100 trials, on the same features, folds and cores.

The table is that of the atypical patches. Each racer is a fresh process, so its imports, its
reading of the cache and Ray's start all count.
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from harness import Row, arguments, atypical_patches, fresh, print_table, remembered

import mitoray
from mitoray.training.config import PLAIN_ROWS

PEER_TRIALS, OWN_TRIALS = 100, 300
PEERS = {"stock": "Tune, OptunaSearch, scikit-learn", "optuna": "Optuna in-process, pruned"}


def race(racer: str, run: Path, out: Path, trials: int, goal: float = np.inf) -> Row:
    """Returns each trial with the second at which it ended. The racer is stopped at `goal`."""
    fresh(out).mkdir(parents=True)
    script, started = Path(__file__).with_name("racers.py"), time.time()
    ended: dict[Path, Row] = {}

    def look() -> list[Row]:
        for path in set(out.glob("t*.json")) - ended.keys():
            ended[path] = json.loads(path.read_bytes()) | {"end": path.stat().st_mtime - started}
        return sorted(ended.values(), key=lambda trial: trial["end"])

    command = [sys.executable, script, racer, run, out, str(trials)]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            time.sleep(2)
            if find_first(look(), goal):
                process.send_signal(signal.SIGTERM)
                return {"trials": look()}
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, racer)
    return {"trials": look()}


def find_first(trials: list[Row], goal: float) -> Row | None:
    return next((trial for trial in trials if (trial["score"] or 0) >= goal), None)


def find_best(trials: list[Row]) -> Row:
    return max(trials, key=lambda trial: trial["score"] or 0)


def race_seed(data: Path, work: Path, seed: int, peers: list[str]) -> dict[str, Row]:
    training, test = atypical_patches(data, work)
    train = partial(mitoray.train, training, test=test, seed=seed, searcher="none")
    train(out=(run := work / f"patches-{seed}"))

    def list_trials(racer: str, count: int, goal: float = np.inf) -> list[Row]:
        job = partial(race, racer, run, work / "race", count, goal)
        return remembered(work / f"race-{racer}-{seed}.json", job)["trials"]

    def score_on_test(trial: Row) -> float:
        settings = {
            f"classifier.{'xgboost.' * (name not in PLAIN_ROWS)}{name}": value
            for name, value in trial["parameters"].items()
        }
        chosen = shutil.copytree(run, fresh(work / "race-chosen"))
        return train(out=chosen, set=settings).quality.balanced_accuracy

    theirs = {peer: list_trials(peer, PEER_TRIALS) for peer in peers}
    ours = list_trials("mitoray", OWN_TRIALS, max(find_best(t)["score"] for t in theirs.values()))
    rows = {}
    for peer, trials in theirs.items():
        best = find_best(trials)
        match = find_first(ours, best["score"])
        rows[peer] = {
            "Its score": best["score"],
            "Its 100 trials, s": trials[-1]["end"],
            "It had it at, s": best["end"],
            "We have it at, s": match["end"] if match else np.inf,
            "Sooner": trials[-1]["end"] / match["end"] if match else 0,
            "Its test score": score_on_test(best),
            "Our test score": score_on_test(match or find_best(ours)),
        }
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    seeds = [race_seed(args.data, args.work, seed, args.only) for seed in range(args.seeds)]
    columns = list(seeds[0][args.only[0]])

    def cell(peer: str, column: str) -> str:
        values = [seed[peer][column] for seed in seeds]
        return f"{median(values):.3g} ({', '.join(f'{value:.3g}' for value in values)})"

    rows = ([PEERS[peer], *(cell(peer, column) for column in columns)] for peer in args.only)
    print_table(["Peer", *columns], rows)


if __name__ == "__main__":
    main()
