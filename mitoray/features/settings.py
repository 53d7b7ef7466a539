"""How features are taken from a backbone."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from mitoray.common.settings import Settings


class BackboneShape(Settings):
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


class BackboneSettings(BackboneShape):
    weights: str = "pretrained"

    def shape(self) -> BackboneShape:
        return BackboneShape(**self.model_dump(exclude={"weights"}))


class FinetuneSettings(Settings):
    epochs: int = Field(0, ge=0)
    optimiser: Literal["adamax", "adamw"] = "adamax"
    learning_rate: float = Field(2e-3, gt=0)
    batch_size: int = Field(32, ge=2)
    dropout: float = Field(0.2, ge=0, lt=1)
    stain_jitter: float = Field(0.5, ge=0, le=2)
    scoring_share: float = Field(0.2, ge=0.05, le=0.5)
