"""`detect` on slides built from real frames, beside one forward pass of a stock U-Net."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from harness import Row, arguments, fresh, midesec, print_table, remembered, timed
from peers import eager_pipeline, unet_seconds_per_mm2
from training import default_run, trained

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample
from mitoray.device import map_in_threads
from mitoray.evaluation.metrics import count_metrics
from mitoray.geometry import as_points, match_points
from mitoray.io.images import Image
from mitoray.io.reading import open_raster

TILE_PX = 240
FRAME_PX = np.array([960, 960])  # whole tiles; a frame is cut to this


class Mosaic:
    """`across` x `across` frames, taken in turn, with no glass between them."""

    def __init__(self, samples: Sequence[Sample], across: int) -> None:
        self.samples, self.across, self.mpp = samples, across, samples[0].mpp
        self.size_px = across * FRAME_PX
        self.area_mm2 = self.size_px.prod() * self.mpp**2 / 1e6

    def frame(self, index: int) -> np.ndarray:
        pixels = self.samples[index % len(self.samples)].read().pixels
        return np.ascontiguousarray(pixels[: FRAME_PX[1], : FRAME_PX[0]])

    def mitoses_um(self) -> np.ndarray:
        parts = []
        for index in range(self.across**2):
            own = self.samples[index % len(self.samples)].positives_um
            corner_px = np.array([index % self.across, index // self.across]) * FRAME_PX
            parts.append(own[(own < FRAME_PX * self.mpp).all(axis=1)] + corner_px * self.mpp)
        return np.vstack(parts)

    def write(self, path: Path) -> Path:
        """JPEG tiles at quality 85, and levels at a quarter and a sixteenth, as scanners write."""
        if path.exists():
            return path

        @lru_cache(None)
        def prepared(index: int) -> tuple[list[list[bytes]], np.ndarray]:
            pixels, (columns, rows) = self.frame(index), FRAME_PX // TILE_PX
            tiles = pixels.reshape(rows, TILE_PX, columns, TILE_PX, 3).swapaxes(1, 2)
            encoded = [[imagecodecs.jpeg8_encode(np.array(t), 85) for t in row] for row in tiles]
            return encoded, Image(pixels, 1).at(4).pixels

        def at(row: int, column: int) -> tuple[list[list[bytes]], np.ndarray]:
            return prepared((row * self.across + column) % len(self.samples))

        def tiles() -> Iterator[bytes]:
            for row, line, column in np.ndindex(self.across, FRAME_PX[1] // TILE_PX, self.across):
                yield from at(row, column)[0][line]

        places, draft = range(self.across), path.with_suffix(".draft")
        options = {"tile": (TILE_PX, TILE_PX), "compression": "jpeg", "metadata": None}
        scale = {"resolution": (1e4 / self.mpp,) * 2, "resolutionunit": "CENTIMETER"}
        with tifffile.TiffWriter(draft, bigtiff=True) as file:
            file.write(tiles(), shape=(*self.size_px[::-1], 3), dtype="u1", **options, **scale)
            quarter = np.vstack([np.hstack([at(row, c)[1] for c in places]) for row in places])
            for level in quarter, Image(quarter, 1).at(4).pixels:
                file.write(level, subfiletype=1, **options)
        return draft.rename(path)


def f1(points_um: np.ndarray, chances: np.ndarray, truth_um: np.ndarray) -> float:
    hits = int((match_points(points_um, chances, truth_um) >= 0).sum())
    return float(count_metrics(hits, len(truth_um) - hits, len(points_um) - hits, 0)["f1"])


def command(run: Path, slide: Path, mosaic: Mosaic, out: Path) -> Row:
    before = unet_seconds_per_mm2()
    cost = timed("detect", run, slide, "--out", fresh(out))
    peer = (before + unet_seconds_per_mm2()) / 2
    rows = np.loadtxt(out / f"{slide.stem}.csv", delimiter=",", skiprows=1)
    summary = json.loads((out / f"{slide.stem}.json").read_bytes())
    score = f1(rows[:, :2] * mosaic.mpp, rows[:, 2], mosaic.mitoses_um())
    return cost | {"peer": peer, "count": len(rows), "f1": score, "tissue": summary["tissue_mm2"]}


def median_command(count: int, run: Path, slide: Path, mosaic: Mosaic, out: Path) -> Row:
    rows = [command(run, slide, mosaic, out) for _ in range(count)]
    ratios = [row["peer"] * mosaic.area_mm2 / row["seconds"] for row in rows]
    return rows[np.argsort(ratios)[count // 2]] | {"ratios": sorted(ratios)}


def decoding(run: Path, slide: Path) -> Row:
    """The same tiles on the same threads, and nothing done with them."""
    scanner = mitoray.load(run).extractor.scanner
    started = time.perf_counter()
    with open_raster(slide, None) as raster:
        tiles = scanner.plan_tiles(raster)
        list(map_in_threads(lambda tile: raster.region(tile.read_um, 0.25)[1], tiles))
    return {"seconds": time.perf_counter() - started}


def in_torch(run: Path, slide: Path, mosaic: Mosaic) -> Row:
    found = eager_pipeline(run, every_candidate=True).detect(slide).detections
    points_um, chances = (
        as_points([(d.x, d.y) for d in found]) * mosaic.mpp,
        [d.probability for d in found],
    )
    return {"count": len(found), "f1": f1(points_um, np.array(chances), mosaic.mitoses_um())}


def by_frame(run: Path, mosaic: Mosaic) -> Row:
    """Each frame on its own, after the same JPEG compression as the slide's."""
    model = mitoray.load(run)

    def counts(index: int) -> tuple[int, int]:
        frame = mosaic.frame(index)
        both = frame, imagecodecs.jpeg8_encode(frame, 85)
        return tuple(model.detect(source, mosaic.mpp).count for source in both)

    each = np.array(list(map_in_threads(counts, range(len(mosaic.samples)))))
    plain, compressed = each[np.arange(mosaic.across**2) % len(each)].sum(axis=0).tolist()
    return {"count": plain, "compressed": compressed}


