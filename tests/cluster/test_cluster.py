import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.api import detection
from mitoray.cluster.head import end
from mitoray.cluster.workers import Workers
from mitoray.device import cpu_count
from mitoray.training.run import Run
from tests.helpers import (
    MITORAY,
    QUICK,
    TINY_BACKBONE,
    as_in_a_terminal,
    free_port,
    set_flags,
    socket_hosts,
    wait_for,
)

pytestmark = pytest.mark.ray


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
        device="cpu",
    )
    assert (status.trials, status.failed_trials) == (16, 0)
    assert status.quality.f1 > 0.7
    assert mitoray.evaluate(out, unseen).tp == status.quality.tp
    actors = cluster.actors()
    shards = [actor for actor in actors if actor.class_name == "_Worker" and actor.node_id]
    trials = [actor for actor in actors if actor.placement_group_id and actor.node_id]
    assert len({actor.node_id for actor in shards}) == len({a.node_id for a in trials}) == 2
    assert len(trials) <= 4 and {actor.class_name for actor in trials} == {"xgboost_trials"}
    assert not any("GPU" in name for actor in actors for name in actor.required_resources)
    assert socket_hosts(cluster.processes()) == {"127.0.0.1"}


def test_two_nodes_train_one_network_and_go_on_after_a_death(cluster, fields, unseen):
    out, settings = (
        cluster.hidden / "together",
        {"segmenter.steps": 160, "resources.train_workers": 2},
    )
    options = {"test": unseen, "set": QUICK | settings, "address": cluster.address, "device": "cpu"}

    def list_workers():
        actors = cluster.actors()
        return [a for a in actors if a.class_name == "RayTrainWorker" and a.state == "ALIVE"]

    def kill_one():
        wait_for(lambda: list(out.glob("segmenter/*/checkpoint.pt")))
        workers, hosts = list_workers(), socket_hosts(cluster.processes())
        psutil.Process(workers[1].pid).kill()
        return {worker.node_id for worker in workers}, hosts

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_one)
        status = mitoray.train(fields, out=out, **options)
    nodes, hosts = killing.result()
    assert (len(nodes), hosts) == (2, {"127.0.0.1"})
    assert status.quality.f1 > 0.7
    assert Run(out).record().curves["Segmenter"].steps[-1] == 160
    assert not list_workers()


def test_folds_train_side_by_side_once_an_earlier_command_has_ended(cluster, patches, tmp_path):
    settings = TINY_BACKBONE | {"backbone.orientations": 1, "resources.cpus": 1}
    flags = [*set_flags(settings), "--searcher=none", "--classifier=xgboost", "--device=cpu"]
    words = ["crossval", patches, "--folds=2", "--out", tmp_path, f"--address={cluster.address}"]

    def are_both(state):
        with suppress(MitorayError):
            return all(mitoray.status(tmp_path / f"fold-{n}").state == state for n in (1, 2))

    with Workers(cluster.address, device="cpu") as earlier:
        earlier.take_turn()
        command = psutil.Popen([*MITORAY, *words, *flags], stdout=subprocess.PIPE)
        wait_for(lambda: are_both("queued"))
        time.sleep(2)
        assert are_both("queued") and not list(tmp_path.glob("features/*"))
    try:
        wait_for(lambda: are_both("running"))
        assert b"On 84 held-out images" in command.communicate(timeout=600)[0]
    finally:
        end([command])
    assert are_both("done")


def test_what_cannot_work_is_refused_before_any_work(cluster, fields, tmp_path):
    hidden = shutil.copytree(fields, cluster.hidden / "fields")
    for data, settings, address, message in [
        (hidden, {}, cluster.address, r"case01_2.png: is not visible to the cluster's node"),
        (fields, {"resources.cpus": 3}, cluster.address, "can never give .* 2 CPUs with 2 GPUs"),
        (fields, {"resources.train_workers": 5}, cluster.address, "room for 4 at once"),
        (fields, {}, cluster.address, "reserved a GPU .* none can be used .* --device cpu"),
        (fields, {}, f"127.0.0.1:{free_port()}", "no Ray answers"),
        (fields, {}, f"http://{cluster.dashboard}", "ray job submit"),
    ]:
        with pytest.raises(MitorayError, match=message):
            mitoray.train(data, out=tmp_path / "run", set=QUICK | settings, address=address)
    assert not (tmp_path / "run").exists()


def test_a_wrong_token_is_named_as_the_cause(cluster, own_run, monkeypatch):
    from mitoray.cluster.ray_internals import forget_token

    with monkeypatch.context() as patch, pytest.raises(MitorayError, match=r"cannot join.*token"):
        patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        mitoray.tune(own_run, address=cluster.address)
    forget_token()


def test_workers_keep_to_their_cpus_outlive_a_death_and_pass_errors_on(cluster, tmp_path):
    def job(number):
        if number == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        if number < 0:
            raise MitorayError("a.png: is bad.")
        return number, cpu_count()

    with Workers(cluster.address, device="cpu") as workers:
        assert list(workers.map("", job, range(12), worth=3)) == [(n, 1) for n in range(12)]
        assert (tmp_path / "died").exists()
        with pytest.raises(MitorayError, match=r"^a.png: is bad.$"):
            workers.call("", lambda: job(-1))
        with pytest.raises(MitorayError, match="keep dying"):
            workers.call("", lambda: os._exit(1))


