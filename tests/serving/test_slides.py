"""Slides in the service, without a token."""

import io
import json
import shutil
import socket
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest
from PIL import Image as Pillow
from playwright.sync_api import expect

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.inference.bundle import name_file, open_bundle, write_bundle
from tests.helpers import cli, edit_bundle, print_text, run_server, wait_for, write_slide
from tests.synthetic import draw_field

pytestmark = pytest.mark.ray

WAIT_MS = 60_000
JOB_SECONDS = 1200  # a job takes only idle cores, which a test beside it may not leave
SMALL = draw_field(np.random.default_rng(3), 512, 4)[0]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A slide of 2.1 mm² with two groups of mitoses, small images, and two strangers."""
    folder = tmp_path_factory.mktemp("home")
    pixels = np.tile(draw_field(np.random.default_rng(1), 512, 0)[0], (12, 11, 1))
    pixels[512:1024, 512:1024] = pixels[1536:2048, 1536:2048] = SMALL
    write_slide(folder / "slides/p1/large.svs", pixels, downsamples=(4, 16))
    for name in "small", "other", "small_label":
        Pillow.fromarray(SMALL).save(folder / f"slides/{name}.png")
    (folder / "slides/link.tif").symlink_to(write_slide(folder / "secret.tif", SMALL))
    return folder


@contextmanager
def connect(model, home):
    with run_server(model, "--slides", home / "slides", "--out", home / "out") as server:
        url = server.stdout.readline().strip()
        with httpx.Client(base_url=f"{url}/v1/", trust_env=False, timeout=120) as client:
            yield client


def find(client, name):
    return next(row for row in client.get("slides").json() if row["name"] == name)


def count(client, name, **wish):
    assert client.post(f"slides/{find(client, name)['id']}/job", json=wish).status_code == 202
    return wait_for_end(client, name)


def wait_for_end(client, name):
    wait_for(lambda: find(client, name)["state"] not in ("queued", "counting"), JOB_SECONDS)
    return find(client, name)


@pytest.fixture(scope="module")
def client(run, home):
    """A first service is stopped in the middle of the large slide, and this one finishes it."""
    with connect(run, home) as first:
        first.post(f"slides/{find(first, 'p1/large.svs')['id']}/job")
        wait_for(lambda: find(first, "p1/large.svs")["progress"], JOB_SECONDS)
    assert not (home / "out/large.json").exists()
    with connect(run, home) as second:
        assert wait_for_end(second, "p1/large.svs")["state"] == "counted"
        yield second


@pytest.fixture
def large(client, home):
    """The route of the counted slide, without any review."""
    shutil.rmtree(home / "out/reviews", ignore_errors=True)
    return f"slides/{find(client, 'p1/large.svs')['id']}"


def decide_the_rest(client, slide, accepted=0):
    cells, verdicts = client.get(f"{slide}/cells").json()["cells"], iter(["mitosis"] * accepted)
    while queue := client.get(f"{slide}/review").json()["queue"]:
        for cell in map(cells.__getitem__, queue):
            ruling = {"reviewer": "Bob", "verdict": next(verdicts, "rejected")}
            client.post(
                f"{slide}/decisions", json=ruling | {"x": cell["x"], "y": cell["y"]}
            ).raise_for_status()


def test_a_job_gives_what_detect_gives(client, large, run, home, tmp_path):
    result = client.get(f"{large}/result").json()
    (expected,) = mitoray.detect(run, home / "slides/p1", out=tmp_path).results.values()
    assert result == expected.model_dump(mode="json") and result["hotspot"]
    assert (home / "out/large.csv").read_text() == (tmp_path / "large.csv").read_text()
    assert find(client, "p1/large.svs")["standing"]["mitotic_score"] == expected.mitotic_score


def test_a_job_asks_for_a_resolution_and_can_be_cancelled(client):
    row = count(client, "other.png")
    assert row["needs_mpp"] and "--mpp" not in row["error"]
    client.post(f"slides/{row['id']}/job", json={"mpp": 0.25})
    assert client.delete(f"slides/{row['id']}/job").status_code == 204
    assert find(client, "other.png")["state"] == "cancelled"
    assert client.get(f"slides/{row['id']}/review").status_code == 409


def test_tiles_show_the_slide(client, large):
    tile = np.asarray(Pillow.open(io.BytesIO(client.get(f"{large}/tiles/1/1/1").content)))
    assert np.abs(tile - np.asarray(Pillow.fromarray(SMALL).reduce(2), int)).mean() < 6
    assert Pillow.open(io.BytesIO(client.get(f"{large}/tiles/5/0/0").content)).size == (176, 192)
    assert client.get(f"{large}/tiles/0/99/0").status_code == 404


def test_no_request_leaves_the_folders_or_shows_a_label(client, home):
    names = {row["name"] for row in client.get("slides").json()}
    assert "small.png" in names and "small_label.png" not in names
    link = find(client, "link.tif")
    assert "outside the folder" in link["error"]
    assert client.get(f"slides/{link['id']}/tiles/0/0/0").status_code == 422
    assert client.get("slides/..%2Fsecret.tif").status_code == 404
    index = b"[Virtual Microscope Specimen]\nNoJpegColumns=1\nImageFile=../../secret.tif\n"
    upload = client.post("uploads", json={"name": "../../a.vms", "size": len(index)}).json()
    answer = client.put(f"uploads/{upload['id']}", params={"offset": 0}, content=index)
    assert "no image by itself" in answer.json()["detail"] and not list(home.rglob("a.vms"))


@pytest.mark.parametrize(
    "headers", [{"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}]
)
def test_another_sites_page_is_refused(client, headers):
    assert client.get("slides", headers=headers).status_code == 403
    assert client.get("slides", headers={"Origin": str(client.base_url)[:-4]}).is_success


def test_an_upload_goes_on_where_it_stopped(client, home, tmp_path):
    content = write_slide(tmp_path / "a.svs", SMALL).read_bytes()
    file = {"name": "../up.svs", "size": len(content)}
    route = f"uploads/{client.post('uploads', json=file).json()['id']}"
    client.put(route, params={"offset": 0}, content=content[:1000])
    assert client.put(route, params={"offset": 0}, content=content[:1000]).status_code == 409
    assert client.post("uploads", json=file).json()["received"] == 1000
    slide = client.put(route, params={"offset": 1000}, content=content[1000:]).json()["slide"]
    assert (home / "out/uploads/up.svs").read_bytes() == content
    assert find(client, "uploads/up.svs")["id"] == slide


def test_stalled_uploads_starve_nobody_and_are_timed_out(client, field):
    head = f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**28}\r\n"
    head += "Content-Type: multipart/form-data; boundary=b\r\n\r\n--b"
    with ExitStack() as stack:
        address = client.base_url.host, client.base_url.port
        stalled = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(4)]
        for connection in stalled:
            connection.sendall(head.encode())
        answer = client.post("detect", files={"file": field.read_bytes()}, data={"mpp": 0.25})
        assert answer.is_success
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}


def test_a_slide_is_reviewed_by_keyboard(client, large, page, tmp_path):
    def tally():
        return client.get(f"{large}/review").json()

    def press(key):
        with page.expect_response(lambda answer: answer.request.method == "POST"):
            page.keyboard.press(key)
        wait_for(lambda: page.evaluate("!review.isSaving"), 60)

    faults = []
    page.on("pageerror", faults.append)
    page.goto(str(client.base_url.join("/")))
    page.click("text=p1/large.svs")
    expect(page.locator("#verdict")).to_contain_text("not confirmed", timeout=WAIT_MS)
    expect(page.locator(".leaflet-control-scale-line")).to_contain_text("µm")
    page.keyboard.press("n")
    press("r")
    press("u")
    assert tally()["decisions"] == []
    press("t")
    for _ in range(8):
        press("a")
    decide_the_rest(client, large)
    expect(page.locator("#queue-title")).to_have_text("Every cell is decided", timeout=WAIT_MS)
    page.keyboard.press("m")
    page.evaluate("viewer.look(3000, 3000)")
    page.click("#view")
    expect(page.locator("#hint")).to_contain_text("accepted, by Reviewer")
    added = tally()["decisions"][-1]
    assert added["cell"] is None and (added["x"], added["y"]) == pytest.approx((3000, 3000), abs=3)
    page.click("#complete-hotspot")
    expect(page.locator("#areas")).to_contain_text("Complete area")
    page.reload()
    expect(page.locator("#verdict")).to_have_text("confirmed", timeout=WAIT_MS)
    expect(page.locator("#slides [aria-current=true]")).to_contain_text("confirmed: score 2")
    with page.expect_download() as download:
        page.click("#report")
    page.goto(shutil.copy(download.value.path(), tmp_path / "report.html").as_uri())
    text = print_text(page, pages=1)
    assert "Mitotic score 2 confirmed" in text and "of which 1 added" in text and not faults


def test_a_phone_can_pinch_draw_and_upload(client, large, page, tmp_path):
    size = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
    phone = page.context.browser.new_page(**size)
    phone.goto(f"{client.base_url.join('/')}#{large.split('/')[1]}")
    expect(phone.locator("#next")).to_be_in_viewport(timeout=WAIT_MS)
    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    assert phone.locator("#slide").bounding_box()["height"] > 200
    phone.tap("#draw-tumour")
    view = phone.locator("#view").bounding_box()
    for x, y in (100, 90), (290, 90), (195, 250):
        phone.touchscreen.tap(x, view["y"] + y)
    phone.tap("#finish")
    expect(phone.locator("#score")).to_have_text("No score")
    phone.tap("#undo")
    expect(phone.locator("#score")).to_contain_text("Score")
    before, session = phone.evaluate("map.getZoom()"), phone.context.new_cdp_session(phone)
    for kind, gap in ("touchStart", 20), ("touchMove", 50), ("touchMove", 90), ("touchEnd", 0):
        fingers = [{"x": 195 + side * gap, "y": view["y"] + 150} for side in (-1, 1) if gap]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    wait_for(lambda: phone.evaluate("map.getZoom()") > before + 1, 20)
    phone.set_input_files("#upload", write_slide(tmp_path / "phone.svs", SMALL[::-1]))
    expect(phone.locator("#slides .row", has_text="phone.svs")).to_contain_text(
        "counted: no score", timeout=1000 * JOB_SECONDS
    )


def test_only_what_a_person_decided_becomes_data(client, large, home, run, tmp_path):
    decide_the_rest(client, large, accepted=12)
    outlines = client.get(f"{large}/review").json()["hotspot"]["outlines"]
    client.post(
        f"{large}/areas", json={"reviewer": "Bob", "kind": "complete", "outlines": outlines}
    )
    small = f"slides/{count(client, 'small.png', mpp=0.25)['id']}"
    first, *_ = client.get(f"{small}/cells").json()["cells"]
    for place, verdict in (first, "mitosis"), ({"x": 255, "y": 9}, "rejected"):
        ruling = {"reviewer": "Ann", "x": place["x"], "y": place["y"], "verdict": verdict}
        assert client.post(f"{small}/decisions", json=ruling).is_success
    tally, data = client.get(f"{large}/review").json(), read_folders(home / "out", None)
    assert sum(len(field.positives_um) for field in data.fields) == tally["hotspot"]["count"]
    assert sum(field.area_mm2 for field in data.fields) == pytest.approx(2, abs=0.06)
    assert [len(own.positives_um) for own in data.patches if own.case == "small"] == [1, 0]
    labels = {
        f["properties"]["classification"]["name"]
        for f in client.get(f"{small}/geojson").json()["features"]
    }
    assert labels == {"mitosis", "look-alike", "mitosis: unreviewed"}
    shutil.copy(home / "slides/p1/large.svs", tmp_path)
    (tmp_path / "large.geojson").write_text(json.dumps(client.get(f"{large}/geojson").json()))
    assert mitoray.inspect(tmp_path).mitoses == tally["hotspot"]["count"]
    calibration = mitoray.calibrate(run, home / "out", out=tmp_path / "model")
    assert (calibration.measure, calibration.mitoses) == ("f1", tally["count"] + 1)
    status = mitoray.train(home / "out", out=tmp_path / "run", base=run, searcher="none")
    assert open_bundle(status.run).manifest.origin.training.patches == len(data.patches)


def test_a_failed_start_gives_one_line(run, tmp_path):
    junk = name_file("backbone", b"junk", ".onnx")
    broken = edit_bundle(run, {"networks.backbone.onnx": junk})
    write_bundle(tmp_path, broken.manifest, broken.contents | {junk: b"junk"})
    ended = cli("serve", tmp_path, "--port", "0")
    faults = [
        line for line in ended.stderr.splitlines() if not line.startswith(("Device", "Start"))
    ]
    assert ended.returncode == 1 and len(faults) == 1 and faults[0].startswith("Error: ")
