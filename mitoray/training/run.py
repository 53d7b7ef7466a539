"""A run folder: where its parts lie, and the record from which it continues."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from mitoray.data.samples import Dataset, Sample
from mitoray.errors import MitorayError, UsageError
from mitoray.geometry import as_points
from mitoray.inference.bundle import MANIFEST, Bundle, open_bundle
from mitoray.io.regions import Region
from mitoray.progress import log
from mitoray.storage import (
    LOCK,
    StoredPath,
    digest_bytes,
    is_remote,
    lock_folder,
    reach_path,
    read_whole,
    write_atomically,
)
from mitoray.training.config import Config
from mitoray.training.plan import Plan

FORMAT_VERSION = 3
RECORD, REPORT, CONFIG = "run.json", "report.html", "config.yaml"
DEMO_DATA = "synthetic-tissue"
STAGES = ("segmenter", "referee", "backbone", "features", "search", "models", "bundle")


class StoredSample(BaseModel):
    path: StoredPath
    digest: str
    case: str
    mpp: float
    size_px: tuple[int, int]
    mitoses_um: list[tuple[float, float]]
    lookalikes_um: list[tuple[float, float]]
    is_patch: bool
    outlines_um: list[list[tuple[float, float]]] = []
    region: Region | None = None

    @classmethod
    def of(cls, sample: Sample) -> "StoredSample":
        marks = {name: getattr(sample, name).tolist() for name in ("mitoses_um", "lookalikes_um")}
        marks["outlines_um"] = [outline.tolist() for outline in sample.outlines_um]
        return cls.model_validate(vars(sample) | marks | {"path": sample.path.absolute()})

    def sample(self) -> Sample:
        marks = {name: as_points(getattr(self, name)) for name in ("mitoses_um", "lookalikes_um")}
        values: dict[str, Any] = dict(self) | marks
        values["outlines_um"] = tuple(map(as_points, self.outlines_um))
        return Sample(**values)


class Tuning(BaseModel):
    """A `tune` command in progress: what it asked for, and the trial counts that complete it."""

    request: str
    targets: dict[str, int]


class Record(BaseModel):
    format: Literal["mitoray-run"] = "mitoray-run"
    format_version: int = FORMAT_VERSION
    config: Config
    positive: tuple[str, ...]
    synthetic: bool
    segmenter_key: str | None
    backbone_key: str
    referee_key: str | None = None
    study: str | None = None
    tuning: Tuning | None = None
    training: list[StoredSample]
    test: list[StoredSample]

    @classmethod
    def of(cls, plan: Plan) -> "Record":
        """Its paths are absolute, so that they hold in any process."""
        config = plan.config.model_copy(
            update={
                key: tuple(f.model_copy(update={"path": f.path.absolute()}) for f in folders)
                for key, folders in (("data", plan.config.data), ("test", plan.config.test))
            }
        )
        return cls(
            config=config,
            positive=plan.training.positive,
            synthetic=plan.synthetic,
            segmenter_key=plan.segmenter_key,
            backbone_key=plan.backbone_key,
            referee_key=plan.referee_key,
            training=[StoredSample.of(sample) for sample in plan.training.samples],
            test=[StoredSample.of(sample) for sample in plan.test.samples],
        )

    def plan(self) -> Plan:
        training, test = (
            Dataset(tuple(stored.sample() for stored in part), self.positive)
            for part in (self.training, self.test)
        )
        keys = self.segmenter_key, self.backbone_key, self.referee_key
        return Plan(self.config, training, test, self.synthetic, *keys)


def read_record(path: Path) -> Record:
    try:
        values = json.loads(read_whole(path))
        if values["format"] == "mitoray-run" and values["format_version"] > FORMAT_VERSION:
            raise MitorayError(f"{path.parent}: was made by a newer mitoray. Upgrade mitoray.")
        return Record.model_validate(values)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path.parent}: is not a mitoray run (it has no valid {path.name})."
            " Name a folder that 'mitoray train' made, or a new one for --out."
        ) from None


def config_text(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _is_harmless(path: Path) -> bool:
    """What may be there before the record is: the demo draws its data first."""
    return path.name in (DEMO_DATA, LOCK, ".DS_Store", ".gitkeep") or path.match(".*.draft")


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = reach_path(folder)
        self.record_path = self.folder / RECORD
        self.pending_path = self.folder / "pending.json"
        self.bundle_folder = self.folder / "bundle"
        self.report_path = self.folder / REPORT

    def check_writable(self) -> None:
        """The folder must be new, empty or a run."""
        if self.record_path.is_file():
            self.record()
        elif self.folder.is_file() or not all(map(_is_harmless, self.folder.glob("*"))):
            raise UsageError(
                f"{self.folder}: holds something that is not a mitoray run."
                " Give --out a new or empty folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock_folder(self.folder):
            if not is_remote(self.folder):
                # Left by a killed command. Other folders may be another command's, at work.
                patterns = (".*.draft", *(f"{stage}/**/.*.draft" for stage in STAGES))
                for draft in [path for pattern in patterns for path in self.folder.glob(pattern)]:
                    (shutil.rmtree if draft.is_dir() else Path.unlink)(draft)
            yield

    def record(self) -> Record:
        """The record of the run's bundle or, before it has one, of its first training."""
        return read_record(self.record_path)

    def pending(self) -> Record | None:
        """The record of a later training that has not finished."""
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
        path, text = self.folder / CONFIG, config_text(record.config)
        stored = config_text(self.record().config) if self.record_path.exists() else None
        write_atomically(self.record_path, record.model_dump_json())
        if path.exists() and stored == text:
            return
        if path.exists() and (content := read_whole(path)) != (stored or "").encode():
            kept = self.folder / f"config-edited-{digest_bytes(content)[:6]}.yaml"
            write_atomically(kept, content)
            log.warning(f"{path}: had been edited. That version is kept as {kept.name}.")
        write_atomically(path, text)

    def stage(self, name: str, key: str) -> Path:
        return self.folder / name / key

    def bundle(self) -> Bundle | None:
        return open_bundle(self.bundle_folder) if (self.bundle_folder / MANIFEST).exists() else None
