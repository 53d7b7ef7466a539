"""A model on disk: files named by their content, and a manifest that is written last."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mitoray.classifiers.kinds import MemberKind, Parameters
from mitoray.errors import MitorayError, UsageError
from mitoray.inference.familiarity import Home
from mitoray.models.config import (
    BackboneConfig,
    Columns,
    FileName,
    NetworkFiles,
    SecondStageConfig,
    SegmenterConfig,
)
from mitoray.storage import compute_key, digest_bytes, link_or_copy, reach_path, write_atomically

FORMAT_VERSION = 3


class SegmenterPart(BaseModel, frozen=True):
    shape: SegmenterConfig
    files: NetworkFiles
    candidate_logit: float
    alone_logit: float  # its own threshold, for the comparison without a classifier
    weight: float


class RefereePart(BaseModel, frozen=True):
    shape: SecondStageConfig
    files: NetworkFiles
    weight: float


class BackbonePart(BaseModel, frozen=True):
    shape: BackboneConfig
    files: NetworkFiles


class Member(BaseModel, frozen=True):
    """It sees `columns` of the features, and has `share` in the members' weighted mean."""

    kind: MemberKind
    file: FileName
    parameters: Parameters
    columns: Columns = ()
    share: float = 1.0


class Decision(BaseModel, frozen=True):
    """probability = sigmoid(slope * score + intercept); positive from `threshold` upward."""

    slope: float
    intercept: float
    threshold: float


class Origin(BaseModel, frozen=True):
    """What the model has seen, and how it was chosen."""

    cases: list[str]
    images: list[str]
    synthetic: bool
    recipe: str
    study: str
    search_score: float | None
    versions: dict[str, str]


class Manifest(BaseModel, frozen=True):
    format: Literal["mitoray-bundle"] = "mitoray-bundle"
    format_version: int = FORMAT_VERSION
    positive: tuple[str, ...]
    segmenter: SegmenterPart | None
    referee: RefereePart | None = None
    backbone: BackbonePart
    members: list[Member]
    decision: Decision
    origin: Origin
    homes: list[Home] = []

    @property
    def files(self) -> list[str]:
        networks = [part.files for part in (self.segmenter, self.referee, self.backbone) if part]
        names = [name for files in networks for name in (files.onnx, files.safetensors)]
        return names + [member.file for member in self.members]

    @property
    def model_id(self) -> str:
        return compute_key(self.files, self.decision.model_dump())[:12]


MANIFEST = "manifest.json"


def file_name(role: str, content: bytes, suffix: str) -> str:
    return f"{role}-{digest_bytes(content)}{suffix}"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    contents: Mapping[str, bytes] | None = None

    def in_memory(self) -> "Bundle":
        """With all its files, for a node that does not see its folder."""
        return replace(self, contents={name: self.read(name) for name in self.manifest.files})

    def read(self, name: str) -> bytes:
        """The content of one of the bundle's files, checked against its name."""
        if self.contents is not None:
            return self.contents[name]
        path = self.folder / name
        content = path.read_bytes() if path.is_file() else b""
        if file_name(name.partition("-")[0], content, path.suffix) != name:
            raise MitorayError(f"{path}: is missing or damaged. Copy the whole bundle again.")
        return content


def open_bundle(model: str | Path) -> Bundle:
    """`model` is a bundle, or a run folder with one."""
    place = reach_path(model)
    for folder in (place, place / "bundle"):
        if (folder / MANIFEST).is_file():
            return Bundle(folder, _read_manifest(folder / MANIFEST))
    raise UsageError(
        f"{model}: holds no trained model. Name a bundle or a finished run; to finish an"
        " interrupted run, repeat its 'mitoray train' command."
    )


def _read_manifest(path: Path) -> Manifest:
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise MitorayError(f"{path}: was written by a newer mitoray. Upgrade mitoray.")
        return Manifest.model_validate(values)
    except (ValueError, KeyError, TypeError):
        raise MitorayError(
            f"{path}: is damaged, or no mitoray manifest. Copy the whole bundle again."
        ) from None


def write_bundle(folder: Path, manifest: Manifest, contents: Mapping[str, bytes]) -> Bundle:
    """Writes a bundle. The folder holds a whole model throughout: the old one, then the new."""
    for name in manifest.files:
        write_atomically(folder / name, contents[name])
    return _complete(folder, manifest)


def copy_bundle(bundle: Bundle, folder: Path) -> None:
    """As `write_bundle`, from a bundle on disk, whose files the copy shares where it can."""
    if (folder / MANIFEST).exists() and open_bundle(folder).manifest == bundle.manifest:
        return
    for name in bundle.manifest.files:
        link_or_copy(bundle.folder / name, folder / name)
    _complete(folder, bundle.manifest)


def _complete(folder: Path, manifest: Manifest) -> Bundle:
    before = open_bundle(folder).manifest.files if (folder / MANIFEST).exists() else []
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1))
    for name in set(before) - set(manifest.files):
        (folder / name).unlink(missing_ok=True)
    return Bundle(folder, manifest)
