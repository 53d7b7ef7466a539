import base64
import csv
import io
import json
import os
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from PIL import Image as Pillow
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import mitoray
from mitoray import MitorayError
from mitoray.inference.bundle import name_file, open_bundle, write_bundle
from mitoray.inference.exports import as_geojson
from mitoray.serving.guard import Gate
from tests.helpers import cli, edit_bundle, running, socket_hosts, wait_for, write_slide
from tests.synthetic import draw_field

pytestmark = pytest.mark.ray

WAIT_MS = 60_000
DROPPED = """bytes => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
    return transfer;
}"""


def post(client, route, *files, **form):
    uploads = [("file", file if isinstance(file, tuple) else file.read_bytes()) for file in files]
    return client.post(f"/v1/{route}", files=uploads, data={"mpp": 0.25} | form)


@contextmanager
def under_load(client, route, file):
    """Three clients send `file` until the block ends. Gives the list of their answers."""
    answers, done = [], threading.Event()

    def send():
        while not done.wait(0.05):
            answers.append(post(client, route, file))

    with ThreadPoolExecutor(3) as pool:
        senders = [pool.submit(send) for _ in range(3)]
        try:
            wait_for(lambda: answers)
            yield answers
        finally:
            done.set()
        for sender in senders:
            sender.result()


def test_the_cli_python_and_http_give_identical_detections(client, run, unseen, tmp_path):
    assert cli("detect", run, unseen, "--out", tmp_path).returncode == 0
    model, total = mitoray.load(run), 0
    for image in unseen.glob("*/*.png"):
        python = model.detect(image, 0.25).model_dump(mode="json")
        assert post(client, "detect", image).json() == python
        outlines = [found.pop("outline") for found in python["detections"]]
        assert all(found.pop("heads") == {} for found in python["detections"])
        assert all(found.pop("atypical") is None for found in python["detections"])
        rows = csv.DictReader((tmp_path / f"{image.stem}.csv").read_text().splitlines())
        assert [{key: float(row[key]) for key in row} for row in rows] == python["detections"]
        features = json.loads((tmp_path / f"{image.stem}.geojson").read_text())["features"]
        assert [feature["geometry"]["coordinates"][0][:-1] for feature in features] == outlines
        summary = json.loads((tmp_path / f"{image.stem}.json").read_text())
        assert all(summary[key] == python[key] for key in ("count", "tissue_mm2", "mpp", "hotspot"))
        total += python["count"]
    assert total > 6


def test_an_uploaded_slide_is_read_as_its_file_is(client, run, field, tmp_path):
    slide = write_slide(tmp_path / "a.svs", np.asarray(Pillow.open(field)), 0.26, (4,), 33005)
    answer = client.post("/v1/detect", files={"file": slide.read_bytes()}).json()
    assert answer == mitoray.load(run).detect(slide).model_dump(mode="json")
    assert answer["mpp"] == 0.26


def test_one_patch_or_many_and_a_bad_one_spoils_only_its_own_request(client, run, patches):
    files, model = sorted(patches.glob("*/p0_*")), mitoray.load(run)
    expected = [model.classify(file, 0.25).model_dump(exclude={"heads"}) for file in files]
    rows = post(client, "classify", *((f.name, f.read_bytes()) for f in files)).json()["results"]
    assert [row.pop("image") for row in rows] == [file.name for file in files]
    assert all(row.pop("heads") == {} for row in rows)
    assert rows == [pytest.approx(row, abs=2e-4) for row in expected]
    with ThreadPoolExecutor(16) as pool:
        bad, *good = pool.map(lambda file: post(client, "classify", file), [("x", b"junk"), *files])
    assert bad.status_code == 422
    assert [{key: a.json()[key] for key in rows[0]} for a in good] == [
        pytest.approx(r, abs=2e-4) for r in rows
    ]


def test_the_mask_lies_on_the_candidates(client, run, field):
    answer = post(client, "segment", field).json()
    assert answer == mitoray.load(run).segment(field, 0.25).model_dump(mode="json")
    mask = np.asarray(Pillow.open(io.BytesIO(base64.b64decode(answer["mask"]))))
    strong = [c for c in answer["candidates"] if c["probability"] >= 0.5]
    assert mask.shape == (384, 384) and 0 < mask.mean() < 0.1
    assert all(mask[int(c["y"]), int(c["x"])] for c in strong)