def test_five_useful_workers_leave_none_of_four_gpus_idle(cluster):
    import ray

    class Worker:
        def gpu(self):
            return ray.get_runtime_context().get_node_id(), *ray.get_gpu_ids()

    with Workers(cluster.address) as workers:
        placed = workers.place(jobs=20, useful=5)
        kind = ray.remote(num_cpus=placed.cpus, num_gpus=placed.gpus)(Worker)
        actors = [kind.remote() for _ in range(placed.workers)]
        assert len(set(ray.get([actor.gpu.remote() for actor in actors]))) == 4


def test_an_image_that_kills_its_workers_fails_alone(cluster, run, unseen, tmp_path, monkeypatch):
    class Deadly(detection.Search):
        def __call__(self, task):
            if task.path.stem == "case07_1":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(task)

    monkeypatch.setattr(detection, "Search", Deadly)
    batch = mitoray.detect(run, unseen, out=tmp_path, address=cluster.address, device="cpu")
    (failure,) = batch.failures.values()
    assert "case07_1.png: could not be searched (it killed every worker" in failure
    assert len(batch.results) == len(list(tmp_path.glob("case*.csv"))) == 5


def served_count(url, field):
    upload = {"files": {"file": field.read_bytes()}, "data": {"mpp": 0.25}, "timeout": 120}
    with suppress(httpx.ConnectError):
        answer = httpx.post(f"{url}/v1/detect", **upload, trust_env=False)
        return answer.is_success and answer.json()["count"]


def test_an_idle_service_lets_tune_run_and_frees_its_port(cluster, own_run, field):
    def start(port):
        words = ["serve", own_run, f"--port={port}", f"--address={cluster.address}", "--device=cpu"]
        return psutil.Popen([*MITORAY, *words], stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal)

    ports = free_port(), free_port()
    with start(ports[0]) as killed:
        killed.stdout.readline()
        killed.kill()
    url = f"http://127.0.0.1:{ports[1]}"
    with start(ports[1]) as server:
        try:
            assert server.stdout.readline().decode().strip() == url
            assert served_count(url, field) == mitoray.load(own_run).detect(field, 0.25).count
            assert (
                mitoray.tune(own_run, trials=4, address=cluster.address, device="cpu").trials == 5
            )
        finally:
            os.killpg(server.pid, signal.SIGINT)
    assert server.returncode == 130
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_a_deployed_service_keeps_its_scaling_and_outlives_one_beside_it(
    cluster, run, patch_run, field, tmp_path
):
    port, expected = free_port(), mitoray.load(run).detect(field, 0.25).count
    url = f"http://127.0.0.1:{port}"
    config = (Path(__file__).parents[2] / "serve.yaml").read_text()
    config = config.replace("8000", str(port)).replace("s3://YOUR_BUCKET/run", str(run))
    (tmp_path / "serve.yaml").write_text(config)
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    dashboard = f"--address=http://{cluster.dashboard}"
    beside = {"address": cluster.address, "device": "cpu"}
    try:
        subprocess.run([*serve, "deploy", tmp_path / "serve.yaml", dashboard], check=True)
        assert wait_for(lambda: served_count(url, field)) == expected
        replicas = [a for a in cluster.actors() if a.class_name.startswith("ServeReplica")]
        assert len({replica.node_id for replica in replicas if replica.state == "ALIVE"}) == 3
        assert socket_hosts(cluster.processes()) == {"127.0.0.1"}
        deployments = cluster.get("api/serve/applications/")["applications"]["mitoray"][
            "deployments"
        ]
        fit_scaling = deployments["segmentation"]["deployment_config"]["autoscaling_config"]
        assert (fit_scaling["max_replicas"], fit_scaling["target_ongoing_requests"]) == (4, 3)
        with pytest.raises(MitorayError, match=r"Stop one of them: .*mitoray:segmentation"):
            mitoray.detect(run, field, out=tmp_path / "out", **beside)
        with pytest.raises(MitorayError, match=f"--port {port} to serve beside"):
            mitoray.serve(patch_run, port=free_port(), **beside)
        with mitoray.service(patch_run, port=port, **beside) as second:
            model = httpx.get(f"{second}/v1/model", trust_env=False).json()["model"]
            assert model == mitoray.load(patch_run).model_id
            page = httpx.get(second, trust_env=False, follow_redirects=True)
            assert str(page.url.join("v1/model")) == f"{second}/v1/model"
        assert served_count(url, field) == expected
    finally:
        subprocess.run([*serve, "shutdown", "--yes", dashboard], check=True)


def test_no_trial_is_lost_when_a_worker_and_then_a_node_die(own_cluster, own_run):
    cluster = own_cluster

    def trials():
        return len(list(Path(own_run).glob("search/*/trial-*.json")))

    def busy_worker(node):
        for process in cluster.processes_of(node):
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).endswith(".train"):
                    return process

    flags = [
        "--trials=70",
        "--set=resources.workers=4",
        "--set=search.stop_early=false",
        "--device=cpu",
    ]
    command = psutil.Popen([*MITORAY, "tune", own_run, *flags, f"--address={cluster.address}"])
    try:
        wait_for(lambda: trials() > 10)
        wait_for(lambda: busy_worker(0)).kill()
        time.sleep(0.5)
        wait_for(lambda: busy_worker(1))
        end(cluster.processes_of(1))
        assert trials() < 71
        assert command.wait(600) == 0
    finally:
        end([command])
    status = mitoray.status(own_run)
    assert (status.trials, status.failed_trials) == (71, 0)
