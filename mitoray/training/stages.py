"""What a stage is: a step of a run, whose output is cached under a key."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mitoray.cluster.workers import Workers
from mitoray.inference.bundle import InferenceSettings, Networks
from mitoray.inference.extractor import Extractor
from mitoray.numerics import Curve
from mitoray.storage import compute_key, read_whole, write_atomically
from mitoray.training.activity import Pace
from mitoray.training.config import merge_settings
from mitoray.training.plan import Plan
from mitoray.training.plugins import Plugins
from mitoray.training.run import STAGE_OUTPUT, Record, Run


class Output(BaseModel):
    """What a stage adds to the model: a part of its manifest, its files, and training curves.

    `notes` are for the user, and `details` for later stages alone. In those, "inherited" lists the
    networks that are still the base model's.
    """

    manifest: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    curves: dict[str, Curve] = {}
    notes: list[str] = []
    details: dict[str, Any] = {}

    @classmethod
    def merge(cls, outputs: Iterable["Output"]) -> "Output":
        """Joins outputs. Where two set one key of the manifest, the later wins."""
        whole = cls()
        for output in outputs:
            whole.manifest = merge_settings(whole.manifest, output.manifest)
            whole.files |= output.files
            whole.curves |= output.curves
            whole.notes += output.notes
            whole.details |= output.details
        return whole

    @classmethod
    def read(cls, folder: Path) -> "Output":
        values = json.loads(read_whole(folder / STAGE_OUTPUT))
        values["files"] = {name: read_whole(folder / name) for name in values["files"]}
        return cls(**values)

    def write(self, folder: Path) -> None:
        """Stores the output. Its list of files comes last, and marks the stage as done."""
        for name, content in self.files.items():
            write_atomically(folder / name, content)
        values = self.model_dump(mode="json", exclude={"files"}) | {"files": list(self.files)}
        write_atomically(folder / STAGE_OUTPUT, json.dumps(values, indent=1))

    def keep_segmenter(self) -> "Output":
        """Returns the segmenter alone, with the lowest threshold and with no tissue left out."""
        networks = {"segmenter": self.manifest["networks"]["segmenter"]}
        inference = {"quality": self.settings.quality.without_exclusion().model_dump()}
        return Output(manifest={"networks": networks, "inference": inference}, files=self.files)

    @property
    def settings(self) -> InferenceSettings:
        return InferenceSettings.model_validate(self.manifest.get("inference", {}))

    def is_inherited(self, network: str) -> bool:
        return network in self.details.get("inherited", ())

    def make_extractor(self, device: str) -> Extractor:
        """Returns the networks so far, whole in memory so that they can go to any worker."""
        networks = Networks.model_validate(self.manifest["networks"])
        return Extractor(networks, self.settings, self.files.__getitem__, device)


@dataclass
class Context:
    """Where stages work."""

    run: Run
    record: Record
    workers: Workers
    plugins: Plugins = field(default_factory=Plugins)
    pace: Pace = field(init=False)

    def __post_init__(self) -> None:
        self.pace = Pace(self.run)

    def with_record(self, record: Record) -> "Context":
        """Returns the context of the same command for other stages."""
        other = copy(self)
        other.record = record
        return other

    def folder(self, stage: str) -> Path:
        return self.run.stage_folder(stage, self.record.stage_keys[stage])

    def read_outputs(self, stages: Iterable[str]) -> Output:
        """Joins the outputs of those of the named stages that this run has."""
        present = (stage for stage in stages if stage in self.record.stage_keys)
        return Output.merge(Output.read(self.folder(stage)) for stage in present)


class Stage(ABC):
    """A step of a run. It is redone when its settings, its inputs' keys or its version change.

    `inputs` names the earlier stages that it needs, if the run has them. Raise `version` with any
    change of code that changes the output.
    """

    name: str
    inputs: tuple[str, ...] = ()
    version = 1

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.config = plan.config

    @property
    def is_wanted(self) -> bool:
        return True

    @property
    def needs_ray(self) -> bool:
        """Whether it needs Ray even on one machine."""
        return False

    @abstractmethod
    def describe(self) -> object:
        """Returns the settings and the data that the output depends on, as JSON values."""

    @abstractmethod
    def run(self, inputs: Output, context: Context) -> Output:
        """Does the work."""

    def prepare(self) -> None:  # noqa: B027
        """Does what may fail for want of an input, such as a download, before any stage runs."""

    def estimate_stored_bytes(self) -> int:
        """Returns about how much the stage leaves in the run folder."""
        return 0

    def estimate_tile_bytes(self) -> int:
        """Returns the size of the tile cache that it needs while it runs."""
        return 0


def compute_stage_keys(stages: Sequence[Stage]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for stage in stages:
        inputs = [keys[name] for name in stage.inputs if name in keys]
        keys[stage.name] = compute_key(stage.name, stage.version, stage.describe(), inputs)
    return keys


def estimate_disk(stages: Sequence[Stage]) -> tuple[int, int]:
    """Returns the bytes that stages will store, and those of their largest tile cache."""
    stored = sum(stage.estimate_stored_bytes() for stage in stages)
    return stored, max((stage.estimate_tile_bytes() for stage in stages), default=0)
