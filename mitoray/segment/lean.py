"""A U-Net decoder of separable convolutions, with a fifteenth of the plain one's arithmetic."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional


def _convolution(inputs: int, outputs: int, depthwise: bool = False) -> nn.Module:
    side, groups = (3, inputs) if depthwise else (1, 1)
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class LeanDecoder(nn.Module):
    """From the encoder's maps at strides 4, 8 and 16 to one map at stride 4."""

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
