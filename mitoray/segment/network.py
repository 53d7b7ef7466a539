"""The segmenter: pixels in, a map of mitosis logits out."""

import torch
from segmentation_models_pytorch.base import SegmentationHead
from torch import nn

from mitoray.common.networks import Normalise
from mitoray.segment.encoder import build_encoder
from mitoray.segment.lean import LeanDecoder
from mitoray.segment.pspnet import PspDecoder
from mitoray.segment.settings import RefereeShape, SegmenterShape
from mitoray.segment.unet import UnetDecoder

DECODERS = {"lean": LeanDecoder, "unet": UnetDecoder, "pspnet": PspDecoder}
PRIOR_LOGIT = -4.0


class SegmenterNetwork(nn.Module):
    def __init__(self, shape: SegmenterShape, weights: str = "random") -> None:
        super().__init__()
        section = "referee" if isinstance(shape, RefereeShape) else "segmenter"
        self.encoder = build_encoder(shape.encoder, weights, shape.name == "lean", section)
        expected = self.encoder.model.pretrained_cfg
        self.normalise = Normalise(expected["mean"], expected["std"])
        self.decoder = DECODERS[shape.name](self.encoder.map_channels, shape.channels)
        self.head = SegmentationHead(shape.channels, 1, kernel_size=1)
        nn.init.constant_(self.head[0].bias, PRIOR_LOGIT)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 (n, height, width, 3) to logits (n, height / 4, width / 4)."""
        maps = self.encoder(self.normalise(pixels))
        return self.head(self.decoder(maps[-3:]))[:, 0]
