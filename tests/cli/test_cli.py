import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import cli, write_image

ROOT = Path(__file__).parents[2]


def imported(*words):
    result = cli(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_imports_no_torch_and_detect_no_ray(run, field, tmp_path):
    assert not {"torch", "ray", "numpy"} & imported("--help")
    modules = imported("detect", run, field, "--out", tmp_path)
    assert "xgboost" in modules
    assert not {"ray", "torch", "sklearn.base"} & modules


def test_the_version_is_the_changelogs():
    latest = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").split("\n## ")[1].split()[0]
    assert cli("--version").stdout == f"mitoray {latest}\n"


@pytest.mark.slow
def test_json_goes_to_stdout(own_run, fields, unseen, unseen_patches):
    summary = json.loads(cli("inspect", fields, "--json").stdout)
    assert (summary["images"], summary["cases"], summary["area_mm2"]) == (12, 4, 0.1106)
    assert 0.05 < summary["disk_gb"] < 0.06
    result = cli("evaluate", own_run, unseen, "--json", "--device", "cpu")
    assert result.stderr.startswith("Device: cpu")
    scores = json.loads(result.stdout)
    assert scores["f1"] == 2 * scores["tp"] / (2 * scores["tp"] + scores["fp"] + scores["fn"])
    assert {"precision", "recall", "average_precision", "intervals"} <= scores.keys()
    assert [row["case"] for row in scores["cases"]] == ["case07", "case08"]
    scores = json.loads(cli("evaluate", own_run, unseen_patches, "--json").stdout)
    assert {"balanced_accuracy", "recall", "auc", "mcc", "intervals"} <= scores.keys()
    assert scores["auc"] > 0.8
    assert json.loads(cli("status", own_run, "--json").stdout)["trials"] == 1
    assert len(json.loads(cli("classify", own_run, unseen_patches, "--json").stdout)) == 42


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "flags", "status", "cause"),
    [
        ({"data/a.png": "junk"}, [], 1, "a.png: cannot be read"),
        ({"data/b.png": "junk"}, [], 1, "b.png: has no annotations"),
        ({"data/dataset.yaml": ""}, [], 2, "resolution is unknown"),
        ({"data/a.csv": "x,y"}, [], 1, "no mitoses at all"),
        ({}, ["--set", "serach.trials=3"], 2, "Did you mean 'search'"),
        ({}, ["--from", "none"], 1, "Cannot load the pretrained weights"),
        ({"run/thesis.docx": "mine"}, [], 2, "not a mitoray run"),
    ],
)
def test_a_fault_is_one_line_before_anything_is_written(tmp_path, files, flags, status, cause):
    write_image(tmp_path / "data/a.png")
    for name, text in (
        {"data/a.csv": "x,y\n5,5", "data/dataset.yaml": "mpp: 0.25"} | files
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = sorted(tmp_path.glob("run/**/*"))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = cli("train", "data", "--out", "run", *flags, cwd=tmp_path, env=offline)
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert sorted(tmp_path.glob("run/**/*")) == before


def test_one_bad_image_does_not_stop_the_rest(run, field, tmp_path):
    shutil.copy(field, tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("junk")
    result = cli("detect", run, tmp_path, "--mpp", 0.25, "--out", tmp_path / "out")
    assert result.returncode == 1
    assert "bad.png" in result.stderr
    assert [path.name for path in tmp_path.glob("out/*.json")] == ["good.json"]


@pytest.mark.ray
def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "work").mkdir()
    outside = {"cwd": tmp_path / "work", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = [sys.executable, "-c", "import mitoray; print(mitoray.__file__)"]
    assert subprocess.check_output(where, text=True, **outside).startswith(str(tmp_path))
    result = cli("demo", **outside)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"34 mitoses: (\S+)\. ", result.stdout)[1]) >= 0.7
    assert "in 8 trials" in result.stdout
    assert int(re.search(r"found (\d+) in the same field", result.stdout)[1]) > 5
    assert (tmp_path / "work/mitoray-demo/detections/mitoses.overview.jpg").stat().st_size > 10**5


def test_onnx_runtime_starts_no_telemetry(run, field, tmp_path):
    """With telemetry on, it stores a device identifier and a queue of events in the home folder."""
    home = tmp_path / "home"
    home.mkdir()
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    result = cli("detect", run, field, "--out", tmp_path / "out", env=kept | {"HOME": str(home)})
    assert result.returncode == 0
    assert not list(home.rglob("Microsoft"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--mpp", "0.25", "--mpp=0.5"],
        ["--set", "seed=1", "--set", "seed=2"],
        ["--set", "search.trials=5", "--set", "search={trials: 9}"],
    ],
)
def test_a_setting_that_is_given_two_values_is_refused(tmp_path, flags):
    ended = cli("train", tmp_path, "--out", tmp_path / "run", *flags)
    assert ended.returncode == 2 and "Keep one." in ended.stderr
