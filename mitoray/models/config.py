"""How the networks are built and trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, StringConstraints, model_validator

from mitoray.settings import Settings

STRIDE_PX = 4
"""The segmenter answers once for each square of this side."""


class SegmenterConfig(Settings):
    """What it takes to build the network again from its weights."""

    crop_um: ClassVar[int] = 32

    name: Literal["lean", "unet", "pspnet"] = "lean"
    encoder: str = Field("mobilenetv3_large_100.ra_in1k", pattern=r"^[\w.]+$")
    channels: int = Field(32, ge=4)
    mpp: float = Field(0.5, ge=0.2, le=1.1)

    @property
    def grid_px(self) -> int:
        """Inputs are multiples of this: the deepest stride, or the pyramid's six bins of it."""
        return 96 if self.name == "pspnet" else 16

    @property
    def margin_px(self) -> int:
        """How far past its core a tile is read, so that no seam shows."""
        return 48 if self.name == "lean" else 96

    @property
    def cell_um(self) -> float:
        return STRIDE_PX * self.mpp

    @property
    def crop_px(self) -> int:
        """The side of a training crop, rounded up to the grid."""
        return -(-round(self.crop_um / self.mpp) // self.grid_px) * self.grid_px


class SecondStageConfig(SegmenterConfig):
    crop_um: ClassVar[int] = 16

    name: Literal["lean"] = "lean"
    encoder: str = Field("resnet18.a1_in1k", pattern=r"^[\w.]+$")
    mpp: float = Field(0.25, ge=0.2, le=1.1)
    orientations: Literal[1, 2, 4, 8] = 2


class TrainingSettings(SegmenterConfig):
    """What training either network takes."""

    weights: str = "pretrained"
    steps: int = Field(2000, ge=1)
    batch_size: int | None = Field(None, ge=2)
    learning_rate: float = Field(2e-3, gt=0)
    stain_jitter: float = Field(1.0, ge=0, le=2)

    @property
    def crops_per_step(self) -> int:
        """PSPNet's crops have twice the area, so half as many cost about the same."""
        return self.batch_size or (16 if self.name == "pspnet" else 32)


class SegmenterSettings(TrainingSettings):
    mine_at: tuple[float, ...] = (0.3, 0.6)
    candidates_per_mitosis: float = Field(8, ge=1)

    def shape(self) -> SegmenterConfig:
        return SegmenterConfig(**self.model_dump(include=set(SegmenterConfig.model_fields)))


class SecondStageSettings(SecondStageConfig, TrainingSettings):
    """With no steps there is no referee."""

    steps: int = Field(0, ge=0)

    def shape(self) -> SecondStageConfig:
        return SecondStageConfig(**self.model_dump(include=set(SecondStageConfig.model_fields)))


class BackboneConfig(Settings):
    """What it takes to build the network again from its weights."""

    name: str = "resnet50.a1_in1k"
    arguments: dict[str, Any] = {}
    layers: tuple[int, ...] | None = Field(None, min_length=1)
    patch_px: int = Field(64, ge=32, le=1024)
    mpp: float = Field(0.25, ge=0.03, le=1.1)
    pool_um: tuple[float, ...] = Field((8.0,), min_length=1)
    neck: bool = False
    orientations: Literal[1, 2, 4, 8] = 1

    @model_validator(mode="after")
    def _positive_windows(self) -> Self:
        if min(self.pool_um) <= 0:
            raise ValueError("each of pool_um must be above 0")
        return self


class BackboneSettings(BackboneConfig):
    weights: str = "pretrained"

    def shape(self) -> BackboneConfig:
        return BackboneConfig(**self.model_dump(exclude={"weights"}))


class FinetuneSettings(Settings):
    epochs: int = Field(0, ge=0)
    optimiser: Literal["adamax", "adamw"] = "adamax"
    learning_rate: float = Field(2e-3, gt=0)
    batch_size: int = Field(32, ge=2)
    dropout: float = Field(0.2, ge=0, lt=1)
    stain_jitter: float = Field(0.5, ge=0, le=2)
    scoring_share: float = Field(0.2, ge=0.05, le=0.5)


ALL = "all"
Columns = tuple[tuple[int, int, int], ...]
"""Ranges, as start, stop and step. None at all stands for every column."""


def select_columns(features: np.ndarray, columns: Columns) -> np.ndarray:
    if not columns:
        return features
    return np.concatenate([features[:, slice(*part)] for part in columns], axis=1)


@dataclass(frozen=True)
class FeatureLayout:
    """Layer after layer, each channel with its pools side by side; then the neck's, if any."""

    layers: Sequence[int] = ()
    channels: Sequence[int] = ()
    pools_um: Sequence[float] = ()
    width: int = 0

    def columns(self, layer: object, pool_um: object) -> Columns:
        """Of one layer or `ALL`, and of one pool or `ALL`. The neck's are always among them."""
        if layer == pool_um == ALL:
            return ()
        count = len(self.pools_um)
        first, step = (0, 1) if pool_um == ALL else (self.pools_um.index(pool_um), count)
        edges = (count * np.cumsum([0, *self.channels])).tolist()
        parts = [
            (start + first, stop, step)
            for own, start, stop in zip(self.layers, edges, edges[1:], strict=False)
            if layer in (ALL, own)
        ]
        return (*parts, (edges[-1], self.width, 1)) if edges[-1] < self.width else tuple(parts)


FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.\w+$")]
"""A file inside the bundle. A manifest can name nothing outside it."""


class NetworkFiles(BaseModel, frozen=True):
    """The input is RGB uint8: the normalisation is part of the graph and of the weights."""

    onnx: FileName
    safetensors: FileName
