"""Cuts fields of plain tissue from slides of the Histopathology Atlas, which are Deep Zoom tiles.

python pretraining/cut_atlas.py CLONES OUT, where CLONES holds github.com/pathologyatlas/NAME.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

ESTIMATED_MPP = {
    "abdominal-mesothelioma": 0.5,
    "brain-invasive-meningioma": 0.5,
    "ischemic-colitis": 0.5,
    "myxoidliposarcoma": 0.5,
    "necrotisinggranuloma": 0.5,
    "pituitary-adenoma": 0.5,
    "reactive-atypia": 0.5,
}
"""These slides state no resolution. It is estimated from their red cells and lymphocytes."""

TILE_PX, TILES_ACROSS, FIELDS = 254, 4, 20
LEAST_NUCLEAR_SHARE = 0.05


def read_field(level: Path, column: int, row: int) -> np.ndarray | None:
    """Joins a block of tiles, each without its overlap of one pixel. None if one is lacking."""
    steps = range(TILES_ACROSS)
    paths = [[level / f"{column + x}_{row + y}.jpeg" for x in steps] for y in steps]
    if not all(path.exists() for line in paths for path in line):
        return None
    tiles = [
        [cv2.imread(path)[1 : 1 + TILE_PX, 1 : 1 + TILE_PX] for path in line] for line in paths
    ]
    return np.vstack([np.hstack(line) for line in tiles])


def cut_fields(slide: Path, out: Path) -> None:
    """Writes fields from random places that hold nuclei."""
    level = max(slide.glob("HE_files/[0-9]*"), key=lambda path: int(path.name))
    tiles = sorted(tuple(map(int, path.stem.split("_"))) for path in level.glob("*.jpeg"))
    corners = [tile for tile in tiles if all(at % TILES_ACROSS == 1 for at in tile)]
    out.mkdir(parents=True, exist_ok=True)
    (out / "dataset.yaml").write_text(f"mpp: {ESTIMATED_MPP[slide.name]}  # estimated\n")
    count = 0
    for column, row in np.random.default_rng(0).permutation(corners):
        field = read_field(level, column, row)
        if field is not None and np.mean(field[..., 2] < 140) > LEAST_NUCLEAR_SHARE:
            cv2.imwrite(out / f"c{column}_r{row}.jpg", field, [cv2.IMWRITE_JPEG_QUALITY, 85])
            if (count := count + 1) == FIELDS:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for name in ESTIMATED_MPP:
        cut_fields(args.clones / name, args.out / f"atlas-{name}")


if __name__ == "__main__":
    main()
