"""What the segmenter and the backbone share in torch: weights, mixed precision, export."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mitoray.errors import MitorayError
from mitoray.models.engines import Runner


class Normalise(nn.Module):
    """From uint8 pixels (n, height, width, 3) to what the pretrained weights expect."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


def mixed_precision(device: str) -> torch.autocast:
    return torch.autocast("cuda", dtype=torch.float16, enabled=device == "cuda")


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
def training_pass(device: str) -> Iterator[None]:
    """The context of a forward pass whose gradient will be taken."""
    with mixed_precision(device), nullcontext() if device == "cpu" else _ChannelsFirstPooling():
        yield


def descent(
    optimiser: torch.optim.Optimizer, steps: int, device: str
) -> Callable[[torch.Tensor], None]:
    """One step down a loss, under a one-cycle schedule that peaks at the optimiser's rates."""
    warm_up = max(1, steps // 10)

    def share(step: int) -> float:
        return min((step + 1) / warm_up, 0.5 + 0.5 * float(np.cos(np.pi * step / steps)))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, share)
    scaler = torch.amp.GradScaler("cuda", enabled=device == "cuda")

    def descend(loss: torch.Tensor) -> None:
        if not torch.isfinite(loss):
            raise MitorayError("Training diverged. Lower the learning_rate in the configuration.")
        optimiser.zero_grad(set_to_none=True)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        schedule.step()

    return descend


def torch_runner(network: nn.Module, device: str) -> Runner:
    network.to(device).to(memory_format=torch.channels_last)

    def run(pixels: np.ndarray) -> np.ndarray:
        network.eval()
        with torch.no_grad(), mixed_precision(device):
            output: torch.Tensor = network(torch.tensor(pixels, device=device))
        return output.float().cpu().numpy()

    return run


def gpu_runner(network: nn.Module, device: str) -> Runner:
    """Runs `network` on one lasting thread, in batches whose size is a power of two.

    cuDNN plans a convolution anew for each thread and each shape that it meets.
    """
    run_here = torch_runner(network, device)
    thread = ThreadPoolExecutor(1)

    def run(pixels: np.ndarray) -> np.ndarray:
        count = len(pixels)
        padding = (1 << (count - 1).bit_length()) - count
        batch = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
        return thread.submit(run_here, batch).result()[:count]

    return run


def export(network: nn.Module, side_px: int, any_size: bool) -> dict[str, bytes]:
    """The network as `safetensors`, for torch, and as `onnx`, for the CPU."""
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


def load_weights(network: nn.Module, weights: bytes) -> nn.Module:
    network.load_state_dict(safetensors.torch.load(weights))
    return network
