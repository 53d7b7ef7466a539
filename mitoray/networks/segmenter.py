"""The segmenter: a timm encoder and one of three decoders, from pixels to a map of logits."""

from collections.abc import Sequence
from functools import partial

import torch
from segmentation_models_pytorch.base import SegmentationHead
from segmentation_models_pytorch.base.modules import Conv2dReLU
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from segmentation_models_pytorch.encoders import TimmUniversalEncoder
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torch.nn import functional

from mitoray.networks.config import SegmenterConfig
from mitoray.networks.weights import Normalise, build_with_weights

DEEPEST_STRIDE = 16


class LocalSqueezeExcite(nn.Module):
    """Squeeze-and-excite over a neighbourhood, in place of the whole input.

    The stock block averages over whatever it is given, so a cell would score differently in a
    training crop, a field and a tile.
    """

    def __init__(self, block: SqueezeExcite, cell: int) -> None:
        super().__init__()
        self.excite = nn.Sequential(block.conv_reduce, block.act1, block.conv_expand, block.gate)
        self.cell = cell

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Pooling and enlarging commute with the 1 x 1 convolutions, so both are done on the few
        # squeezed channels. On all of them, they take a quarter of ONNX Runtime's time.
        reduce, activate, expand, gate = self.excite
        assert isinstance(reduce, nn.Conv2d)
        kernel = reduce.weight.repeat(1, 1, self.cell, self.cell) / self.cell**2
        cells = functional.conv2d(x, kernel, reduce.bias, self.cell)
        cells = activate(functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False))
        if self.cell > 1:
            cells = functional.interpolate(cells, None, self.cell)
        scaled: torch.Tensor = x * gate(expand(cells))
        return scaled


