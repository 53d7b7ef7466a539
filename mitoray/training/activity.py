"""What the command on a run is doing now, told through the run's folder to any machine."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import psutil
from pydantic import BaseModel

from mitoray.storage import read_if_present, repeat_in_background, write_atomically
from mitoray.training.run import Run

ACTIVITY, STOP = "activity.json", "stop"
BEAT_S, SILENCE_S = 3, 60
State = Literal["queued", "running", "stopped"]


class Activity(BaseModel, frozen=True):
    """A command's last sign of life. The times are seconds since 1970."""

    state: State
    host: str
    pid: int
    written_at: float
    trials_planned: int | None
    ends_at: float | None

    @property
    def is_alive(self) -> bool:
        is_gone = self.host == socket.gethostname() and not psutil.pid_exists(self.pid)
        is_silent = time.time() - self.written_at > SILENCE_S
        return not (self.state == "stopped" or is_gone or is_silent)


def read_activity(run: Run) -> Activity | None:
    """Returns that of a command at work on the run, or of one that did not finish."""
    content = read_if_present(run.folder / ACTIVITY)
    return Activity.model_validate_json(content) if content else None


def request_stop(run: Run) -> None:
    write_atomically(run.folder / STOP, "")


class Pace:
    """A command's state, and its search's limits and speed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.state: State = "queued"
        self.started_at = time.time()
        self.deadline = math.inf
        self.planned: int | None = None
        self.due = self.done = 0

    def start_work(self) -> None:
        self.state = "running"
        self._write()

    def start_search(self, known: int, due: int, minutes: float | None) -> None:
        """Starts the clock for `due` trials, beside those that the run has."""
        self.started_at, self.due, self.done = time.time(), due, 0
        self.deadline = self.started_at + 60 * minutes if minutes else math.inf
        self.planned = None if minutes else known + due

    def count_trial(self) -> None:
        self.done += 1

    def is_over(self) -> bool:
        """Tells whether the search has used its time, or was asked to stop."""
        return time.time() >= self.deadline or (self.run.folder / STOP).exists()

    @contextmanager
    def announce(self) -> Iterator[None]:
        """Keeps the run's activity up to date for the block. The run must be locked."""
        (self.run.folder / STOP).unlink(missing_ok=True)
        self._write()
        try:
            with repeat_in_background(self._write, BEAT_S):
                yield
        finally:
            self.state = "stopped"
            self._write()
        for name in ACTIVITY, STOP:
            (self.run.folder / name).unlink(missing_ok=True)

    def _write(self) -> None:
        now = time.time()
        by_speed = (
            now + (now - self.started_at) * (self.due / self.done - 1) if self.done else math.inf
        )
        ends_at = min(self.deadline, by_speed)
        activity = Activity(
            state=self.state,
            host=socket.gethostname(),
            pid=os.getpid(),
            written_at=now,
            trials_planned=self.planned,
            ends_at=ends_at if ends_at < math.inf else None,
        )
        with suppress(Exception):  # the command's own writes report a store that is down or full
            write_atomically(self.run.folder / ACTIVITY, activity.model_dump_json())
