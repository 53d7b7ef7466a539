"""Cuts plain tissue from slides of the Histopathology Atlas, which are Deep Zoom tiles.

python pretraining/cut_atlas.py CLONES OUT, where CLONES holds github.com/pathologyatlas/NAME. With
--doubted-by MODEL, it also cuts the tissue around cells that this model takes for possible mitoses,
of which random fields hold very few.
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

import mitoray
from mitoray.data.discovery import LEAST_TISSUE_UM
from mitoray.device import map_in_threads
from mitoray.inference.pipeline import Pipeline

WITHOUT_FIELDS = (
    "abdominal-mesothelioma",
    "brain-invasive-meningioma",
    "ischemic-colitis",
    "myxoidliposarcoma",
    "necrotisinggranuloma",
    "pituitary-adenoma",
    "reactive-atypia",
)
"""DATA has no fields of these. Their resolution is estimated from red cells and lymphocytes."""

MPP = dict.fromkeys(WITHOUT_FIELDS, 0.5) | {
    "breast-lobular-carcinoma": 0.253,
    "ectopic-pancreas": 0.263,
    "eosinophilic-esophagitis": 0.253,
    "fistula": 0.405,
    "giardia": 0.263,
    "hodgkin": 0.35,
    "insidious-lymph-node-metastasis": 0.3,
}

TILE_PX, TILES_ACROSS, FIELDS = 254, 4, 20
LEAST_NUCLEAR_SHARE = 0.05
SEARCHED_MM2, LEAST_PROBABILITY, MOST_CELLS = 60, 0.02, 200

Place = tuple[int, int]


def read_field(level: Path, place: Place) -> np.ndarray | None:
    """Joins a block of tiles, less their overlap. None if one is lacking, or nuclei are few."""
    column, row = place
    steps = range(TILES_ACROSS)
    paths = [[level / f"{column + x}_{row + y}.jpeg" for x in steps] for y in steps]
    if not all(path.exists() for line in paths for path in line):
        return None
    core = slice(1, 1 + TILE_PX)
    field = np.vstack(
        [np.hstack([cv2.imread(path)[core, core] for path in line]) for line in paths]
    )
    return field if np.mean(field[..., 2] < 140) > LEAST_NUCLEAR_SHARE else None


def read_fields(slide: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a slide's fields that hold nuclei, as names and BGR pixels, in a random order."""
    level = max(slide.glob("HE_files/[0-9]*"), key=lambda path: int(path.name))
    tiles = sorted(tuple(map(int, path.stem.split("_"))) for path in level.glob("*.jpeg"))
    corners = [tile for tile in tiles if all(at % TILES_ACROSS == 1 for at in tile)]
    for column, row in np.random.default_rng(0).permutation(corners):
        if (field := read_field(level, (column, row))) is not None:
            yield f"c{column}_r{row}", field


def cut_doubted(slide: Path, model: Pipeline) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a square of tissue around each possible mitosis that no earlier square holds."""
    mpp = MPP[slide.name]
    side_px = int(LEAST_TISSUE_UM / mpp) + 1
    count = round(SEARCHED_MM2 * 1e6 / (TILE_PX * TILES_ACROSS * mpp) ** 2)
    for name, field in islice(read_fields(slide), count):
        found = model.detect(field[..., ::-1].copy(), mpp, threshold=LEAST_PROBABILITY)
        is_cut = np.zeros(field.shape[:2], bool)
        last = np.array(field.shape[1::-1]) - side_px
        for x, y in ((int(cell.x), int(cell.y)) for cell in found.detections):
            left, top = (np.array([x, y]) - side_px // 2).clip(0, last)
            window = np.s_[top : top + side_px, left : left + side_px]
            if not is_cut[window][side_px // 2, side_px // 2]:
                is_cut[window] = True
                yield f"{name}_x{x}_y{y}", field[window].copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--doubted-by", metavar="MODEL")
    args = parser.parse_args()
    model = args.doubted_by and mitoray.load(args.doubted_by)

    def cut_slide(name: str) -> str:
        slide, out = args.clones / name, args.out / f"atlas-{name}"
        images = list(islice(read_fields(slide), FIELDS * (name in WITHOUT_FIELDS)))
        images += islice(cut_doubted(slide, model), MOST_CELLS) if model else []
        if images:
            out.mkdir(parents=True, exist_ok=True)
            (out / "dataset.yaml").write_text(f"mpp: {MPP[name]}\n")
        for stem, pixels in images:
            cv2.imwrite(out / f"{stem}.jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])
        return f"{name}: {len(images)} images"

    for line in map_in_threads(cut_slide, list(MPP)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
