import io
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import mitoray
from mitoray.cli.main import app
from mitoray.data import midogpp
from mitoray.data.discovery import read_folders
from mitoray.errors import MitorayError
from mitoray.evaluation.groups import assign_groups

ENTRIES = midogpp.list_entries(["lung", "melanoma"])
LUNG = midogpp.list_entries(["lung"])
FIRST = LUNG[0]
MPP = {"3D Histech": 0.25, "Hamamatsu XR": 0.23}


def make_tiff(entry, mpp=None, size=(96, 80)):
    pixels = np.random.default_rng(int(entry.figshare_id)).integers(60, 255, (*size[::-1], 4))
    pixels[..., 3] = 255
    tags = {"resolution": (25_400 / mpp,) * 2, "resolutionunit": "INCH"} if mpp else {}
    tifffile.imwrite(file := io.BytesIO(), pixels.astype(np.uint8), photometric="rgb", **tags)
    return file.getvalue()


def make_labels():
    boxes = {1: [10, 10, 60, 60], 2: [40, 25, 90, 75]}
    document = {
        "info": {"description": "MIDOG++"},
        "categories": [
            {"id": 1, "name": "mitotic figure"},
            {"id": 2, "name": "not mitotic figure"},
        ],
        "images": [
            {"id": number, "file_name": entry.file, "width": 96, "height": 80}
            for number, entry in enumerate(ENTRIES)
        ],
        "annotations": [
            {"image_id": number, "category_id": kind, "bbox": box}
            for number in range(len(ENTRIES))
            for kind, box in boxes.items()
        ],
    }
    return json.dumps(document).encode()


class Handler(BaseHTTPRequestHandler):
    """Redirects to a store, as figshare does. A file's next answers can be given `faults`."""

    def do_GET(self):
        _, place, name = self.path.split("/")
        if place == "files":
            self.answer(302, b"", {"Location": f"/store/{name}"})
            return
        wanted = self.headers["Range"]
        self.server.requests.append((name, wanted))
        fault = (self.server.faults.get(name) or [{}]).pop(0)
        body, status, headers = self.server.files[name], 200, {}
        if wanted and fault.get("ranges", True):
            start = int(wanted.removeprefix("bytes=").rstrip("-"))
            headers = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
            status, body = 206 if start < len(body) else 416, body[start:]
        headers |= fault.get("headers", {})
        self.answer(fault.get("status", status), fault.get("body", body), headers, fault.get("cut"))

    def answer(self, status, body, headers, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *arguments):
        pass


