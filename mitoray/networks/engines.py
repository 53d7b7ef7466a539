"""Runs a stored network: in ONNX Runtime on the CPU, and in torch on a GPU."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from mitoray.device import cpu_count, this_thread
from mitoray.networks.config import StoredNetwork

Runner = Callable[[np.ndarray], np.ndarray]
"""Takes RGB pixels, uint8 of shape (n, height, width, 3), and gives float32."""


def open_in_onnx_runtime(graph: bytes) -> Runner:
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


def open_network(network: StoredNetwork, read: Callable[[str], bytes], device: str) -> Runner:
    """Opens a network in the engine that suits `device`. `read` returns a file's content."""
    if device == "cpu":
        return open_in_onnx_runtime(read(network.onnx))
    from mitoray.networks.torch_support import open_in_torch, rebuild_network

    return open_in_torch(rebuild_network(network.config, read(network.safetensors)), device)
