"""smp's timm encoders, cut at stride 16 and freed from the size of the tile."""

from functools import partial

import torch
from segmentation_models_pytorch.encoders import TimmUniversalEncoder
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torch.nn import functional

from mitoray.common.pretrained import with_weights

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


def build_encoder(name: str, weights: str, shallow: bool, section: str) -> TimmUniversalEncoder:
    """`shallow` stops at the first stage of stride 16, which halves MobileNetV3's time."""
    build = partial(TimmUniversalEncoder, name, depth=4)
    encoder = with_weights(build, name, weights, section)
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
