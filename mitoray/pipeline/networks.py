"""Opens stored networks: in torch on a GPU, in ONNX Runtime on the CPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from mitoray.common.onnx_runner import Runner, onnx_runner
from mitoray.features.settings import BackboneShape
from mitoray.pipeline.manifest import NetworkFiles
from mitoray.segment.settings import SegmenterShape

if TYPE_CHECKING:
    from torch import nn

Shape = SegmenterShape | BackboneShape


def open_network(
    shape: Shape, files: NetworkFiles, read: Callable[[str], bytes], device: str
) -> Runner:
    if device == "cpu":
        return onnx_runner(read(files.onnx))
    from mitoray.common.networks import gpu_runner

    return gpu_runner(load_in_torch(shape, read(files.safetensors)), device)


def load_in_torch(shape: Shape, weights: bytes) -> "nn.Module":
    from mitoray.common.networks import load_weights
    from mitoray.features.network import BackboneNetwork
    from mitoray.segment.network import SegmenterNetwork

    empty = SegmenterNetwork(shape) if isinstance(shape, SegmenterShape) else BackboneNetwork(shape)
    return load_weights(empty, weights)
