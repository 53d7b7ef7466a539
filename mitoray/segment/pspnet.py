"""The modified PSPNet of AHBATL-MNC: a max-pool pyramid, attention gates, a multi-level decoder."""

from collections.abc import Sequence

import torch
from segmentation_models_pytorch.base.modules import Conv2dReLU
from torch import nn
from torch.nn import functional

BINS = (1, 2, 6)
WINDOW_CELLS = 6


def _enlarged(x: torch.Tensor, factor: int) -> torch.Tensor:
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
            levels.append(_enlarged(branch(functional.max_pool2d(x, cells)), cells))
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
    """Each level joins its gated features, the pyramid's output and the level below it."""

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
            context = _enlarged(pyramid, 2**level)
            joined = [self.gates[level](skip, context), context, *(_enlarged(x, 2) for x in below)]
            below = [self.levels[level](torch.cat(joined, dim=1))]
        return below[0]
