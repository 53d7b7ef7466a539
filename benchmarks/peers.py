"""What mitoray's speed is set beside. As a script: `peers.py MODEL PORT` runs the plain server."""

import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import segmentation_models_pytorch as smp
import torch
import uvicorn
from fastapi import FastAPI, Form, UploadFile

from mitoray.inference.bundle import open_bundle
from mitoray.inference.candidates import Segmenter
from mitoray.inference.extractor import Embedder, Referee
from mitoray.inference.pipeline import Pipeline
from mitoray.models.engines import load_in_torch
from mitoray.models.torch_support import torch_runner
from mitoray.training.features import HIGHEST_CUT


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
        first = bundle.manifest.segmenter
        first = first.model_copy(
            update={"candidate_logit": min(HIGHEST_CUT, first.candidate_logit)}
        )
        bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"segmenter": first}))
    pipeline = Pipeline(bundle)
    for name, kind, part in (
        ("segmenter", Segmenter, bundle.manifest.segmenter),
        ("referee", Referee, bundle.manifest.referee),
        ("embedder", Embedder, bundle.manifest.backbone),
    ):
        if part:
            run = torch_runner(
                load_in_torch(part.shape, bundle.read(part.files.safetensors)), "cpu"
            )
            setattr(pipeline, name, kind(run, part.shape))
    return pipeline


def serve_plainly(model: Path, port: int) -> None:
    """FastAPI and uvicorn, one request at a time."""
    api, pipeline, turn = FastAPI(), eager_pipeline(model).opened(), threading.Lock()

    @api.post("/v1/{verb}")
    def answer(verb: str, file: UploadFile, mpp: Annotated[float, Form()]) -> Any:
        with turn:
            return (pipeline.detect if verb == "detect" else pipeline.classify)(
                file.file.read(), mpp
            )

    uvicorn.run(api, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    serve_plainly(Path(sys.argv[1]), int(sys.argv[2]))
