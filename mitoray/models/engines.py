"""Runs a stored network: in ONNX Runtime on the CPU, and in torch on a GPU."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mitoray.device import cpu_count, this_thread
from mitoray.models.config import BackboneConfig, NetworkFiles, SegmenterConfig

Runner = Callable[[np.ndarray], np.ndarray]
"""Takes RGB pixels, uint8 of shape (n, height, width, 3), and gives float32."""


def onnx_runner(graph: bytes) -> Runner:
    # ONNX Runtime reports to Microsoft by default. The variable counts only before its import,
    # which the caller may have made already.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    sessions: dict[int, Any] = {}
    opening = threading.Lock()

    def session() -> Any:
        threads = 1 if this_thread.crowded else cpu_count()
        with opening:
            if threads not in sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = threads
                # Two networks take turns on the same cores, so an idle one must not spin.
                options.add_session_config_entry("session.force_spinning_stop", "1")
                options.log_severity_level = 3
                cpu = ["CPUExecutionProvider"]
                sessions[threads] = onnxruntime.InferenceSession(graph, options, providers=cpu)
        return sessions[threads]

    def run(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(session().run(None, {"pixels": np.ascontiguousarray(pixels)})[0])

    session()  # a damaged graph shows now
    return run


if TYPE_CHECKING:
    from torch import nn

Shape = SegmenterConfig | BackboneConfig


def open_network(
    shape: Shape, files: NetworkFiles, read: Callable[[str], bytes], device: str
) -> Runner:
    if device == "cpu":
        return onnx_runner(read(files.onnx))
    from mitoray.models.torch_support import gpu_runner

    return gpu_runner(load_in_torch(shape, read(files.safetensors)), device)


def load_in_torch(shape: Shape, weights: bytes) -> "nn.Module":
    from mitoray.models.backbone import BackboneNetwork
    from mitoray.models.segmenter import SegmenterNetwork
    from mitoray.models.torch_support import load_weights

    empty = (
        SegmenterNetwork(shape) if isinstance(shape, SegmenterConfig) else BackboneNetwork(shape)
    )
    return load_weights(empty, weights)
