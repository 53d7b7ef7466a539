"""The backbone: patches in, pooled features out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import timm
import torch
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import nn

from mitoray.errors import UsageError
from mitoray.networks.config import BackboneConfig
from mitoray.networks.weights import Normalise, build_with_weights, name_load_errors

NECK_CHANNELS = 128


class BackboneNetwork(nn.Module):
    """A timm model whose feature maps are pooled over the centre of a patch.

    `config` says how to build it again, with no network access and no choice left open.
    """

    def __init__(self, wanted: BackboneConfig, weights: str = "random") -> None:
        super().__init__()
        with name_load_errors(wanted.name, "backbone"):
            self.config, arguments = _resolve_config(wanted)
        build = partial(timm.create_model, wanted.name, **arguments)
        self.body = build_with_weights(build, wanted.name, weights, "backbone")
        expected = self.body.pretrained_cfg
        self.normalise = Normalise(expected["mean"], expected["std"])
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        side = self.config.patch_px
        try:
            with torch.no_grad():
                maps = self.eval()._maps(torch.zeros(1, side, side, 3))
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"'{wanted.name}' cannot take patches of {side} px ({error}). Set backbone.patch_px"
                " to the size that it was made for."
            ) from None
        shares = [um / (side * self.config.mpp) for um in self.config.pool_um]
        self.pools = nn.ModuleList(CentrePool(level.shape[-1], shares) for level in maps)
        self.neck = _neck(maps[-1].shape[1]) if self.config.neck else None
        self.channels = tuple(level.shape[1] for level in maps)
        self.width = sum(self.channels) * len(shares) + NECK_CHANNELS * self.config.neck
        self.classifier = nn.Linear(self.width, 1) if self.config.logit else None

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Maps uint8 (n, side, side, 3) to features (n, width), and any logit after them."""
        features = self.pool_features(pixels)
        if self.classifier is None:
            return features
        return torch.cat([features, self.classifier(features)], dim=1)

    def pool_features(self, pixels: torch.Tensor) -> torch.Tensor:
        maps = self._maps(pixels)
        features = [pool(level) for pool, level in zip(self.pools, maps, strict=True)]
        if self.neck is not None:
            features.append(self.neck(maps[-1]).mean(dim=(2, 3)))
        return torch.cat(features, dim=1)

    def _maps(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        maps = list(self.body(self.normalise(pixels)))
        return [level.permute(0, 3, 1, 2) for level in maps] if self.channels_last else maps


class BackboneClassifier(nn.Module):
    """The linear layers through which a backbone is trained. Only its own logit outlasts that.

    The first logit is for a mitosis, and `further` ones are for the classes of heads.
    """

    def __init__(self, backbone: BackboneNetwork, dropout: float, further: int = 0) -> None:
        super().__init__()
        self.backbone = backbone
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList([backbone.classifier or nn.Linear(backbone.width, 1)])
        if further:
            self.layers.append(nn.Linear(backbone.width, further))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.dropout(self.backbone.pool_features(pixels))
        return torch.cat([layer(features) for layer in self.layers], dim=1)


class CentrePool(nn.Module):
    """Averages a map over central squares, whose sides are given as shares of the map's."""

    weights: torch.Tensor

    def __init__(self, cells: int, shares: Sequence[float]) -> None:
        super().__init__()
        from_middle = (torch.arange(cells) + 0.5 - cells / 2).abs()
        covered = [(share * cells / 2 + 0.5 - from_middle).clamp(0, 1) for share in shares]
        windows = torch.stack([torch.outer(side, side).flatten() for side in covered], dim=1)
        self.register_buffer("weights", windows / windows.sum(dim=0))

    def forward(self, level: torch.Tensor) -> torch.Tensor:
        # One matrix product. The gradient of a batched one is an outer product, for which CUDA
        # compiles a Triton kernel, and that needs a C compiler.
        cells, pools = self.weights.shape
        return (level.reshape(-1, cells) @ self.weights).reshape(-1, level.shape[1] * pools)


def _neck(in_channels: int) -> nn.Module:
    """Builds MNSC-CBOADL's neck: three convolutions and max-pools, batch normalisation, dropout."""
    layers: list[nn.Module] = []
    for count in (in_channels, NECK_CHANNELS, NECK_CHANNELS):
        layers += [
            nn.Conv2d(count, NECK_CHANNELS, 3, padding=1, bias=False),
            nn.BatchNorm2d(NECK_CHANNELS),
            nn.ReLU(),
            nn.MaxPool2d(3, stride=2, padding=1),
        ]
    return nn.Sequential(*layers, nn.Dropout(0.2))


def _resolve_config(wanted: BackboneConfig) -> tuple[BackboneConfig, dict[str, Any]]:
    """Returns the config with nothing left open, and the arguments of `timm.create_model`."""
    source, location = parse_model_name(wanted.name)
    name, stored = wanted.name, wanted.arguments
    if source:
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        _, name, published = read(location)
        stored = published | stored
    arguments = {"features_only": True, **stored}
    if isinstance(stored.get("mlp_layer"), str):
        arguments["mlp_layer"] = getattr(timm.layers, stored["mlp_layer"])
    with torch.device("meta"):
        outline = timm.create_model(name, **arguments)
    strides = [level["reduction"] for level in outline.feature_info.info]
    layers = wanted.layers or _middle_layers(strides)
    if not all(-len(strides) <= layer < len(strides) for layer in layers):
        raise UsageError(f"'{name}' has layers 0 to {len(strides) - 1}. Correct backbone.layers.")
    layers = tuple(sorted({layer % len(strides) for layer in layers}))
    patch_px = wanted.patch_px
    if outline.pretrained_cfg.get("fixed_input_size"):
        patch_px += -patch_px % strides[-1]
        arguments["img_size"] = patch_px
    settled = {"name": name, "arguments": stored, "layers": layers, "patch_px": patch_px}
    return wanted.model_copy(update=settled), arguments | {"out_indices": layers}


def _middle_layers(strides: list[int]) -> tuple[int, ...]:
    """Returns the levels at strides 8 and 16 or, of a ViT, the middle and the last block."""
    if len(set(strides)) == 1:
        return len(strides) // 2 - 1, len(strides) - 1
    last = {stride: index for index, stride in enumerate(strides)}
    return tuple(last[min(last, key=lambda stride: abs(stride - aim))] for aim in (8, 16))
