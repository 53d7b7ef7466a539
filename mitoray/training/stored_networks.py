"""A finished network in a run: its graph, its weights, its shape and its training curve."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from mitoray.common.curves import Curve
from mitoray.common.device import best_device
from mitoray.common.onnx_runner import Runner
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.manifest import NetworkFiles
from mitoray.pipeline.networks import open_network
from mitoray.segment.settings import SegmenterShape

Shape = TypeVar("Shape", SegmenterShape, BackboneShape)
NOTES = "network.json"


class NetworkNotes(BaseModel, Generic[Shape]):
    shape: Shape
    files: NetworkFiles
    curve: Curve | None


@dataclass
class StoredNetwork(Generic[Shape]):
    folder: Path
    kind: type[Shape]

    @cached_property
    def notes(self) -> NetworkNotes[Shape]:
        text = (self.folder / NOTES).read_bytes()
        return NetworkNotes[self.kind].model_validate_json(text)  # type: ignore[name-defined]

    @property
    def identity(self) -> object:
        """What its outputs depend on. The file's name is the digest of the weights."""
        return self.notes.files.safetensors, self.notes.shape.model_dump()

    @cached_property
    def runner(self) -> Runner:
        return open_network(self.notes.shape, self.notes.files, self.read, best_device())

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def contents(self) -> dict[str, bytes]:
        return {name: self.read(name) for name in self.notes.files.model_dump().values()}