def test_the_descriptions_and_the_metrics(client, run, field):
    def metrics():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    model = client.get("/v1/model").json()["model"]
    assert model == mitoray.load(run).model_id
    healthy = {"status": "ok", "replicas": {"segmentation": 1, "classification": 1}}
    assert client.get("/healthz").json() == healthy
    before, found = Counter(metrics()), post(client, "detect", field).json()["count"]
    change = Counter(metrics()) - before
    assert change["mitoray_requests_total", "/v1/detect", "200"] == 1
    assert change["mitoray_request_seconds_count", "/v1/detect"] == 1
    assert change["mitoray_detections_total", model] == found > 0


def open_page(page, client):
    page.goto(str(client.base_url))
    page.fill("#token", client.headers["authorization"].split()[1])


def test_the_page_in_a_browser(client, run, field, page, tmp_path):
    expected, asked, faults = mitoray.load(run).detect(field, 0.25), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", faults.append)
    open_page(page, client)
    name = "<img src=x onerror=alert(1)>=1+1.tif"
    Pillow.open(field).save(tiff := io.BytesIO(), "TIFF")
    page.set_input_files(
        "#file", {"name": name, "mimeType": "image/tiff", "buffer": tiff.getvalue()}
    )
    expect(page.locator("#message")).to_contain_text(
        f"{name}: the resolution is unknown", timeout=WAIT_MS
    )
    page.fill("#mpp", "0,25")
    page.press("#mpp", "Enter")
    expect(page.locator("#count")).to_have_text(str(expected.count), timeout=WAIT_MS)
    assert (page.inner_text("#name"), page.locator("img").count()) == (name, 0)

    def downloaded(button):
        with page.expect_download() as download:
            page.click(button)
        return Path(download.value.path()).read_text()

    assert json.loads(downloaded("#geojson")) == json.loads(json.dumps(as_geojson(expected)))
    rows = np.loadtxt(io.StringIO(downloaded("#csv")), delimiter=",", skiprows=1, ndmin=2)
    assert rows.tolist() == [[d.x, d.y, d.probability] for d in expected.detections]
    whole = page.locator("#view").screenshot()
    page.click("#gallery button")
    assert page.locator("#view").screenshot() != whole
    page.fill("#threshold", "0.02")
    lower = mitoray.load(run).detect(field, 0.25, threshold=0.02).count
    assert page.locator("#gallery button").count() == lower
    page.fill("#threshold", "1")
    assert int(page.inner_text("#count")) == sum(d.probability == 1 for d in expected.detections)
    dropped = page.evaluate_handle(DROPPED, list(field.read_bytes()))
    page.dispatch_event("body", "drop", {"dataTransfer": dropped})
    expect(page.locator("#name")).to_have_text("dropped.png", timeout=WAIT_MS)
    assert not faults and all(
        url.removeprefix("blob:").startswith(str(client.base_url)) for url in asked
    )


def test_the_page_keeps_to_each_files_own_resolution_and_drops_nothing(client, page, tmp_path):
    pixels = np.tile(draw_field(np.random.default_rng(5), 384, 6)[0], (6, 5, 1))
    Pillow.fromarray(pixels).save(many := tmp_path / "many.png", compress_level=1)
    stated = write_slide(tmp_path / "stated.tif", pixels[:384, :384], 0.26, ())
    open_page(page, client)
    page.fill("#mpp", "0.25 µm")
    page.press("#mpp", "Enter")
    page.set_input_files("#file", [many, stated, Path(__file__)])
    expect(page.locator("#images small").last).to_have_text("failed", timeout=WAIT_MS)
    assert page.locator("#gallery button").count() == int(page.inner_text("#count")) > 150
    assert page.inner_text("#resolution") == "0.25 µm per pixel, as typed"
    page.click("text=stated.tif")
    expect(page.locator("#resolution")).to_have_text("0.26 µm per pixel, from the file")


