"""`ray job submit` trains on midesec, on a loopback cluster that the autoscaler grows from none."""

import os
import subprocess
import sys
import time
from pathlib import Path

import yaml
from harness import Row, arguments, fresh, midesec, print_table, remembered

import mitoray

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))


def submit(data: Path, work: Path) -> Row:
    """The job gets its weights as an offline cluster's would."""
    from tests.clusters import AutoscaledCluster, private_ray

    training, test = midesec(data, work)
    weights, run, settings = work / "weights", fresh(work / "job"), work / "job-environment.yaml"
    subprocess.run([sys.executable, ROOT / "jobs/fetch_weights.py", weights], check=True)
    environment = yaml.safe_load((ROOT / "jobs/offline.yaml").read_bytes())
    environment["env_vars"]["HF_HUB_CACHE"] = str(weights)
    settings.write_text(yaml.safe_dump(environment))
    job = "sh", "jobs/default.sh", training, "--test", test, "--out", run
    cpus = max(1, len(os.sched_getaffinity(0)) // 2)
    with private_ray() as home, AutoscaledCluster(home, {"CPU": cpus}) as cluster:
        before, started = len(cluster.workers()), time.monotonic()
        ended = cluster.submit(f"--runtime-env={settings}", "--", *job, timeout=3600)
        print(ended.stdout, file=sys.stderr)
        ended.check_returncode()
        minutes, after = (time.monotonic() - started) / 60, len(cluster.workers())
    quality = mitoray.status(run).quality
    return {
        "Workers, before and after": f"{before}, {after}",
        "Minutes": f"{minutes:.1f}",
        "F1": quality.f1,
        "AP": quality.average_precision,
    }


def main() -> None:
    args = arguments(__doc__).parse_args()
    work = args.work.absolute()
    row = remembered(work / "cluster.json", lambda: submit(args.data, work))
    print_table(list(row), [list(row.values())])


if __name__ == "__main__":
    main()
