"""How busy Tune keeps the workers, and how a search grows with ten times the features."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import Row, arguments, fresh, print_table, remembered, timed_python
from racers import UNTUNED
from training import default_run

from mitoray.classifiers.kinds import Parameters
from mitoray.cluster.placement import Resources
from mitoray.cluster.workers import Workers
from mitoray.data.samples import View
from mitoray.device import reserve_cpus
from mitoray.models.config import FeatureLayout
from mitoray.training.config import SearchSettings
from mitoray.training.features import Extractor, build_study
from mitoray.training.run import Run
from mitoray.training.selection import search_on_ray
from mitoray.training.trials import Journal, Progress, trial_space

TRIALS_PER_WORKER = 50


@dataclass
class Sleeper:
    """Takes a second, and answers with as much data as a real trial."""

    log: Path
    device: str = "cpu"

    def trial(self, kind: str, parameters: Parameters, prune_below: list[float]) -> Progress:
        started, rng = time.time(), np.random.default_rng()
        score = -(np.log(parameters["learning_rate"] / 0.07) ** 2) + rng.normal(0, 0.1, 3)
        time.sleep(1)
        with self.log.open("a") as log:
            print(os.getpid(), started, time.time(), file=log)
        return Progress(score.tolist(), np.zeros(7000, np.float32), 1, complete=True)


def utilisation(count: int, folder: Path) -> Row:
    """From the first trial of the last worker to come up, until the last trial is handed out."""
    reserve_cpus(count)
    fresh(folder).mkdir(parents=True)
    started, trials = time.time(), TRIALS_PER_WORKER * count
    with Workers(None, Resources(workers=count)) as workers:
        placement = workers.place(trials, count)
        from mitoray.training.tuner import Ledger, run_trials

        space = trial_space("xgboost", FeatureLayout((2, 3)))
        ledger = Ledger(Journal(folder), "xgboost", UNTUNED, space, SearchSettings(), 0)
        run_trials(Sleeper(folder.absolute() / "log"), ledger, trials, placement)
    pids, starts, ends = np.loadtxt(folder / "log").T
    first, last = max(starts[pids == pid].min() for pid in set(pids)), starts.max()
    busy = (np.clip(ends, first, last) - np.clip(starts, first, last)).sum()
    return {
        "processes": len(set(pids)),
        "start": first - started,
        "window": last - first,
        "busy": busy / (count * (last - first)),
    }


def grown_search(run: Run, times: int, out: Path) -> None:
    """The same four trials, on a run's features read `times` times over."""
    plan = run.record().plan()
    with Workers(None) as workers:
        extractor = Extractor(run, plan, workers)
        views = [
            View(sample, copy, plan.config.seed) for sample in plan.examples for copy in (0, 1)
        ]
        study = build_study(extractor.features(views * times), plan, 0, extractor.backbone.notes)
        search = SearchSettings(name="random", stop_early=False)
        search_on_ray(workers, study, Journal(fresh(out)), "xgboost", UNTUNED, search, 4)
    (out / "gib").write_text(str(study.features.nbytes / 2**30))


def main() -> None:
    args = arguments(__doc__).parse_args()
    work, rows = args.work, []
    default_run(args.data, work, 0)
    for times in (1, 10):

        def measure(times: int = times) -> Row:
            cost = timed_python(__file__, "grow", work / "default-0", times, work / "grown")
            return cost | {"features": float((work / "grown/gib").read_text())}

        r = remembered(work / f"grown-{times}.json", measure)
        rows.append([f"{times}x", f"{r['features']:.2f}", f"{r['seconds']:.0f}", f"{r['gib']:.1f}"])
    print_table(["Features", "Their GiB", "Seconds", "Peak GiB"], rows)
    rows = []
    for count in (2, 8, 16):
        r = remembered(work / f"busy-{count}.json", lambda n=count: utilisation(n, work / "busy"))
        seconds = (f"{r[key]:.0f}" for key in ("start", "window"))
        rows.append([count, f"{r['busy']:.1%}", *seconds, r["processes"]])
    print_table(["Workers", "Busy", "All up after, s", "Measured for, s", "Processes"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["grow"]:
        grown_search(Run(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