def test_the_page_drops_an_old_result_when_the_service_fails(client, page, field):
    open_page(page, client)
    page.set_input_files("#file", field)
    expect(page.locator("#message")).to_contain_text("resolution is unknown", timeout=WAIT_MS)
    assert "--mpp" not in page.inner_text("#message")
    page.fill("#mpp", "0.25")
    page.press("#mpp", "Enter")
    expect(page.locator("#csv")).to_be_visible(timeout=WAIT_MS)
    page.context.set_offline(True)
    page.set_input_files("#file", field)
    expect(page.locator("#message")).to_contain_text("cannot be reached")
    assert not page.is_visible("#count") and not page.is_visible("#csv")
    page.context.set_offline(False)
    page.click("#retry")
    expect(page.locator("#csv")).to_be_visible(timeout=WAIT_MS)
    page.fill("#token", "wrong")
    page.set_input_files("#file", field)
    expect(page.locator("#message")).to_contain_text("That token is wrong")
    assert not page.is_visible("#csv")


def test_too_many_pixels_are_refused_from_the_header(client):
    Pillow.new("RGB", (8, 8)).save(bmp := io.BytesIO(), "BMP")
    for side, mpp in (20_000, 0.1), (7000, 1.0):  # the second only once it is resampled
        header = bmp.getvalue()[:18] + side.to_bytes(4, "little") * 2 + bmp.getvalue()[26:]
        for route in "detect", "segment", "preview":
            assert post(client, route, ("a.bmp", header), mpp=mpp).status_code == 413


def test_a_path_in_a_request_is_only_a_name(client, field):
    assert "cannot be read" in post(client, "detect", (str(field), b"")).json()["detail"]
    assert client.post("/v1/detect", data={"file": str(field), "mpp": 0.25}).status_code == 422


def test_schemathesis_finds_no_500(client):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    statuses = Counter()
    for mode in schemathesis.GenerationMode:
        for operation in (result.ok() for result in schema.get_all_operations()):

            @settings(max_examples=15, suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy(generation_mode=mode))
            def send(case):
                answer = case.call(str(client.base_url), headers=dict(client.headers))
                statuses[answer.status_code] += 1

            if operation.method == "post":
                send()
    assert statuses.total() > 60 and max(statuses) < 500


def test_a_full_service_refuses_at_once_and_then_answers_many_clients_alike(client, field):
    bearer = client.headers["authorization"]
    head = f"Host: localhost\r\nAuthorization: {bearer}\r\nContent-Length: 999"
    head += "\r\nContent-Type: multipart/form-data; boundary=b"
    with ExitStack() as uploads:

        def stall_more_and_probe():
            """The probe itself may hold the last place, and get an upload refused."""
            for _ in range(25):
                connection = socket.create_connection((client.base_url.host, client.base_url.port))
                uploads.enter_context(connection)
                connection.sendall(f"POST /v1/detect HTTP/1.1\r\n{head}\r\n\r\n--b".encode())
            return post(client, "detect", field).status_code == 503

        assert any(stall_more_and_probe() for _ in range(10))
    wait_for(lambda: post(client, "detect", field).is_success)
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda _: post(client, "detect", field), range(48)))
    assert len({(answer.status_code, answer.text) for answer in answers}) == 1


def test_the_gate_refuses_overload_and_other_addresses_without_a_token():
    gate = Gate(None, max_requests=1)
    scope = {"method": "POST", "path": "/v1/detect", "headers": [], "server": ("127.0.0.1", 80)}
    with gate.admit(scope, None):
        busy = gate.refusal(scope)
        assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
        assert gate.refusal(scope | {"method": "GET", "path": "/healthz"}) is None
    assert gate.refusal(scope) is None
    assert gate.refusal(scope | {"server": ("192.0.2.1", 80)}).status_code == 403