def build_encoder(name: str, weights: str, shallow: bool) -> TimmUniversalEncoder:
    """Builds a timm encoder that ends at stride 16, and does not depend on the tile's size.

    `shallow` stops at the first stage of that stride, which halves MobileNetV3's time.
    """
    build = partial(TimmUniversalEncoder, name, depth=4)
    encoder = build_with_weights(build, name, weights, "segmenter")
    model = encoder.model
    if stages := getattr(model, "_stage_out_idx", None):
        # The EfficientNet family runs its later stages even when no output needs them.
        model.blocks = model.blocks[: max(stages)]
        if shallow:
            for later in range(sorted(stages)[-2] + 1, max(stages)):
                model.blocks[later] = nn.Identity()
    sides: dict[nn.Module, int] = {}
    hooks = [
        block.register_forward_pre_hook(lambda block, x: sides.update({block: x[0].shape[-1]}))
        for block in model.modules()
        if isinstance(block, SqueezeExcite)
    ]
    with torch.no_grad():
        maps = encoder.eval()(torch.zeros(1, 3, 4 * DEEPEST_STRIDE, 4 * DEEPEST_STRIDE))
    encoder.map_channels = [level.shape[1] for level in maps[-3:]]
    for hook in hooks:
        hook.remove()
    for path, block in list(model.named_modules()):
        if block in sides:
            model.set_submodule(path, LocalSqueezeExcite(block, sides[block] // 4))
    return encoder


def _convolution(inputs: int, outputs: int, depthwise: bool = False) -> nn.Module:
    side, groups = (3, inputs) if depthwise else (1, 1)
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class LeanDecoder(nn.Module):
    """A U-Net decoder of separable convolutions, with a fifteenth of the plain one's arithmetic."""

    def __init__(self, encoder_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        fine, middle, deep = encoder_channels
        self.top = _convolution(deep, channels)
        self.levels = nn.ModuleList(
            nn.Sequential(_convolution(both, both, depthwise=True), _convolution(both, channels))
            for both in (channels + middle, channels + fine)
        )

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        x = self.top(maps[-1])
        for level, skip in zip(self.levels, maps[-2::-1], strict=True):
            x = level(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], dim=1))
        return x


class UnetDecoder(nn.Module):
    """The U-Net decoder, from strides 16 to 4. A detector does not need the two finer levels."""

    def __init__(self, encoder_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        fine, middle, deep = encoder_channels
        self.blocks = nn.ModuleList(
            [UnetDecoderBlock(deep, middle, channels), UnetDecoderBlock(channels, fine, channels)]
        )

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        x = maps[-1]
        for block, skip in zip(self.blocks, maps[-2::-1], strict=True):
            x = block(x, skip.shape[2], skip.shape[3], skip)
        return x


BINS = (1, 2, 6)
WINDOW_CELLS = 6


def _upsample(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x if factor == 1 else functional.interpolate(x, scale_factor=factor, mode="bilinear")


class MaxPyramid(nn.Module):
    """Pools each window of 6 x 6 cells to 1, 2 and 6 bins a side.

    A training crop is one window, as in the paper. A larger input is many windows, so that a bin
    covers the same tissue whatever the size of the tile.
    """

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Conv2dReLU(in_channels, channels, 1) for _ in BINS)
        self.reduce = Conv2dReLU(in_channels + len(BINS) * channels, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [x]
        for bins, branch in zip(BINS, self.branches, strict=True):
            cells = WINDOW_CELLS // bins
            levels.append(_upsample(branch(functional.max_pool2d(x, cells)), cells))
        return self.reduce(torch.cat(levels, dim=1))


class AttentionGate(nn.Module):
    """Weighs each place of an encoder level by how well it agrees with the pyramid's context."""

    def __init__(self, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.skip = nn.Conv2d(skip_channels, channels // 2, 1)
        self.context = nn.Conv2d(channels, channels // 2, 1)
        self.weigh = nn.Sequential(nn.ReLU(), nn.Conv2d(channels // 2, 1, 1), nn.Sigmoid())

    def forward(self, skip: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        return skip * self.weigh(self.skip(skip) + self.context(context))


class PspDecoder(nn.Module):
    """The modified PSPNet of AHBATL-MNC: a max-pool pyramid, attention gates and three levels.

    Each level joins its gated features, the pyramid's output and the level below it.
    """

    def __init__(self, encoder_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        deep_first = encoder_channels[::-1]
        self.pyramid = MaxPyramid(deep_first[0], channels)
        self.gates = nn.ModuleList(AttentionGate(count, channels) for count in deep_first)
        self.levels = nn.ModuleList(
            nn.Sequential(
                Conv2dReLU(count + channels * (2 if level else 1), channels, 1),
                Conv2dReLU(channels, channels, 3, padding=1),
            )
            for level, count in enumerate(deep_first)
        )

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        pyramid = self.pyramid(maps[-1])
        below: list[torch.Tensor] = []
        for level, skip in enumerate(maps[::-1]):
            context = _upsample(pyramid, 2**level)
            joined = [self.gates[level](skip, context), context, *(_upsample(x, 2) for x in below)]
            below = [self.levels[level](torch.cat(joined, dim=1))]
        return below[0]


DECODERS = {"lean": LeanDecoder, "unet": UnetDecoder, "pspnet": PspDecoder}
PRIOR_LOGIT = -4.0


class SegmenterNetwork(nn.Module):
    def __init__(self, config: SegmenterConfig, weights: str = "random") -> None:
        super().__init__()
        self.config = config
        self.encoder = build_encoder(config.encoder, weights, config.name == "lean")
        expected = self.encoder.model.pretrained_cfg
        self.normalise = Normalise(expected["mean"], expected["std"])
        self.decoder = DECODERS[config.name](self.encoder.map_channels, config.channels)
        self.head = SegmentationHead(config.channels, 1, kernel_size=1)
        nn.init.constant_(self.head[0].bias, PRIOR_LOGIT)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Maps uint8 (n, height, width, 3) to logits (n, height / 4, width / 4)."""
        maps = self.encoder(self.normalise(pixels))
        return self.head(self.decoder(maps[-3:]))[:, 0]