def set_free_space(monkeypatch, free_bytes):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes))


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """A server on loopback, which also stands in for the default one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/files"
        server.files = {
            entry.figshare_id: make_tiff(entry, MPP[entry.scanner]) for entry in ENTRIES
        }
        server.files[midogpp.LABELS_ID] = make_labels()
        server.requests, server.faults = [], {}
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(midogpp, "SERVER", server.url)
        monkeypatch.setattr("mitoray.io.fetching.PAUSES_S", (0,))
        set_free_space(monkeypatch, 10**12)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download(folder):
    return mitoray.download("midogpp", folder, tumour="lung")


def ranges_asked(server):
    return [wanted for name, wanted in server.requests if name == FIRST.figshare_id]


def test_the_list_is_the_official_split():
    entries = midogpp.list_entries()
    assert [sum(e.split == split for e in entries) for split in midogpp.SPLITS] == [392, 111]
    scanners = {"3D Histech", "Aperio CS2", "Hamamatsu S360", "Hamamatsu XR"}
    assert {entry.scanner for entry in entries} == scanners


def test_the_command_leaves_folders_that_train_reads(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(midogpp, "SERVER", f"{server.url}/unused")
    root = tmp_path / "my data"
    flags = ["--tumour", "Lung", "--tumour", "melanoma", "--mirror", f"{server.url}/"]
    output = CliRunner().invoke(app, ["download", "midogpp", str(root), *flags]).stdout
    expected = ["mitoray", "train", f"{root}/train", "--test", f"{root}/test", "--out", "run"]
    assert shlex.split(output.splitlines()[-1]) == expected
    for split, count in ("train", 72), ("test", 21):
        summary = mitoray.inspect(root / split)
        assert summary.fields == summary.cases == summary.mitoses == summary.lookalikes == count
        assert summary.mpp == [0.23, 0.25]
        samples = read_folders(root / split, None).samples
        scanners = assign_groups(samples, [root / split], "scanner")
        assert all(sample.mpp == MPP[scanner] for sample, scanner in scanners.items())
        assert samples[0].positives_um.tolist() == [[35 * samples[0].mpp] * 2]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_an_interrupted_download_asks_only_for_the_rest(server, tmp_path):
    server.faults[FIRST.figshare_id] = [{"cut": 1000}, {"cut": 2000}]
    with pytest.raises(MitorayError, match=r"lacks 1 of 44 images.*repeat the command"):
        download(tmp_path)
    assert ranges_asked(server) == [None, "bytes=1000-"]
    assert mitoray.inspect([tmp_path / "train", tmp_path / "test"]).fields == 43
    server.requests.clear()
    assert download(tmp_path).fetched == 1
    assert server.requests == [(FIRST.figshare_id, "bytes=3000-")]
    assert (tmp_path / FIRST.place).read_bytes() == server.files[FIRST.figshare_id]
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(
    "fault",
    [
        {"ranges": False},
        {"status": 416},
        {"status": 503},
        {"headers": {"Content-Range": "bytes 0-9/10"}},
        {"body": b""},
    ],
)
def test_a_file_is_whole_however_the_server_takes_a_range(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("mitoray.io.fetching.PAUSES_S", (0, 0))
    server.faults[FIRST.figshare_id] = [{"cut": 1000}, fault]
    download(tmp_path)
    assert (tmp_path / FIRST.place).read_bytes() == server.files[FIRST.figshare_id]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": b""}, "is empty"),
        ({"status": 202, "body": b""}, "answered 202"),
        ({"status": 404}, "answered 404"),
        ({"body": b"<html>", "headers": {"Content-Type": "text/html"}}, "a web page"),
        ({"body": b"<html>"}, "cannot be read as an image"),
        ({"body": make_tiff(FIRST, 0.25)[:20_000]}, "cannot be read as an image"),
        ({"body": make_tiff(FIRST, 0.25, (80, 96))}, r"was labelled at \(96, 80\)"),
    ],
)
def test_a_wrong_file_is_not_kept(server, tmp_path, fault, message):
    server.faults[FIRST.figshare_id] = [fault]
    with pytest.raises(MitorayError, match=f"lacks 1 of 44.*{FIRST.figshare_id}.*{message}"):
        download(tmp_path)
    assert not list(tmp_path.rglob(f"*{FIRST.file}*"))
    assert download(tmp_path).fetched == 1


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'{"images": [], "annotations": []}'])
def test_wrong_labels_stop_it_before_any_image(server, tmp_path, body):
    server.faults[midogpp.LABELS_ID] = [{"body": body}]
    with pytest.raises(MitorayError, match=r"did not give MIDOG\+\+\.json"):
        download(tmp_path)
    assert len(server.requests) == 1
    assert download(tmp_path).fetched == 44


def test_a_server_that_gives_nothing_is_not_asked_for_every_image(server, tmp_path):
    server.faults = {entry.figshare_id: [{"status": 403}] for entry in LUNG}
    with pytest.raises(MitorayError, match=r"lacks 44 of 44 images.*403"):
        download(tmp_path)
    assert len(server.requests) == 4


def test_a_small_disk_is_refused_before_any_work(server, tmp_path, monkeypatch):
    download(tmp_path / "done")
    server.requests.clear()
    set_free_space(monkeypatch, 10**9)
    with pytest.raises(MitorayError, match=r"1\.00 GB free, and the download needs about 65\."):
        mitoray.download("midogpp", tmp_path / "new")
    assert download(tmp_path / "done").fetched == 0
    assert not server.requests
    assert not (tmp_path / "new").exists()


def test_edited_files_stay_when_more_is_taken(tmp_path):
    download(tmp_path)
    edited = [tmp_path / "train" / "cases.csv", (tmp_path / FIRST.place).with_suffix(".json")]
    for path in edited:
        path.write_text("mine")
    assert mitoray.download("midogpp", tmp_path, tumour=["lung", "melanoma"]).fetched == 49
    assert [path.read_text() for path in edited] == ["mine", "mine"]


@pytest.mark.parametrize("place", [FIRST.place, midogpp.LABELS_NAME, "train/patient/a.png"])
def test_a_file_in_the_way_is_named_and_left(tmp_path, place):
    (path := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    with pytest.raises(MitorayError, match=r"[Mm]ove it away") as caught:
        download(tmp_path)
    assert str(caught.value).startswith(f"{path}:")
    assert path.read_text() == "mine"


@pytest.mark.parametrize(("mpp", "flag"), [(None, None), (25_400 / 72, None), (1.0, 0.24)])
def test_images_without_a_likely_resolution_get_the_sets(server, tmp_path, caplog, mpp, flag):
    server.files[FIRST.figshare_id] = make_tiff(FIRST, mpp)
    assert download(tmp_path).command.endswith(f"--mpp {flag}" if flag else "--out run")
    assert mitoray.inspect(tmp_path / FIRST.split, mpp=flag).mpp == [0.24]
    assert "no likely resolution" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "tupac"}, "Give 'midogpp'"),
        ({"tumour": "liver"}, "no tumour type.*canine lung cancer"),
        ({"mirror": "somewhere"}, "is no web address"),
        ({"folder": "memory://data"}, "no folder on a disk"),
    ],
)
def test_wrong_usage_is_refused(server, tmp_path, changes, message):
    with pytest.raises(MitorayError, match=message) as caught:
        mitoray.download(**{"name": "midogpp", "folder": tmp_path} | changes)
    assert (caught.value.exit_status, server.requests) == (2, [])
