"""What the networks share in torch: mixed precision, inference and export."""

import io
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mitoray.networks.backbone import BackboneNetwork
from mitoray.networks.config import BackboneConfig, SegmenterConfig
from mitoray.networks.engines import Runner
from mitoray.networks.segmenter import SegmenterNetwork

LARGE_PARAMETERS = 10**6


def mixed_precision(device: str) -> torch.autocast:
    return torch.autocast("cuda", dtype=torch.float16, enabled=device == "cuda")


def is_large(network: nn.Module) -> bool:
    """Tells whether a network is bound by arithmetic. A thin one waits for memory instead."""
    return sum(weights.numel() for weights in network.parameters()) >= LARGE_PARAMETERS


def gains_from_bfloat16(network: nn.Module) -> bool:
    """Tells whether the network is large, and this CPU computes in bfloat16 natively."""
    return is_large(network) and torch.cpu._is_avx512_bf16_supported()  # as all with AMX do


class _ChannelsFirstPooling(TorchFunctionMode):
    """Gives every average pool, ours or a timm model's, its input in the channels-first layout.

    Before torch 2.14, CUDA's channels-last kernel has a wrong gradient where the pool is padded
    (pytorch issue 188344).
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.avg_pool2d:
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **(kwargs or {}))


@contextmanager
def training_pass(device: str, bfloat16: bool = False) -> Iterator[None]:
    """Sets the precision and the kernels of a forward pass whose gradient will be taken."""
    if device == "cpu":
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=bfloat16):
            yield
    else:
        with mixed_precision(device), _ChannelsFirstPooling():
            yield


def open_in_torch(network: nn.Module, device: str) -> Runner:
    """Runs `network` on one lasting thread, in batches whose size is a power of two.

    cuDNN plans a convolution anew for each thread and each shape that it meets.
    """
    network.to(device).to(memory_format=torch.channels_last).eval()
    thread = ThreadPoolExecutor(1)

    def forward(pixels: np.ndarray) -> np.ndarray:
        with torch.no_grad(), mixed_precision(device):
            output: torch.Tensor = network(torch.from_numpy(pixels).to(device))
        return output.float().cpu().numpy()

    def run(pixels: np.ndarray) -> np.ndarray:
        count = len(pixels)
        padding = (1 << (count - 1).bit_length()) - count
        batch = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
        return thread.submit(forward, batch).result()[:count]

    return run


def export(network: nn.Module, side_px: int, any_size: bool) -> dict[str, bytes]:
    """Returns the network as `safetensors`, for torch, and as `onnx`, for the CPU."""
    network.cpu().eval()
    state = {name: value.contiguous() for name, value in network.state_dict().items()}
    axes = {0: "batch", 1: "height", 2: "width"} if any_size else {0: "batch"}
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # Tracing takes about a second, where the newer exporter takes tens of them.
        torch.onnx.export(
            network,
            (torch.zeros(2, side_px, side_px, 3, dtype=torch.uint8),),
            graph,  # type: ignore[arg-type]
            input_names=["pixels"],
            dynamic_axes={"pixels": axes},
            dynamo=False,
        )
    return {"safetensors": safetensors.torch.save(state), "onnx": graph.getvalue()}


def rebuild_network(config: SegmenterConfig | BackboneConfig, weights: bytes) -> nn.Module:
    """Builds a network from its stored config and its safetensors file."""
    network = (
        SegmenterNetwork(config) if isinstance(config, SegmenterConfig) else BackboneNetwork(config)
    )
    network.load_state_dict(safetensors.torch.load(weights))
    return network
