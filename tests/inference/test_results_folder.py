"""What `detect` does to a folder that people work in."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

import mitoray
from mitoray.inference import results_folder, searching
from mitoray.inference.exports import merge_table, render_table
from mitoray.inference.pipeline import Pipeline
from mitoray.storage import write_atomically
from tests.helpers import MITORAY, write_slide

DIES_ON_A = """
import os, signal
from mitoray.inference import searching
searching.watch_in_terminal = lambda name: name == "a.svs" and os.kill(os.getpid(), signal.SIGKILL)
from mitoray.cli.main import main
main()
"""


@pytest.fixture
def project(run, unseen, tmp_path, monkeypatch):
    """The working directory, with three images and their results."""
    folder = tmp_path / "project"
    (folder / "images").mkdir(parents=True)
    for index, name in enumerate("abc"):
        shutil.copy(unseen / f"case07/case07_{index}.png", folder / f"images/{name}.png")
    monkeypatch.chdir(folder)
    mitoray.detect(run, "images", out="out", mpp=0.25)
    return folder


def summary(folder="out"):
    with Path(folder, "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def edit(file, change):
    Path(file).write_text(text := change(Path(file).read_text()))
    return text


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("a.geojson", lambda text: text.replace("mitosis", "Mitosis", 1)),  # of the same size
        ("a.csv", lambda text: text[: text.rindex("\n", 0, -1) + 1]),
        ("a.csv", lambda text: text[: text.rindex("\n", 0, -1)]),
        ("a.json", lambda text: text.replace('"notes": [', '"notes": ["seen", ')),
    ],
)
def test_a_corrected_file_outlives_every_later_command(project, run, caplog, file, change):
    path, original = Path("out", file), Path("out", file).read_text()
    mine = edit(path, change)
    assert mine != original
    mitoray.detect(run, "images", out="out", mpp=0.25)
    assert f"{path}: keeps your edits" in caplog.text
    mitoray.detect(run, "images", out="out", mpp=0.26)
    assert f"The new version is {Path('out/unedited', file)}" in caplog.text
    also_mine = edit(Path("out/unedited", file), lambda text: text + " ")
    mitoray.detect(run, "images", out="out", mpp=0.25)
    assert Path("out/unedited-2", file).read_text() == original
    assert (path.read_text(), Path("out/unedited", file).read_text()) == (mine, also_mine)
    path.unlink()
    mitoray.detect(run, "images", out="out", mpp=0.25)
    assert path.read_text() == original and not Path("out/unedited-2", file).exists()


def test_an_added_column_stays_while_rows_change_and_join(project, run, field):
    lines = Path("out/summary.csv").read_text().splitlines()
    notes = ["grade", "2", '"=B3, unsure"', ""]
    rows = [f"{note},{line}\r\n" for note, line in zip(notes, lines, strict=True)]
    Path("out/summary.csv").write_text("".join(rows), encoding="utf-8-sig", newline="")
    mine = Path("out/summary.csv").read_bytes()
    mitoray.detect(run, "images", out="out", mpp=0.25)
    assert Path("out/summary.csv").read_bytes() == mine
    mitoray.detect(run, ["images/b.png", field], out="out", mpp=0.26)
    assert [(row["grade"], row["name"], row["mpp"]) for row in summary()] == [
        ("2", "a", "0.25"),
        ("=B3, unsure", "b", "0.26"),
        ("", "c", "0.25"),
        ("", field.stem, "0.26"),
    ]


@pytest.mark.parametrize("old, new", [(",", ";"), (",0.25,", ",0.5,")])
def test_a_summary_that_cannot_take_new_rows_is_left_alone(project, run, caplog, old, new):
    mine = edit("out/summary.csv", lambda text: text.replace(old, new))
    mitoray.detect(run, "images", out="out", mpp=0.26)
    assert Path("out/summary.csv").read_text() == mine
    assert [row["mpp"] for row in summary("out/unedited")] == ["0.26"] * 3
    assert "summary.csv: keeps your edits" in caplog.text


counts = st.dictionaries(st.sampled_from(["a", "=b", 'c,"d"', "é"]), st.integers(0, 2))


@given(counts, counts)
def test_merging_into_an_untouched_table_gives_the_new_rows(before, after):
    old, new = (
        {name: {"image": name, "name": name, "count": count} for name, count in part.items()}
        for part in (before, before | after)
    )
    merge_settings = merge_table(render_table(old), old, new)
    assert sorted(merge_settings.splitlines()) == sorted(render_table(new).splitlines())


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_project_lists_each_image_once_and_repeats_nothing(project, run, move, monkeypatch):
    moved = Path(move(project, project.with_name("elsewhere")))
    monkeypatch.chdir(moved.parent)
    monkeypatch.setattr(Pipeline, "scan", None)
    assert not mitoray.detect(run, moved / "images", out=moved / "out", mpp=0.25).failures
    assert [row["image"] for row in summary(moved / "out")] == [
        str(moved / f"images/{name}.png") for name in "abc"
    ]


def test_moved_images_are_recognised_and_a_newcomer_in_their_place_is_not_one(project, run, unseen):
    Path("images").rename("archive")
    mitoray.detect(run, "archive", out="out", mpp=0.26)
    Path("images").mkdir()
    shutil.copy(unseen / "case08/case08_0.png", "images/a.png")
    mitoray.detect(run, ["archive", "images"], out="out", mpp=0.26)
    names = [row["name"] for row in summary()]
    assert names[:3] == ["a", "b", "c"] and names[3].startswith("a-") and len(names) == 4


def test_an_image_that_now_fails_loses_its_results_but_not_a_persons(project, run):
    mine = edit("out/a.csv", lambda text: text + "1,2,1\n")
    Path("images/a.png").write_text("junk")
    assert mitoray.detect(run, "images", out="out", mpp=0.25).failures
    assert [
        path.read_text() for path in Path("out").rglob("a.*") if ".mitoray" not in path.parts
    ] == [mine]
    assert summary()[0]["count"] == "" and "cannot be read" in summary()[0]["error"]


def test_an_unforeseen_error_in_one_image_spares_the_rest(project, run, monkeypatch):
    monkeypatch.setattr(searching, "watch_in_terminal", lambda name: name == "a.png" and 1 / 0)
    batch = mitoray.detect(run, "images", out="out", mpp=0.26)
    assert "ZeroDivisionError" in batch.failures[Path("images/a.png")] and len(batch.results) == 2


def test_files_of_a_command_that_stopped_halfway_are_not_taken_for_edits(project, run, monkeypatch):
    def stop_at_geojson(path, content):
        if path.suffix == ".geojson":
            raise KeyboardInterrupt
        write_atomically(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(results_folder, "write_atomically", stop_at_geojson)
        mitoray.detect(run, "images", out="out", mpp=0.26)
    mitoray.detect(run, "images", out="out", mpp=0.26)
    assert json.loads(Path("out/a.json").read_text())["mpp"] == 0.26
    assert not Path("out/unedited").exists()


def test_commands_side_by_side_lose_no_row(run, unseen, tmp_path):
    images = sorted(unseen.glob("*/*.png"))[:4]
    commands = [subprocess.Popen([*MITORAY, "detect", run, i, "--out", tmp_path]) for i in images]
    assert [command.wait(120) for command in commands] == [0] * 4
    assert [row["name"] for row in summary(tmp_path)] == [image.stem for image in images]


def test_summaries_written_at_the_same_instant_lose_no_row(tmp_path):
    def report(name):
        results = results_folder.Results(tmp_path)
        results.fail(results.receipts.find(Path(f"{name}.png"), None), "bad")
        results.summarise()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(report, range(32)))
    assert len(summary(tmp_path)) == 32 and not (tmp_path / "unedited").exists()


def test_a_slide_that_kills_the_command_comes_last_next_time(run, field, tmp_path):
    for name in "ab":
        write_slide(tmp_path / f"slides/{name}.svs", np.asarray(Pillow.open(field)))
    words = ["detect", run, tmp_path / "slides", "--out", tmp_path / "out"]
    for _ in range(2):
        assert (
            subprocess.run([sys.executable, "-c", DIES_ON_A, *words]).returncode == -signal.SIGKILL
        )
    assert (tmp_path / "out/b.json").exists()


def test_midogs_file_lists_the_rejected_candidates_too(project, run):
    every = mitoray.load(run).detect("images/a.png", 0.25, threshold=0)
    points = json.loads(Path("out/midog/a.json").read_text())["points"]
    threshold = mitoray.load(run).manifest.threshold
    assert len(points) == every.count
    for point in points:
        assert point["name"] == ("non-" * (point["probability"] < threshold)) + "mitotic figure"


def test_a_moved_folder_of_the_last_release_keeps_its_names_and_its_edits(released, monkeypatch):
    monkeypatch.chdir(released)
    mine = edit("results/case07_0.csv", lambda text: text.replace("x,y", "X,Y"))
    mitoray.detect("refereed", "unseen", out="results")
    assert [row["name"] for row in summary("results")] == ["case07_0", "case08_0"]
    assert Path("results/case07_0.csv").read_text() == mine
    assert os.listdir("results/unedited") == ["case07_0.csv"]
