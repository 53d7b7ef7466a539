"""In order: the last test takes a node away."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.cluster.placement import Capacity, Node
from mitoray.cluster.watchdog import end
from mitoray.cluster.workers import Workers
from mitoray.common.device import cpu_count
from mitoray.common.storage import as_path
from tests.helpers import MITORAY, QUICK, free_port, set_flags, socket_hosts, upload, wait_for


def test_every_stage_runs_on_nodes_that_cannot_see_the_run(cluster, fields, unseen, monkeypatch):
    monkeypatch.chdir(fields.parent)
    out = cluster.hidden / "run"
    status = mitoray.train(
        fields.name,
        test=unseen,
        out=out,
        set=QUICK | {"finetune.epochs": 1, "resources.cpus": 1},
        searcher="cboa",
        trials=16,
        address=cluster.address,
    )
    assert (status.trials, status.failed_trials) == (16, 0)
    assert status.quality.f1 > 0.7
    assert mitoray.evaluate(out, unseen).tp == status.quality.tp
    actors = cluster.actors()
    shards = [actor for actor in actors if actor.class_name == "_Worker" and actor.node_id]
    trials = [actor for actor in actors if actor.placement_group_id and actor.node_id]
    assert len({actor.node_id for actor in shards}) == len({a.node_id for a in trials}) == 2
    assert len(trials) <= 4
    shares = {n for a in trials for name, n in a.required_resources.items() if "GPU" in name}
    assert shares == {0.5}
    assert socket_hosts(cluster.processes()) == {"127.0.0.1"}


def test_what_cannot_work_is_refused_before_any_work(cluster, fields, tmp_path):
    hidden = shutil.copytree(fields, cluster.hidden / "fields")
    for data, settings, address, message in [
        (hidden, {}, cluster.address, r"case01_2.png: is not visible to the cluster's node"),
        (fields, {"resources.cpus": 3}, cluster.address, "can never give .* 2 CPUs with 1 GPUs"),
        (fields, {}, f"127.0.0.1:{free_port()}", "no Ray answers"),
        (fields, {}, f"http://{cluster.dashboard}", "ray job submit"),
    ]:
        with pytest.raises(MitorayError, match=message):
            mitoray.train(data, out=tmp_path / "run", set=QUICK | settings, address=address)
    assert not (tmp_path / "run").exists()


def test_a_wrong_token_is_named_as_the_cause(cluster, own_run, monkeypatch):
    from ray._raylet import AuthenticationTokenLoader

    with monkeypatch.context() as patch, pytest.raises(MitorayError, match=r"cannot join.*token"):
        patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        mitoray.tune(own_run, address=cluster.address)
    AuthenticationTokenLoader.instance().reset_cache()


def test_workers_keep_to_their_cpus_outlive_a_death_and_pass_errors_on(cluster, tmp_path):
    def job(number):
        if number == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        if number < 0:
            raise MitorayError("a.png: is bad.")
        return number, cpu_count()

    with Workers(cluster.address) as workers:
        assert list(workers.map("", job, range(12), worth=3)) == [(n, 1) for n in range(12)]
        assert (tmp_path / "died").exists()
        with pytest.raises(MitorayError, match=r"^a.png: is bad.$"):
            workers.call("", lambda: job(-1))
        with pytest.raises(MitorayError, match="keep dying"):
            workers.call("", lambda: os._exit(1))


def test_nodes_that_an_autoscaler_may_add_count(cluster):
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    config = ClusterConfig()
    config.node_group_configs.add(name="big", max_count=2, resources={"CPU": 32, "GPU": 4})
    with Workers(cluster.address) as workers:
        workers.check()
        client = ray._private.worker.global_worker.gcs_client
        client.report_cluster_config(config.SerializeToString())
        capacity = Capacity.of_cluster()
        client.report_cluster_config(ClusterConfig().SerializeToString())
    assert capacity.planned == [Node(32, 4)] * 2


def test_jobs_train_and_detect_between_storage_uris(cluster, bucket, fields, unseen):
    data, frames = upload(fields, f"{bucket}/job/fields"), upload(unseen, f"{bucket}/job/frames")
    run, results = f"{bucket}/job/run", f"{bucket}/job/results"
    job = ["--runtime-env=jobs/offline.yaml", "--", "sh"]
    quick = set_flags(QUICK | {"segmenter.steps": 60})
    trained = cluster.submit(*job, "jobs/default.sh", data, "--out", run, *quick)
    assert trained.returncode == 0, trained.stdout
    detected = cluster.submit(*job, "jobs/detect.sh", run, frames, "--out", results)
    assert detected.returncode == 0, detected.stdout
    assert len(list(as_path(results).glob("case*.csv"))) == 6
    stored = json.loads(as_path(f"{results}/case07_0.json").read_bytes())
    assert stored["count"] == mitoray.load(run).detect(unseen / "case07/case07_0.png", 0.25).count
    doomed = cluster.submit(*job, "jobs/detect.sh", run, frames, "--out", "results")
    assert doomed.returncode and "which Ray deletes after the job" in doomed.stdout


def test_the_service_starts_from_its_config_file_and_by_address(cluster, run, field, tmp_path):
    port, expected = free_port(), mitoray.load(run).detect(field, 0.25).count
    upload = {"files": {"file": field.read_bytes()}, "data": {"mpp": 0.25}, "timeout": 120}

    def count():
        with suppress(httpx.ConnectError):
            answer = httpx.post(f"http://127.0.0.1:{port}/v1/detect", **upload, trust_env=False)
            return answer.is_success and answer.json()["count"]

    config = (Path(__file__).parents[2] / "serve.yaml").read_text()
    config = config.replace("8000", str(port)).replace("s3://YOUR_BUCKET/run", str(run))
    (tmp_path / "serve.yaml").write_text(config)
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    dashboard = f"--address=http://{cluster.dashboard}"
    try:
        subprocess.run([*serve, "deploy", tmp_path / "serve.yaml", dashboard], check=True)
        assert wait_for(count) == expected
        replicas = [a for a in cluster.actors() if a.class_name.startswith("ServeReplica")]
        assert len({replica.node_id for replica in replicas}) == 3
        assert socket_hosts(cluster.processes()) == {"127.0.0.1"}
        with mitoray.service(run, port=0, address=cluster.address) as url:
            assert (url, count()) == (f"http://127.0.0.1:{port}", expected)
    finally:
        subprocess.run([*serve, "shutdown", "--yes", dashboard], check=True)


def test_no_trial_is_lost_when_a_worker_and_then_a_node_die(cluster, own_run):
    def trials():
        return len(list(Path(own_run).glob("search/*/*.json")))

    def busy_worker(node):
        for process in cluster.processes(node):
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).endswith(".train"):
                    return process

    flags = ["--trials=70", "--set=resources.workers=4", "--set=search.stop_early=false"]
    command = psutil.Popen([*MITORAY, "tune", own_run, *flags, f"--address={cluster.address}"])
    try:
        wait_for(lambda: trials() > 10)
        wait_for(lambda: busy_worker(0)).kill()
        time.sleep(0.5)
        wait_for(lambda: busy_worker(1))
        end(cluster.processes(1))
        assert trials() < 78
        assert command.wait(240) == 0
    finally:
        end([command])
    status = mitoray.status(own_run)
    assert (status.trials, status.failed_trials) == (78, 0)
