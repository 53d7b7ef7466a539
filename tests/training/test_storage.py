"""DATA, --out and MODEL as URIs, against a local S3 server."""

import json
import shutil
import time

import numpy as np
import pytest

import mitoray
from mitoray import MitorayError, storage
from mitoray.storage import as_path, fingerprint_file, write_atomically
from tests.helpers import TINY_BACKBONE, cli, upload


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(storage, "BEAT_S", 0.2)


@pytest.mark.slow
def test_a_run_in_storage_is_the_run_on_disk(bucket, patches, unseen_patches, tmp_path):
    data = shutil.copytree(patches, tmp_path / "data")
    (data / "mitosis/._junk.png").write_bytes(b"")
    options = {"set": TINY_BACKBONE, "searcher": "none", "classifier": "xgboost"}
    local = mitoray.train(data, test=unseen_patches, out=tmp_path / "run", **options)
    test = upload(unseen_patches, f"{bucket}/a/test")
    remote = mitoray.train(
        upload(data, f"{bucket}/a/data"), test=test, out=f"{bucket}/a/run", **options
    )
    unplaced = {"by_image": {"__all__": {"image"}}}
    assert remote.model == local.model
    assert remote.quality.model_dump(exclude=unplaced) == local.quality.model_dump(exclude=unplaced)
    assert str(remote.report) == f"{bucket}/a/run/report.html"
    assert json.loads(cli("status", f"{bucket}/a/run", "--json").stdout)["run"] == f"{bucket}/a/run"
    evaluation = mitoray.evaluate(f"{bucket}/a/run", test)
    assert evaluation.auc == local.quality.auc
    assert evaluation.report.startswith(f"{bucket}/a/run/evaluations/")
    assert mitoray.tune(f"{bucket}/a/run", searcher="none").model == local.model
    mitoray.train(f"{bucket}/a/data", out=f"{bucket}/a/run", **options | {"classifier": "dbn"})
    assert mitoray.rollback(f"{bucket}/a/run").quality == remote.quality
    with pytest.raises(MitorayError, match="not a mitoray run"):
        mitoray.train(data, out=f"{bucket}/a/data", **options)


@pytest.mark.slow
def test_detect_reads_and_writes_storage_and_names_a_bad_object(bucket, run, unseen, field):
    model, frames = upload(run / "bundle", f"{bucket}/b/model"), upload(unseen, f"{bucket}/b/in")
    as_path(f"{frames}/case08/bad.png").write_bytes(b"no image")
    as_path(f"{frames}/case08/{field.name}").write_bytes(field.read_bytes())
    for _ in range(2):
        batch = mitoray.detect(model, frames, out=f"{bucket}/b/out")
    (failure,) = batch.failures.values()
    assert failure.startswith(f"{frames}/case08/bad.png: cannot be read")
    assert len(batch.results) == len(list(as_path(f"{bucket}/b/out").glob("case*.csv"))) == 7
    assert "bad.png: cannot be read" in as_path(f"{bucket}/b/out/summary.csv").read_text()
    assert batch.results[as_path(f"{frames}/case07/{field.name}")] == mitoray.load(run).detect(
        field, 0.25
    )


def test_a_fingerprint_downloads_only_its_pieces(bucket, tmp_path, monkeypatch):
    local, remote, sizes = tmp_path / "a.svs", as_path(f"{bucket}/e/a.svs"), []
    local.write_bytes(content := np.random.default_rng(0).bytes(2**26))
    remote.write_bytes(content)
    call = type(remote.fs)._call_s3

    async def counted(self, method, *arguments, **options):
        answer = await call(self, method, *arguments, **options)
        sizes.append(answer["ContentLength"] if method == "get_object" else 0)
        return answer

    monkeypatch.setattr(type(remote.fs), "_call_s3", counted)
    assert fingerprint_file(remote) == fingerprint_file(local)
    assert sum(sizes) == 2**23


def test_a_held_lease_refuses_and_a_dead_one_is_taken_over(bucket):
    folder = as_path(f"{bucket}/c")
    with storage.lock_folder(folder), pytest.raises(MitorayError, match="in use"):
        storage.lock_folder(folder).__enter__()
    (folder / storage.LOCK).write_text("killed")
    with storage.lock_folder(folder):
        assert "killed" not in (folder / storage.LOCK).read_text()
    assert not (folder / storage.LOCK).exists()


def test_a_command_that_has_lost_its_lease_stops(bucket):
    folder = as_path(f"{bucket}/d")
    with pytest.raises(MitorayError, match="taken over"), storage.lock_folder(folder):
        for _ in range(100):
            (folder / storage.LOCK).write_text("another")
            time.sleep(0.1)
            write_atomically(folder / "search/trial.json", "")
    assert (folder / storage.LOCK).read_text() == "another"


def test_a_missing_bucket_or_driver_is_named(bucket, patches):
    with pytest.raises(MitorayError, match=r"s3://absent/run.*bucket does not exist"):
        mitoray.train(patches, out="s3://absent/run", set=TINY_BACKBONE)
    with pytest.raises(MitorayError, match=r"nowhere://a/b"):
        mitoray.status("nowhere://a/b")
