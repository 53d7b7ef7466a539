"""A finished network in a run: its graph, its weights, its shape and its training curve."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from mitoray.common.curves import Curve
from mitoray.common.files import write_atomically
from mitoray.common.onnx_runner import Runner
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.manifest import NetworkFiles
from mitoray.pipeline.networks import open_network
from mitoray.segment.settings import RefereeShape, SegmenterShape

Shape = TypeVar("Shape", RefereeShape, SegmenterShape, BackboneShape)
NOTES = "network.json"


class NetworkNotes(BaseModel, Generic[Shape]):
    """`channels` are those of each of a backbone's layers."""

    shape: Shape
    files: NetworkFiles
    curve: Curve | None
    channels: tuple[int, ...] = ()


class SegmenterNotes(NetworkNotes[SegmenterShape]):
    pass


class RefereeNotes(NetworkNotes[RefereeShape]):
    pass


class BackboneNotes(NetworkNotes[BackboneShape]):
    pass


NOTES_OF: dict[type, Any] = {
    SegmenterShape: SegmenterNotes,
    RefereeShape: RefereeNotes,
    BackboneShape: BackboneNotes,
}
"""Named classes, which unlike a generic's instances can be sent to a worker."""


@dataclass
class Network(Generic[Shape]):
    """Whole in memory, so it can go to and from a node that does not see the run."""

    notes: NetworkNotes[Shape]
    contents: dict[str, bytes]
    device: str = "cpu"

    @cached_property
    def runner(self) -> Runner:
        notes = self.notes
        return open_network(notes.shape, notes.files, self.contents.__getitem__, self.device)


def is_stored(folder: Path) -> bool:
    return (folder / NOTES).exists()


@dataclass
class StoredNetwork(Generic[Shape]):
    folder: Path
    kind: type[Shape]

    @cached_property
    def notes(self) -> NetworkNotes[Shape]:
        return NOTES_OF[self.kind].model_validate_json((self.folder / NOTES).read_bytes())

    @cached_property
    def identity(self) -> object:
        """What its outputs depend on. The file's name is the digest of the weights."""
        return self.notes.files.safetensors, self.notes.shape.model_dump()

    def load(self, device: str = "cpu") -> Network[Shape]:
        names = self.notes.files.model_dump().values()
        contents = {name: (self.folder / name).read_bytes() for name in names}
        return Network(self.notes, contents, device)

    def store(self, network: Network[Shape]) -> None:
        """The notes come last: without them there is no network."""
        for name, content in network.contents.items():
            write_atomically(self.folder / name, content)
        write_atomically(self.folder / NOTES, network.notes.model_dump_json(indent=1))
