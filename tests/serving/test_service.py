import csv
import json
import os
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

import mitoray
from mitoray import MitorayError
from tests.helpers import MITORAY, as_in_a_terminal, cli, running, socket_hosts

TOKEN = "a-secret"


@pytest.fixture(scope="module")
def server(run):
    process = psutil.Popen(
        [*MITORAY, "serve", run, "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=as_in_a_terminal,
        env=os.environ | {"MITORAY_TOKEN": TOKEN},
    )
    yield process
    if process.poll() is None:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def client(server):
    url, headers = server.stdout.readline().strip(), {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


def test_the_cli_python_and_http_give_identical_detections(client, run, unseen, tmp_path):
    assert cli("detect", run, unseen, "--out", tmp_path).returncode == 0
    model, total = mitoray.load(run), 0
    for image in unseen.glob("*/*.png"):
        python = model.detect(image, 0.25).model_dump()
        answer = client.post("/v1/detect", files={"file": image.read_bytes()}, data={"mpp": 0.25})
        assert answer.json() == python
        rows = csv.DictReader((tmp_path / f"{image.stem}.csv").read_text().splitlines())
        assert [{key: float(row[key]) for key in row} for row in rows] == python["detections"]
        features = json.loads((tmp_path / f"{image.stem}.geojson").read_text())["features"]
        points = [feature["geometry"]["coordinates"] for feature in features]
        assert points == [[found["x"], found["y"]] for found in python["detections"]]
        summary = json.loads((tmp_path / f"{image.stem}.json").read_text())
        assert all(summary[key] == python[key] for key in ("count", "tissue_mm2", "mpp", "hotspot"))
        total += python["count"]
    assert total > 6


def test_classify_and_the_descriptions(client, run, patches):
    patch, model = min(patches.glob("mitosis/*")), mitoray.load(run)
    answer = client.post("/v1/classify", files={"file": patch.read_bytes()}, data={"mpp": 0.25})
    assert answer.json() == model.classify(patch, 0.25).model_dump()
    assert client.get("/v1/model").json()["model"] == model.manifest.model_id
    assert client.get("/healthz").json() == {"status": "ok"}
    assert "/v1/detect" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(
    ("good", "form", "cause"),
    [(False, {"mpp": 0.25}, "not a PNG"), (True, {}, "unknown"), (True, {"mpp": "nan"}, "outside")],
)
def test_a_bad_request_gets_its_cause(client, field, good, form, cause):
    upload = ("scan.png", field.read_bytes() if good else b"junk")
    answer = client.post("/v1/detect", files={"file": upload}, data=form)
    assert answer.status_code == 422
    assert cause in answer.json()["detail"]


def test_the_token_and_the_size_are_checked_before_the_body(client):
    assert client.get("/v1/model", headers={"Authorization": "Bearer no"}).status_code == 401
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as connection:
        head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {2**30}"
        connection.sendall(f"POST /v1/detect HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_busy_port_or_an_open_address_is_refused_at_once(client, run, monkeypatch):
    monkeypatch.delenv("MITORAY_TOKEN", raising=False)
    with pytest.raises(MitorayError, match="another --port"):
        mitoray.serve(run, port=client.base_url.port)
    with pytest.raises(MitorayError, match="MITORAY_TOKEN"):
        mitoray.serve(run, host="0.0.0.0")


def test_every_socket_is_on_loopback_and_ctrl_c_ends_every_process(client, server):
    family = [server, *server.children(recursive=True)]
    assert socket_hosts(family) == {"127.0.0.1"}
    os.killpg(server.pid, signal.SIGINT)
    assert server.wait(60) == 130
    assert not running(family)


def test_python_serves_one_model_after_another(run, patch_run, field):
    for model, status in (run, 200), (patch_run, 422):
        with mitoray.service(model, port=0) as url:
            upload = {"files": {"file": field.read_bytes()}, "data": {"mpp": 0.25}}
            answer = httpx.post(f"{url}/v1/detect", **upload, timeout=60, trust_env=False)
        assert answer.status_code == status
