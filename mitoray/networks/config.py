"""How the networks are built, trained and stored.

A `Config` is what it takes to build a network again from its weights. `Settings` add its training.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StringConstraints,
    ValidationError,
    WrapValidator,
)

from mitoray.errors import UsageError
from mitoray.settings import Settings

STRIDE_PX = 4
"""The segmenter gives one logit for each square of this side."""

ALL = "all"
Columns = tuple[tuple[int, int, int], ...]
"""Ranges of feature columns, as start, stop and step. None at all stands for every column."""

PatchSize = tuple[int, float]
"""A square's side in pixels, and its micrometres per pixel."""

FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.\w+$")]
"""A file inside a bundle. A manifest can name nothing outside it."""


def _check_steps(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("it must be a whole number or 'auto'") from None


Steps = Annotated[NonNegativeInt | Literal["auto"], WrapValidator(_check_steps)]


class SegmenterConfig(Settings):
    crop_um: ClassVar[int] = 32

    name: Literal["lean", "unet", "pspnet"] = "lean"
    encoder: str = Field("mobilenetv3_large_100.ra_in1k", pattern=r"^[\w.]+$")
    channels: int = Field(32, ge=4)
    mpp: float = Field(0.5, ge=0.2, le=1.1)

    @property
    def grid_px(self) -> int:
        """What inputs are multiples of: the deepest stride, or the pyramid's six bins of it."""
        return 96 if self.name == "pspnet" else 16

    @property
    def margin_px(self) -> int:
        """How far past its core a tile is read, so that no seam shows."""
        return 48 if self.name == "lean" else 96

    @property
    def cell_um(self) -> float:
        return STRIDE_PX * self.mpp

    @property
    def patch_size(self) -> PatchSize:
        """The size of a training crop, rounded up to the grid."""
        return -(-round(self.crop_um / self.mpp) // self.grid_px) * self.grid_px, self.mpp


class RefereeConfig(SegmenterConfig):
    """A segmenter that judges each candidate from close up. Only models of mitoray 0.3 have one."""

    crop_um: ClassVar[int] = 16

    mpp: float = 0.25
    orientations: Literal[1, 2, 4, 8] = 2


class SegmenterSettings(SegmenterConfig):
    """`steps: auto` follows the data's size. Only a base model's segmenter can do with none."""

    weights: str = "pretrained"
    steps: Steps = "auto"
    batch_size: int | None = Field(None, ge=2)
    learning_rate: float = Field(2e-3, gt=0)
    stain_jitter: float = Field(1.0, ge=0, le=2)
    mine_at: tuple[float, ...] = (0.3, 0.6)
    candidates_per_mitosis: float = Field(8, ge=1)
    validation_share: float = Field(0.2, ge=0, le=0.5)

    @property
    def crops_per_step(self) -> int:
        """The batch size. PSPNet's crops have twice the area, so it takes half as many."""
        return self.batch_size or (16 if self.name == "pspnet" else 32)


class _BackboneShape(Settings):
    name: str = "resnet50.a1_in1k"
    arguments: dict[str, Any] = {}
    layers: tuple[int, ...] | None = Field(None, min_length=1)
    patch_px: int = Field(64, ge=32, le=1024)
    mpp: float = Field(0.25, ge=0.03, le=1.1)
    pool_um: tuple[PositiveFloat, ...] = Field((8.0,), min_length=1)
    neck: bool = False
    orientations: Literal[1, 2, 4, 8] = 1

    @property
    def patch_size(self) -> PatchSize:
        return self.patch_px, self.mpp


class BackboneConfig(_BackboneShape):
    """With `logit`, the features are followed by the network's own logit for a mitosis."""

    logit: bool = False


class BackboneSettings(_BackboneShape):
    weights: str = "pretrained"


class FinetuneSettings(Settings):
    """`epochs` fine-tune as the papers do, for the features alone. `steps` also train a logit."""

    epochs: int = Field(0, ge=0)
    steps: Steps = 0
    optimiser: Literal["adamax", "adamw"] = "adamax"
    learning_rate: float = Field(2e-3, gt=0)
    batch_size: int = Field(32, ge=2)
    dropout: float = Field(0.2, ge=0, lt=1)
    stain_jitter: float = Field(0.5, ge=0, le=2)
    scoring_share: float = Field(0.2, ge=0.05, le=0.5)


class StoredNetwork(BaseModel, frozen=True):
    """A network's files. Its input is RGB uint8: the normalisation is part of both."""

    config: Any
    onnx: FileName
    safetensors: FileName


class StoredSegmenter(StoredNetwork, frozen=True):
    config: SegmenterConfig


class StoredReferee(StoredNetwork, frozen=True):
    config: RefereeConfig


class StoredBackbone(StoredNetwork, frozen=True):
    config: BackboneConfig
    channels: tuple[int, ...] = ()  # of each layer, for the search


@dataclass(frozen=True)
class FeatureLayout:
    """Which columns of the features come from which layer and pool.

    Layer follows layer, each channel with its pools side by side. The neck's come last.
    """

    layers: Sequence[int] = ()
    channels: Sequence[int] = ()
    pools_um: Sequence[float] = ()
    width: int = 0

    def columns(self, layer: object, pool_um: object) -> Columns:
        """Returns the columns of one layer or `ALL` and of one pool or `ALL`, and the neck's."""
        if layer == pool_um == ALL:
            return ()
        for name, own, cached in ("layer", layer, self.layers), ("pool_um", pool_um, self.pools_um):
            if own not in (ALL, *cached):
                raise UsageError(
                    f"classifier.{name} is {own}. Use '{ALL}' or one of {list(cached)}."
                )
        count = len(self.pools_um)
        first, step = (0, 1) if pool_um == ALL else (self.pools_um.index(pool_um), count)
        edges = (count * np.cumsum([0, *self.channels])).tolist()
        parts = [
            (start + first, stop, step)
            for own, start, stop in zip(self.layers, edges, edges[1:], strict=False)
            if layer in (ALL, own)
        ]
        return (*parts, (edges[-1], self.width, 1)) if edges[-1] < self.width else tuple(parts)


def select_columns(features: np.ndarray, columns: Columns) -> np.ndarray:
    if not columns:
        return features
    return np.concatenate([features[:, slice(*part)] for part in columns], axis=1)
