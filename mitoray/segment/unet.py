"""The U-Net decoder, without the two finest levels: a detector does not need them."""

from collections.abc import Sequence

import torch
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import nn


class UnetDecoder(nn.Module):
    """From the encoder's maps at strides 4, 8 and 16 to one map at stride 4."""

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
