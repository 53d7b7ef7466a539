"""How busy Tune keeps the workers."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import Row, arguments, fresh, print_table, remembered
from racers import UNTUNED

from mitoray.classifiers.kinds import Parameters
from mitoray.cluster.placement import Resources
from mitoray.cluster.workers import Workers
from mitoray.device import reserve_cpus
from mitoray.networks.config import FeatureLayout
from mitoray.training.config import SearchSettings
from mitoray.training.trials import Journal, TrialResult, make_space

TRIALS_PER_WORKER = 50


@dataclass
class Sleeper:
    """Takes a second, and answers with as much data as a real trial."""

    log: Path
    device: str = "cpu"
    folds: int = 3

    def run_trial(self, kind: str, parameters: Parameters, prune_below: list[float]) -> TrialResult:
        started, rng = time.time(), np.random.default_rng()
        score = -(np.log(parameters["learning_rate"] / 0.07) ** 2) + rng.normal(0, 0.1, 3)
        time.sleep(1)
        with self.log.open("a") as log:
            print(os.getpid(), started, time.time(), file=log)
        return TrialResult(score.tolist(), np.zeros(7000, np.float32), 1, complete=True)


def utilisation(count: int, folder: Path) -> Row:
    """From the first trial of the last worker to come up, until the last trial is handed out."""
    reserve_cpus(count)
    fresh(folder).mkdir(parents=True)
    started, trials = time.time(), TRIALS_PER_WORKER * count
    with Workers(None, Resources(workers=count)) as workers:
        placement = workers.place(trials, count)
        from mitoray.training.journalled import JournalledSearcher, Request
        from mitoray.training.tuner import run_tuner

        search = SearchSettings()
        space = make_space("xgboost", FeatureLayout((2, 3)), search)
        request = Request("xgboost", UNTUNED, space, trials, search)
        searcher = JournalledSearcher(Journal(folder), request)
        run_tuner(Sleeper(folder.absolute() / "log"), searcher, placement, folder)
    pids, starts, ends = np.loadtxt(folder / "log").T
    first, last = max(starts[pids == pid].min() for pid in set(pids)), starts.max()
    busy = (np.clip(ends, first, last) - np.clip(starts, first, last)).sum()
    return {
        "processes": len(set(pids)),
        "start": first - started,
        "window": last - first,
        "busy": busy / (count * (last - first)),
    }


def main() -> None:
    args = arguments(__doc__).parse_args()
    work, rows = args.work, []
    for count in (2, 8, 16):
        r = remembered(work / f"busy-{count}.json", lambda n=count: utilisation(n, work / "busy"))
        seconds = (f"{r[key]:.0f}" for key in ("start", "window"))
        rows.append([count, f"{r['busy']:.1%}", *seconds, r["processes"]])
    print_table(["Workers", "Busy", "All up after, s", "Measured for, s", "Processes"], rows)


if __name__ == "__main__":
    main()
