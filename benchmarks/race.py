"""Wall time to the score that a peer has after 50 trials, on the same features, folds and cores.

Each racer is a fresh process, so its imports, its reading of the cache and Ray's start all count.
"""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from harness import Row, arguments, fresh, print_table, remembered
from training import default_run

PEER_TRIALS, OWN_TRIALS = 50, 150
PEERS = {"stock": "Tune, OptunaSearch, scikit-learn", "optuna": "Optuna in-process, pruned"}


def race(racer: str, run: Path, out: Path, trials: int, goal: float = np.inf) -> Row:
    """The second at which each trial ended, and its score; the racer is stopped at `goal`."""
    fresh(out).mkdir(parents=True)
    script, started = Path(__file__).with_name("racers.py"), time.time()

    def ends() -> list[tuple[float, float]]:
        scores = ((path, json.loads(path.read_bytes())["score"]) for path in out.glob("t*.json"))
        return sorted((path.stat().st_mtime - started, score or 0) for path, score in scores)

    with subprocess.Popen(
        [sys.executable, script, racer, run, out, str(trials)], stdout=sys.stderr
    ) as process:
        while process.poll() is None:
            time.sleep(2)
            if any(score >= goal for _, score in ends()):
                process.send_signal(signal.SIGTERM)
                return {"ends": ends()}
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, racer)
    return {"ends": ends()}


def first_at(ends: list[tuple[float, float]], goal: float) -> float:
    return next((second for second, score in ends if score >= goal), np.inf)


def seed_rows(work: Path, seed: int) -> dict[str, list[float]]:
    def ends(racer: str, trials: int, goal: float = np.inf) -> list[tuple[float, float]]:
        run, out = work / f"default-{seed}", work / "race"
        path = work / f"race-{racer}-{seed}.json"
        return remembered(path, lambda: race(racer, run, out, trials, goal))["ends"]

    peers = {peer: ends(peer, PEER_TRIALS) for peer in PEERS}
    goals = {peer: max(score for _, score in own) for peer, own in peers.items()}
    ours = ends("mitoray", OWN_TRIALS, max(goals.values()))
    return {
        peer: [goal, peers[peer][-1][0], first_at(peers[peer], goal), first_at(ours, goal)]
        for peer, goal in goals.items()
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    seeds = []
    for seed in range(args.seeds):
        default_run(args.data, args.work, seed)
        seeds.append(seed_rows(args.work, seed))
    rows = []
    for peer, name in PEERS.items():
        goals, *seconds = zip(*(seed[peer] for seed in seeds), strict=True)
        ratios = np.divide(seconds[0], seconds[2])
        rows.append(
            [
                name,
                ", ".join(f"{goal:.3f}" for goal in goals),
                *(", ".join(f"{second:.0f}" for second in column) for column in seconds),
                f"{median(ratios):.1f}x ({', '.join(f'{ratio:.1f}' for ratio in ratios)})",
            ]
        )
    header = ["Peer", "Its score", "Its 50 trials, s", "It had it at, s", "We have it at, s"]
    print_table([*header, "Sooner than its 50 trials"], rows)


if __name__ == "__main__":
    main()
