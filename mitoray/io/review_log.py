"""What people have decided about a slide, as a file to which lines are only ever added."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import shapely
from pydantic import BaseModel, Discriminator, Field, TypeAdapter, ValidationError

from mitoray.errors import MitorayError
from mitoray.storage import make_folder

REVIEWS = "reviews"
"""The subfolder of a results folder that holds the logs."""

Verdict = Literal["mitosis", "atypical", "rejected"]
AreaKind = Literal["tumour", "complete"]
Ring = list[tuple[float, float]]


class _Event(BaseModel, frozen=True):
    number: int
    reviewer: str
    time: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))


class Decision(_Event, frozen=True):
    """A person's verdict on the cell at a place, in the slide's pixels."""

    kind: Literal["decision"] = "decision"
    x: float
    y: float
    verdict: Verdict


class Area(_Event, frozen=True):
    """The tumour, to which the count keeps; or an area in which every mitosis is decided."""

    kind: AreaKind
    outlines: list[Ring]

    @property
    def shape(self) -> Any:
        return shapely.union_all(shapely.make_valid(list(map(shapely.Polygon, self.outlines))))


class Withdrawal(_Event, frozen=True):
    """Takes an earlier event back."""

    kind: Literal["withdrawal"] = "withdrawal"
    of: int


class Source(BaseModel, frozen=True):
    """The slide: its `path`, and that as seen from the results. The latest such line holds."""

    kind: Literal["slide"] = "slide"
    path: str
    relative: str
    fingerprint: str
    mpp: float
    case: str


Line = Annotated[Decision | Area | Withdrawal | Source, Discriminator("kind")]
_LINE = TypeAdapter[Line](Line)


def list_logs(results: Path) -> list[Path]:
    return sorted(results.glob(f"{REVIEWS}/*.jsonl"))


def locate_log(results: Path, slide: Path, fingerprint: str) -> Path:
    """Returns a slide's log. It goes by the slide's content, and so follows it under a new name."""
    found = results.glob(f"{REVIEWS}/*-{fingerprint}.jsonl")
    return min(found, default=results / REVIEWS / f"{slide.stem[:100]}-{fingerprint}.jsonl")


class ReviewLog:
    """One slide's log. Several threads, and several processes, may add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source: Source | None = None
        self.events: list[Decision | Area | Withdrawal] = []
        self._read_bytes = 0
        self._lock = threading.RLock()
        self.refresh()

    def refresh(self) -> None:
        """Reads the lines that are new. A last one that a crash cut short never happened."""
        with self._lock:
            size = self.path.stat().st_size if self.path.exists() else 0
            if size < self._read_bytes:  # a person has cut or deleted it
                self.source, self.events, self._read_bytes = None, [], 0
            if size == self._read_bytes:
                return
            content = self.path.read_bytes()[self._read_bytes :]
            whole = content[: content.rfind(b"\n") + 1]
            try:
                lines = list(map(_LINE.validate_json, filter(bytes.strip, whole.splitlines())))
            except ValidationError as error:
                raise MitorayError(
                    f"{self.path}: has a line that mitoray did not write"
                    f" ({error.errors()[0]['msg']}). Remove that line."
                ) from None
            self.source = next((own for own in reversed(lines) if own.kind == "slide"), self.source)
            self.events = self.events + [own for own in lines if own.kind != "slide"]
            self._read_bytes += len(whole)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps all others from writing, with every line read, until the block ends."""
        make_folder(self.path.parent)
        with self._lock, filelock.FileLock(self.path.with_name(f".{self.path.stem}.lock")):
            self.refresh()
            yield

    def append(self, event: Decision | Area | Withdrawal, source: Source) -> None:
        """Writes an event through to the disk. Call it within `hold`."""
        lines: list[BaseModel] = [event] if source == self.source else [source, event]
        try:
            with self.path.open("ab") as file:
                file.truncate(self._read_bytes)
                file.write("".join(f"{line.model_dump_json()}\n" for line in lines).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise MitorayError(
                f"{self.path}: cannot be written ({error.strerror}), so that was not saved. Check"
                " its permissions and the free space."
            ) from None
        self.refresh()

    @property
    def revision(self) -> int:
        """The number of the last event."""
        return self.events[-1].number if self.events else 0

    def list_standing(self) -> list[Decision | Area]:
        """Returns the events that nobody has taken back, the oldest first."""
        events = self.events
        withdrawn = {own.of for own in events if own.kind == "withdrawal"}
        return [own for own in events if own.kind != "withdrawal" and own.number not in withdrawn]

    def list_decisions(self) -> list[Decision]:
        """Returns the latest decision on each cell."""
        standing = self.list_standing()
        return list({(own.x, own.y): own for own in standing if own.kind == "decision"}.values())

    def list_areas(self, kind: AreaKind | None = None) -> list[Area]:
        areas = (own for own in self.list_standing() if own.kind != "decision")
        return [own for own in areas if kind in (None, own.kind)]

    def join_areas(self, kind: AreaKind) -> Any:
        """Returns all areas of a kind as one shape, in pixels. It may be empty."""
        return shapely.union_all([area.shape for area in self.list_areas(kind)])
