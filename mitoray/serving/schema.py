"""The answers that only HTTP gives."""

from typing import Literal

from pydantic import BaseModel

from mitoray.pipeline.manifest import Manifest
from mitoray.pipeline.results import Classification


class ModelInfo(BaseModel, frozen=True):
    """Nothing of the training cases, whose names may identify patients.

    `update_refused` says that what now lies at the model's place is broken, and is not served.
    """

    model: str
    positive: tuple[str, ...]
    segmenter: str | None
    backbone: str
    classifiers: list[str]
    threshold: float
    synthetic: bool
    devices: dict[str, str]
    update_refused: bool

    @classmethod
    def of(cls, manifest: Manifest, devices: dict[str, str], update_refused: bool) -> "ModelInfo":
        return cls(
            model=manifest.model_id,
            positive=manifest.positive,
            segmenter=manifest.segmenter.shape.name if manifest.segmenter else None,
            backbone=manifest.backbone.shape.name,
            classifiers=list(dict.fromkeys(member.kind for member in manifest.members)),
            threshold=manifest.decision.threshold,
            synthetic=manifest.origin.synthetic,
            devices=devices,
            update_refused=update_refused,
        )


class NamedClassification(Classification, frozen=True):
    image: str


class Classifications(BaseModel, frozen=True):
    """`results` has a row for each file, in order. A single file's also stands at the top."""

    label: str | None = None
    positive: bool | None = None
    probability: float | None = None
    model: str
    results: list[NamedClassification]


class Health(BaseModel, frozen=True):
    """`replicas` counts those that run, for each half."""

    status: Literal["ok", "unavailable"]
    replicas: dict[str, int]


class Refusal(BaseModel, frozen=True):
    detail: str
