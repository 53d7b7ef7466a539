"""A run folder: where its parts lie, and the record from which it continues."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.objectives import Metric
from mitoray.evaluation.scores import Evaluation
from mitoray.inference.bundle import MANIFEST, Bundle, open_bundle
from mitoray.numerics import Curve
from mitoray.progress import log
from mitoray.storage import (
    LOCK,
    digest_bytes,
    is_remote,
    lock_folder,
    reach_path,
    read_whole,
    write_atomically,
)
from mitoray.training.plan import Plan

FORMAT_VERSION = 4
RECORD, REPORT, CONFIG = "run.json", "report.html", "config.yaml"
STAGE_OUTPUT, CHECKPOINT = "stage.json", "checkpoint.pt"
DEMO_RESULTS = "detections"


class Tuning(BaseModel):
    """A `tune` command in progress: what it asked for, and the trial counts that complete it."""

    request: str
    targets: dict[str, int]


class Variant(BaseModel, frozen=True):
    """Settings of the stages that a search has tried, their journal, and their untuned score."""

    settings: dict[str, Any]
    journal: str
    score: float | None


class Record(Plan):
    """A plan, and how far it has come.

    `recipe` covers all of `stage_keys`, which are in order. `journal` is the key of the feature
    table, once there is one; it, `metric` and `variants` are those of the latest search. `curves`,
    `quality` and `model_notes` are those of the run's model. A run that `predates_base` goes on
    without a base model, unless it is given one.
    """

    format: Literal["mitoray-run"] = "mitoray-run"
    format_version: int = FORMAT_VERSION
    stage_keys: dict[str, str]
    recipe: str
    varied_from: str = ""  # the recipe that `train` was given, if a search chose other stages
    journal: str = ""
    metric: Metric | None = None
    variants: list[Variant] = []
    tuning: Tuning | None = None
    curves: dict[str, Curve] = {}
    quality: Evaluation | None = None
    model_notes: list[str] = []
    predates_base: bool = False
    synthetic: bool = False  # it is the demo of mitoray 0.3.0, on generated tissue

    @property
    def search_metric(self) -> Metric:
        return self.metric or Metric.usual(bool(self.training.fields))

    def list_notes(self) -> list[str]:
        return self.model_notes + super().list_notes()


def read_record(path: Path) -> Record:
    try:
        values = json.loads(read_whole(path))
        if values["format"] == "mitoray-run" and values["format_version"] > FORMAT_VERSION:
            raise MitorayError(f"{path.parent}: was made by a newer mitoray. Upgrade mitoray.")
        if values["format_version"] < FORMAT_VERSION:
            from mitoray.training.migration import migrate_record

            return migrate_record(values, path.parent)
        return Record.model_validate(values)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path.parent}: is not a mitoray run (it has no valid {path.name})."
            " Name a folder that 'mitoray train' made, or a new one for --out."
        ) from None


def format_config(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _is_harmless(path: Path) -> bool:
    """Tells whether a file may be there before the record is, as the demo's results may."""
    return path.name in (DEMO_RESULTS, LOCK, ".DS_Store", ".gitkeep") or path.match(".*.draft")


class Run:
    """The paths within a run folder, and its records. Runs may share a `feature_folder`."""

    def __init__(self, folder: str | Path, feature_folder: Path | None = None) -> None:
        self.folder = reach_path(folder)
        self.feature_folder = feature_folder or self.folder / "features"
        self.record_path = self.folder / RECORD
        self.pending_path = self.folder / "pending.json"
        self.bundle_folder = self.folder / "bundle"
        self.report_path = self.folder / REPORT

    def check_writable(self) -> None:
        """Refuses a folder that is not new, empty or a run."""
        if self.record_path.is_file():
            self.record()
        elif self.folder.is_file() or not all(map(_is_harmless, self.folder.glob("*"))):
            raise UsageError(
                f"{self.folder}: holds something that is not a mitoray run."
                " Give --out a new or empty folder."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        with lock_folder(self.folder):
            if not is_remote(self.folder):
                self._remove_drafts()
            yield

    def record(self) -> Record:
        """Reads the record of the run's bundle or, before it has one, of its first training."""
        return read_record(self.record_path)

    @property
    def predates_base(self) -> bool:
        return self.record_path.exists() and self.record().predates_base

    def read_pending(self) -> Record | None:
        """Reads the record of a later training that has not finished, if there is one."""
        return read_record(self.pending_path) if self.pending_path.exists() else None

    def note_progress(self, record: Record) -> None:
        """Stores the record of a training at work, without touching that of a finished one."""
        if self.bundle():
            write_atomically(self.pending_path, record.model_dump_json())
        else:
            self.commit(record)

    def forget_pending(self) -> None:
        self.pending_path.unlink(missing_ok=True)

    def commit(self, record: Record) -> None:
        """Makes `record` the run's own. A config.yaml that was edited is first set aside."""
        path = self.folder / CONFIG
        text = format_config(record.config.model_dump(mode="json"))
        stored = ""
        if self.record_path.exists():
            stored = format_config(self.read_raw_record()["config"])
        write_atomically(self.record_path, record.model_dump_json())
        if path.exists() and stored == text:
            return
        if path.exists() and (content := read_whole(path)) != stored.encode():
            kept = self.folder / f"config-edited-{digest_bytes(content)[:6]}.yaml"
            write_atomically(kept, content)
            log.warning(f"{path}: had been edited. That version is kept as {kept.name}.")
        write_atomically(path, text)

    def read_raw_record(self) -> dict[str, Any]:
        """Returns the record as it is stored, in whatever format version."""
        return json.loads(read_whole(self.record_path))

    def stage_folder(self, stage: str, key: str) -> Path:
        return self.folder / stage / key

    def is_done(self, stage: str, key: str) -> bool:
        return (self.stage_folder(stage, key) / STAGE_OUTPUT).exists()

    def journal_folder(self, key: str) -> Path:
        return self.folder / "search" / key

    def model_folder(self, model_id: str) -> Path:
        return self.folder / "models" / model_id

    def find_tile_folder(self, address: str | None) -> Path | None:
        """Returns the tile cache's place in the run, if the workers can read it there quickly."""
        return None if address or is_remote(self.folder) else self.folder.absolute() / "tiles"

    def bundle(self) -> Bundle | None:
        return open_bundle(self.bundle_folder) if (self.bundle_folder / MANIFEST).exists() else None

    def _remove_drafts(self) -> None:
        """Removes what a killed command left. Other folders may be another command's, at work."""
        records = [read_record(p) for p in (self.record_path, self.pending_path) if p.exists()]
        own = {
            "models",
            "bundle",
            "tiles",
            *(stage for record in records for stage in record.stage_keys),
        }
        for pattern in ".*.draft", *(f"{folder}/**/.*.draft" for folder in own):
            for draft in list(self.folder.glob(pattern)):
                draft.unlink()
