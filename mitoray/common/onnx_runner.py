"""A network as a function on arrays, run by ONNX Runtime on the CPU."""

import os
from collections.abc import Callable

import numpy as np

from mitoray.common.device import cpu_count

Runner = Callable[[np.ndarray], np.ndarray]
"""Takes RGB pixels, uint8 of shape (n, height, width, 3), and gives float32."""


def onnx_runner(graph: bytes) -> Runner:
    # ONNX Runtime reports to Microsoft by default. The variable counts only before its import,
    # which the caller may have made already.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_count()
    # Two networks take turns on the same cores, so an idle one must not spin.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def run(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(session.run(None, {"pixels": np.ascontiguousarray(pixels)})[0])

    return run
