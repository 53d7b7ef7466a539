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
from patch_runs import score_on_test, train_untuned
from racers import open_selection

import mitoray
from mitoray.cluster.workers import Workers
from mitoray.search.trials import UNTUNED
from mitoray.training.config import PLAIN_ROWS
from mitoray.training.run import Run
from mitoray.training.trials import Journal

OWN_TRIALS = 200
WHOLE_TABLE = {"holdout": 0}
PEERS = {
    "optuna": ("Optuna in-process, pruned", 100),
    "stock": ("Tune, OptunaSearch, scikit-learn", 100),
    "wrapped": ("Optuna around `mitoray.train`", 50),
}
"""Each peer's title and its trials. The last searches a whole pipeline, and the others a table."""


def race(out: Path, words: list[object], goal: float = np.inf) -> list[Row]:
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
                return look()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return look()


def find_first(trials: list[Row], goal: float) -> Row | None:
    return next((trial for trial in trials if (trial["score"] or 0) >= goal), None)


def find_best(trials: list[Row]) -> Row:
    return max(trials, key=lambda trial: trial["score"] or 0)


def find_first_blend(run: Path, journal: Path, goal: float) -> tuple[int, float]:
    """Returns after how many trials the model that a search hands back reaches `goal`.

    Also returns the seconds that choosing it takes. If it never does, those are infinite.
    """
    selection = open_selection(run, Workers(None))
    selection.journal = Journal(journal)
    trials = selection.journal.trials
    first = next(index for index, trial in enumerate(trials) if trial.searcher == UNTUNED)
    slowest = 0.0  # the choice that also fits the linear model
    for count in range(first + 1, len(trials) + 1):
        selection.journal.trials, started = trials[:count], time.monotonic()
        score = selection.choose(own_trials_only=False).score
        slowest = max(slowest, time.monotonic() - started)
        if score >= goal:
            return count, slowest
    return len(trials), np.inf


def race_table(data: Path, work: Path, peer: str, seed: int) -> Row:
    train = partial(train_untuned, data, work, seed=seed, classifier="xgboost", test=())
    train(run := work / "race-run", set=WHOLE_TABLE)
    row, ours, chosen = compare(work / "race", peer, "table", run, seed)
    journal = work / "race" / "search" / "table"
    count, seconds = find_first_blend(run, journal, row["Its score"])
    row["Our blend reaches it, s"] = ours[count - 1]["end"] + seconds
    row["Our blend is sooner"] = row["All its trials, s"] / row["Our blend reaches it, s"]

    for path in journal.iterdir():
        if int(path.stem.removeprefix("trial-")) <= count:
            shutil.copy(path, Run(run).journal_folder(Run(run).record().journal))
    mitoray.tune(run, searcher="none")
    row["Test score of our blend"] = score_on_test(data, work, run)
    for whose, trial in chosen.items():
        settings = {
            f"classifier.{'xgboost.' * (name not in PLAIN_ROWS)}{name}": value
            for name, value in trial["parameters"].items()
        }
        train(run, set=WHOLE_TABLE | settings)
        row[f"Test score of {whose} trial"] = score_on_test(data, work, run)
    return row


def compare(
    out: Path, peer: str, racer: str, source: Path, seed: int
) -> tuple[Row, list[Row], dict[str, Row]]:
    """Races a peer, and then ours. Returns the times, our trials, and the trial that each chose."""
    theirs = race(out, [peer, source, PEERS[peer][1], seed])
    best = find_best(theirs)
    ours = race(out, [racer, source, OWN_TRIALS, seed], best["score"])
    match = find_first(ours, best["score"])
    seconds = match["end"] if match else np.inf
    row = {
        "Its score": best["score"],
        "All its trials, s": theirs[-1]["end"],
        "Its best trial, s": best["end"],
        "A trial of ours reaches it, s": seconds,
        "That is sooner": theirs[-1]["end"] / seconds,
    }
    return row, ours, {"its": best, "our": match or find_best(ours)}


def race_seed(data: Path, work: Path, peer: str, seed: int) -> Row:
    if peer != "wrapped":
        return race_table(data, work, peer, seed)
    (patches, *_), _ = atypical_patches(data, work)
    return compare(work / "race", peer, "pipeline", patches, seed)[0]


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
