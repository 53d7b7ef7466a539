"""A bundle's manifest: everything about a model but its weights."""

from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints

from mitoray.classifiers.settings import MemberKind, Parameters
from mitoray.common.files import key_of
from mitoray.features.columns import Columns
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.familiarity import Home
from mitoray.segment.settings import RefereeShape, SegmenterShape

FORMAT_VERSION = 3

FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.\w+$")]
"""A file inside the bundle. A manifest can name nothing outside it."""


class NetworkFiles(BaseModel, frozen=True):
    """The input is RGB uint8: the normalisation is part of the graph and of the weights."""

    onnx: FileName
    safetensors: FileName


class SegmenterPart(BaseModel, frozen=True):
    shape: SegmenterShape
    files: NetworkFiles
    candidate_logit: float
    alone_logit: float  # its own threshold, for the comparison without a classifier
    weight: float


class RefereePart(BaseModel, frozen=True):
    shape: RefereeShape
    files: NetworkFiles
    weight: float


class BackbonePart(BaseModel, frozen=True):
    shape: BackboneShape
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
        return key_of(self.files, self.decision.model_dump())[:12]
