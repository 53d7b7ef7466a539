"""How the segmenter and its referee are built and trained."""

from typing import ClassVar, Literal

from pydantic import Field

from mitoray.common.settings import Settings

STRIDE_PX = 4
"""The segmenter answers once for each square of this side."""


class SegmenterShape(Settings):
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


class RefereeShape(SegmenterShape):
    crop_um: ClassVar[int] = 16

    name: Literal["lean"] = "lean"
    encoder: str = Field("resnet18.a1_in1k", pattern=r"^[\w.]+$")
    mpp: float = Field(0.25, ge=0.2, le=1.1)
    orientations: Literal[1, 2, 4, 8] = 2


class Schooling(SegmenterShape):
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


class SegmenterSettings(Schooling):
    mine_at: tuple[float, ...] = (0.3, 0.6)
    candidates_per_mitosis: float = Field(8, ge=1)

    def shape(self) -> SegmenterShape:
        return SegmenterShape(**self.model_dump(include=set(SegmenterShape.model_fields)))


class RefereeSettings(RefereeShape, Schooling):
    """With no steps there is no referee."""

    steps: int = Field(0, ge=0)

    def shape(self) -> RefereeShape:
        return RefereeShape(**self.model_dump(include=set(RefereeShape.model_fields)))
