"""Detection through each interface, beside one forward pass of a stock U-Net on the same tissue."""

import time
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
import segmentation_models_pytorch as smp
import torch
from harness import arguments, print_table, timed
from main_job import default_run
from PIL import Image as Pillow

import mitoray
from mitoray.api.inspection import read_data


def seconds(action: Callable[[], object]) -> float:
    """The second of two calls."""
    action()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def peer_seconds_per_mm2() -> float:
    network, tile = smp.Unet("resnet34", encoder_weights=None).eval(), torch.rand(1, 3, 768, 768)
    with torch.inference_mode():
        return seconds(lambda: network(tile)) / (768 * 0.5 / 1000) ** 2


def main() -> None:
    args = arguments(__doc__).parse_args()
    default_run(args.data, args.work, seed=0)
    run, samples = args.work / "default-0", read_data(args.data / "mitos14/test", None).samples
    mpp, mosaic = samples[0].mpp, args.work / "mosaic.jpg"
    frames = [sample.read().pixels[:1480, :1660] for sample in samples[::4][:25]]
    pixels = np.vstack([np.hstack(frames[row : row + 5]) for row in range(0, 25, 5)])
    Pillow.fromarray(pixels).save(mosaic, quality=92)
    areas = {samples[0].path: samples[0].area_mm2, mosaic: pixels[..., 0].size * mpp**2 / 1e6}
    peer, model, rows = peer_seconds_per_mm2(), mitoray.load(run), []

    def add(interface: str, detect: Callable[[Path], object]) -> None:
        rows.append([interface])
        for path, area_mm2 in areas.items():
            taken = seconds(lambda path=path: detect(path))
            rows[-1].append(f"{taken:.2f} s, {peer * area_mm2 / taken:.1f}x")

    add("Python, model loaded", lambda path: model.detect(path, mpp))
    with mitoray.service(run, port=0) as url, httpx.Client(trust_env=False, timeout=120) as client:
        add(
            "HTTP",
            lambda path: client.post(
                f"{url}/v1/detect", files={"file": path.read_bytes()}, data={"mpp": mpp}
            ).raise_for_status(),
        )
    out = args.work / "detections"
    add("CLI, with start-up", lambda path: timed("detect", run, path, "--mpp", mpp, "--out", out))
    print(f"The peer takes {peer:.1f} s per mm².\n")
    print_table(["Interface", *(f"{area:.2f} mm²" for area in areas.values())], rows)


if __name__ == "__main__":
    main()
