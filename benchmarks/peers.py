"""What mitoray's speed is set beside. As a script: `peers.py MODEL PORT` runs the plain server."""

import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import segmentation_models_pytorch as smp
import torch
import uvicorn
from fastapi import FastAPI, Form, UploadFile

from mitoray.inference.bundle import open_bundle
from mitoray.inference.pipeline import Pipeline
from mitoray.networks.torch_support import rebuild_network
from mitoray.training.features import HIGHEST_CANDIDATE_LOGIT


def unet_seconds_per_mm2() -> float:
    """One forward pass of the stock U-Net at 0.5 µm/px: the fastest of three, on 512 px."""
    network, tile, times = (
        smp.Unet("resnet34", encoder_weights=None).eval(),
        torch.rand(1, 3, 512, 512),
        [],
    )
    with torch.inference_mode():
        for _ in range(4):
            started = time.perf_counter()
            network(tile)
            times.append(time.perf_counter() - started)
    return min(times[1:]) / (512 * 0.5 / 1000) ** 2


def eager_pipeline(model: Path, every_candidate: bool = False) -> Pipeline:
    """The same networks in fp32 torch. `every_candidate` also judges those that detection skips."""
    bundle = open_bundle(model)
    if every_candidate:
        settings = bundle.manifest.inference
        lower = min(HIGHEST_CANDIDATE_LOGIT, settings.candidate_logit)
        changes = {"inference": settings.with_candidate_logit(lower)}
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update=changes))
    pipeline = Pipeline(bundle)
    for name, stored in bundle.manifest.networks:
        if stored:
            network = rebuild_network(stored.config, bundle.read(stored.safetensors)).eval()
            network.to(memory_format=torch.channels_last)
            pipeline.extractor.runners[name] = partial(run_eagerly, network)
    return pipeline


def run_eagerly(network: torch.nn.Module, pixels: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return network(torch.tensor(pixels)).numpy()


def serve_plainly(model: Path, port: int) -> None:
    """FastAPI and uvicorn, one request at a time."""
    api, pipeline, turn = FastAPI(), eager_pipeline(model).open(), threading.Lock()

    @api.post("/v1/{verb}")
    def answer(verb: str, file: UploadFile, mpp: Annotated[float, Form()]) -> Any:
        with turn:
            return (pipeline.detect if verb == "detect" else pipeline.classify)(
                file.file.read(), mpp
            )

    uvicorn.run(api, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    serve_plainly(Path(sys.argv[1]), int(sys.argv[2]))