def main() -> None:
    args = arguments(__doc__).parse_args()
    default_run(args.data, args.work, seed=0)
    run, samples = (
        args.work / "default-0",
        read_folders(midesec(args.data, args.work)[1], None, False).samples,
    )
    small, rows = Mosaic(samples, 24), []
    large = Mosaic(samples, math.ceil(24 * 10**0.5))
    for recipe, mosaic, count in ("default", small, 3), ("default", large, 1):
        trained(args.data, args.work, recipe, seed=0)
        slide = mosaic.write(args.work / f"slide-{mosaic.across}.tif")
        name = args.work / f"{slide.stem}-{recipe}"
        job = partial(median_command, count, args.work / f"{recipe}-0", slide, mosaic, name)
        row = remembered(name.with_suffix(".json"), job)
        pace = row["seconds"] / mosaic.area_mm2
        ratios = ", ".join(f"{ratio:.1f}x" for ratio in row["ratios"])
        times = f"{row['seconds']:.1f}", f"{row['peer']:.1f}", ratios, f"{200 * pace:.0f}"
        rows.append([recipe, f"{mosaic.area_mm2:.0f} mm²", *times, f"{row['rss']:.2f}"])
    header = ["Model", "Slide", "Seconds", "Peer, s per mm²", "Ratios", "Seconds per 200 mm²"]
    print_table([*header, "Peak GiB"], rows)
    slide, whole = (
        args.work / "slide-24.tif",
        json.loads((args.work / "slide-24-default.json").read_bytes()),
    )
    decoded = remembered(args.work / "slide-decoding.json", lambda: decoding(run, slide))
    print(f"Decoding alone: {decoded['seconds'] / whole['seconds']:.0%} of the command's time.\n")
    plain = remembered(args.work / "slide-torch.json", lambda: in_torch(run, slide, small))
    frames = remembered(args.work / "slide-frames.json", lambda: by_frame(run, small))
    print_table(
        ["Source", "Count", "F1"],
        [
            ["The slide, by the command", whole["count"], whole["f1"]],
            ["The slide, in fp32 torch, judging every candidate", plain["count"], plain["f1"]],
            ["Its frames one by one, compressed alike", frames["compressed"], ""],
            ["Its frames one by one, as they were", frames["count"], ""],
        ],
    )


if __name__ == "__main__":
    main()
