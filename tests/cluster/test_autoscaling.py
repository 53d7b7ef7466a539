"""Clusters whose head has no CPUs, and whose workers Ray's real autoscaler starts."""

import json

import pytest

import mitoray
from mitoray import MitorayError
from mitoray.cluster.placement import Resources
from mitoray.cluster.workers import Workers
from mitoray.storage import as_path
from tests.clusters import AutoscaledCluster, private_ray
from tests.helpers import QUICK, set_flags, socket_hosts, upload, wait_for

pytestmark = pytest.mark.ray


def test_jobs_train_and_detect_between_storage_uris_from_no_worker(bucket, fields, unseen):
    data, frames = upload(fields, f"{bucket}/job/fields"), upload(unseen, f"{bucket}/job/frames")
    run, results = f"{bucket}/job/run", f"{bucket}/job/results"
    job = ["--runtime-env=jobs/offline.yaml", "--", "sh"]
    quick = set_flags(QUICK | {"segmenter.steps": 60})
    with private_ray() as home, AutoscaledCluster(home, {"CPU": 1}) as cluster:
        assert not cluster.workers()
        trained = cluster.submit(*job, "jobs/default.sh", data, "--out", run, *quick)
        assert trained.returncode == 0, trained.stdout
        assert "Device: cpu" in trained.stdout
        tuned = cluster.submit(*job, "jobs/tune.sh", run, "--trials", "5")
        assert tuned.returncode == 0 and len(mitoray.trials(run)) == 6, tuned.stdout
        assert len(cluster.workers()) == 2
        assert socket_hosts(cluster.processes()) == {"127.0.0.1"}
        detected = cluster.submit(*job, "jobs/detect.sh", run, frames, "--out", results)
        assert detected.returncode == 0, detected.stdout
        doomed = cluster.submit(*job, "jobs/detect.sh", run, frames, "--out", "results")
        assert doomed.returncode and "which Ray deletes after the job" in doomed.stdout
    assert len(list(as_path(results).glob("case*.csv"))) == 6
    stored = json.loads(as_path(f"{results}/case07_0.json").read_bytes())
    assert stored["count"] == mitoray.load(run).detect(unseen / "case07/case07_0.png", 0.25).count


def test_the_older_autoscalers_node_types_are_known_before_any_is_up():
    with private_ray() as home, AutoscaledCluster(home, {"CPU": 2, "GPU": 1}, version=1) as cluster:
        with Workers(cluster.address) as workers:
            placed = workers.place(jobs=20, useful=2)
            assert (workers.device, placed.workers, placed.gpus) == ("cuda", 2, 1)
        with (
            Workers(cluster.address, Resources(cpus=3)) as workers,
            pytest.raises(MitorayError, match="can never give"),
        ):
            workers.check()
        assert not cluster.workers()
        with Workers(cluster.address, device="cpu") as workers:
            assert workers.call("Adding", lambda: 1 + 1) == 2


def test_an_autoscaler_apart_from_the_head_is_asked_for_a_node_and_then_for_more():
    with (
        private_ray() as home,
        AutoscaledCluster(home, {"CPU": 1}, sidecar=True) as cluster,
        Workers(cluster.address) as workers,
    ):
        workers.check()
        assert (workers.device, len(cluster.workers())) == ("cpu", 1)
        results = workers.map("Squaring", lambda number: number**2, range(4), worth=1)
        assert next(results) == 0
        wait_for(lambda: len(cluster.workers()) == 2)
        assert list(results) == [1, 4, 9]