@pytest.mark.parametrize(
    ("good", "form", "cause"),
    [
        (False, {"mpp": 0.25}, "of no format"),
        (True, {}, "unknown"),
        (True, {"mpp": "nan"}, "outside"),
        (True, {"mpp": 0.25, "roi": "{}"}, "roi: is no field"),
        (True, {"mpp": [0.25, 0.5]}, "mpp: is given 2 times"),
    ],
)
def test_a_bad_request_gets_its_cause(client, field, good, form, cause):
    upload = ("scan.png", field.read_bytes() if good else b"junk")
    answer = client.post("/v1/detect", files={"file": upload}, data=form)
    assert answer.status_code == 422
    assert cause in answer.json()["detail"]


def test_the_token_and_the_size_are_checked_before_the_body(client):
    assert client.get("/v1/model", headers={"Authorization": "Bearer no"}).status_code == 401
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as connection:
        bearer = client.headers["authorization"]
        head = f"Host: localhost\r\nAuthorization: {bearer}\r\nContent-Length: {2**30}"
        connection.sendall(f"POST /v1/detect HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_busy_port_or_an_open_address_is_refused_at_once(client, run, monkeypatch):
    monkeypatch.delenv("MITORAY_TOKEN", raising=False)
    with pytest.raises(MitorayError, match="another --port"):
        mitoray.serve(run, port=client.base_url.port)
    with pytest.raises(MitorayError, match="MITORAY_TOKEN"):
        mitoray.serve(run, host="0.0.0.0")


@pytest.mark.parametrize("half", ["segmentation", "classification"])
def test_a_killed_replica_costs_no_answer(client, server, field, half):
    expected = post(client, "detect", field).text

    def replica():
        for process in server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if f"mitoray:{half}" in "".join(process.cmdline()):
                    return process

    with under_load(client, "detect", field) as answers:
        wait_for(replica).kill()
        wait_for(lambda: client.get("/healthz").status_code == 503)
        wait_for(lambda: client.get("/healthz").is_success)
        so_far = len(answers)
        wait_for(lambda: len(answers) > so_far + 5)
    assert {answer.text for answer in answers} == {expected}


def test_a_new_bundle_takes_over_and_a_broken_one_does_not(
    client, served, patch_run, patches, field, request, page
):
    patch, old, new = min(patches.glob("mitosis/*")), open_bundle(served), open_bundle(patch_run)
    expected = {
        mitoray.load(m).model_id: mitoray.load(m).classify(patch, 0.25) for m in (served, patch_run)
    }
    junk = name_file("backbone", b"junk", ".onnx")
    broken = edit_bundle(served, {"networks.backbone.onnx": junk}).manifest
    contents = old.in_memory().contents

    def restore():
        write_bundle(served, old.manifest, contents)
        wait_for(lambda: client.get("/v1/model").json()["model"] == old.manifest.model_id)

    request.addfinalizer(restore)
    with under_load(client, "classify", patch) as answers:
        write_bundle(served, broken, contents | {junk: b"junk"})
        wait_for(lambda: client.get("/v1/model").json()["update_refused"])
        assert post(client, "detect", field).json()["model"] == old.manifest.model_id
        write_bundle(served, new.manifest, new.in_memory().contents)
        wait_for(lambda: answers[-1].json().get("model") == new.manifest.model_id)
    for answer in map(httpx.Response.json, answers):
        assert answer["probability"] == pytest.approx(
            expected[answer["model"]].probability, abs=2e-4
        )
    assert "patches alone" in post(client, "detect", field).json()["detail"]
    assert "patches alone" in post(client, "segment", field).json()["detail"]
    open_page(page, client)
    page.fill("#mpp", "0.25")
    page.set_input_files("#file", [patch, min(patches.glob("nonmitosis/*"))])
    expect(page.locator("#count")).to_have_text(
        expected[new.manifest.model_id].label, timeout=WAIT_MS
    )
    expect(page.locator("#images small").last).to_contain_text("mitosis, 0.", timeout=WAIT_MS)


def test_every_socket_is_on_loopback_and_ctrl_c_ends_every_process(own_server):
    server = own_server
    assert server.stdout.readline().startswith("http://127.0.0.1:")
    family = [server, *server.children(recursive=True)]
    assert socket_hosts(family) == {"127.0.0.1"}
    os.killpg(server.pid, signal.SIGINT)
    assert server.wait(60) == 130
    assert not running(family)
