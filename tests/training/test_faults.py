import errno
import os
import signal
import subprocess
import sys

import pytest

import mitoray
from mitoray import MitorayError
from mitoray.training import tuner
from mitoray.training.run import Run
from tests.helpers import QUICK, set_flags

KILLED_AT_A_WRITE = """
import os, re, signal, sys
pattern, count = sys.argv.pop(1), [int(sys.argv.pop(1))]
def watch(event, arguments):
    if event == "os.rename" and re.search(pattern, str(arguments[1])):
        count[0] -= 1
        if not count[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
from mitoray.cli.main import main
main()
"""


def finished_work(run):
    patterns = "*/*/stage.json", "features/??/[!.]*", "search/*/trial-*.json"
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in run.glob(pattern)}


@pytest.mark.ray
def test_a_command_killed_in_every_stage_resumes_and_repeats_nothing(fields, unseen, tmp_path):
    settings = set_flags(QUICK | {"segmenter.steps": 60, "finetune.epochs": 1})
    words = ["train", fields, "--test", unseen, "--out", tmp_path, *settings]
    words += ["--searcher=ahba", "--trials=10"]
    kept = {}
    for pattern, count in [
        ("/segmenter/", 3),
        ("/backbone/", 3),
        ("/features/", 15),
        (r"trial-\d+\.json", 6),
        ("/bundle/", 1),
        ("nothing", 1),
    ]:
        command = [sys.executable, "-c", KILLED_AT_A_WRITE, pattern, str(count), *map(str, words)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert ended.returncode == (0 if pattern == "nothing" else -signal.SIGKILL), ended.stderr
        assert kept.items() <= (kept := finished_work(tmp_path)).items()
    status = mitoray.status(tmp_path)
    assert (status.trials, status.failed_trials, all(status.stages.values())) == (10, 0, True)
    assert status.quality.average_precision > 0.5
    assert (
        len(
            {
                path.read_text().split('"score"')[0].split('"parameters"')[1]
                for path in tmp_path.glob("search/*/trial-*.json")
            }
        )
        == 10
    )
    assert not list(tmp_path.rglob("*.draft"))


@pytest.mark.ray
def test_a_full_disk_stops_the_search_with_its_cause_and_loses_nothing(own_run, monkeypatch):
    before, fsync = mitoray.status(own_run).model, os.fsync

    def fill(file):
        if len(list(own_run.glob("search/*/trial-*.json"))) >= 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    with (
        monkeypatch.context() as patch,
        pytest.raises(MitorayError, match=r"trial-0.*No space left"),
    ):
        patch.setattr(os, "fsync", fill)
        mitoray.tune(own_run, trials=8)
    kept = finished_work(own_run)
    assert mitoray.load(own_run).manifest.model_id == before
    assert mitoray.tune(own_run, trials=8).trials == 9
    assert kept.items() <= finished_work(own_run).items()


def test_only_the_drafts_of_a_runs_own_stages_are_swept(own_run):
    left, at_work = own_run / "features/.1.draft", own_run / "results/.2.draft"
    at_work.parent.mkdir()
    left.touch(), at_work.touch()
    with Run(own_run).lock():
        assert (left.exists(), at_work.exists()) == (False, True)


@pytest.mark.ray
def test_a_trial_outlives_a_worker_that_dies_while_taking_it_over(own_run, tmp_path, monkeypatch):
    class Mortal(tuner.TrialWorker):
        def reset_config(self, new_config):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return True

    monkeypatch.setattr(tuner, "TrialWorker", Mortal)
    status = mitoray.tune(own_run, trials=6)
    assert (tmp_path / "died").exists()
    assert (status.trials, status.failed_trials) == (7, 0)
