"""The peak memory of `train` on 20 and on 200 mm² of fields the size of MIDOG++'s."""

from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, arguments, fresh, midesec, print_table, remembered, timed
from PIL import Image as Pillow

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample
from mitoray.storage import write_atomically

FIELD_PX, FRAME_PX, MPP = (7000, 5000), 1000, 0.25
STEPS = 600
"""Memory does not depend on the steps, so the segmenter is given few."""


def write_field(frames: list[Sample], path: Path, seed: int) -> None:
    """Lays frames side by side in a random order, with their marks."""
    rng, rows = np.random.default_rng(seed), ["x,y"]
    pixels = np.empty((*FIELD_PX[::-1], 3), np.uint8)
    for top in range(0, FIELD_PX[1], FRAME_PX):
        for left in range(0, FIELD_PX[0], FRAME_PX):
            frame = frames[rng.integers(len(frames))]
            place = np.s_[top : top + FRAME_PX, left : left + FRAME_PX]
            pixels[place] = frame.read().pixels[:FRAME_PX, :FRAME_PX]
            marks = frame.positives_um / MPP
            rows += [f"{left + x},{top + y}" for x, y in marks if max(x, y) < FRAME_PX]
    Pillow.fromarray(pixels).save(path, quality=90)
    write_atomically(path.with_suffix(".csv"), "\n".join(rows))


def measure(frames: list[Sample], area_mm2: int, work: Path) -> Row:
    data = work / f"data/large-{area_mm2}"
    write_atomically(data / "dataset.yaml", f"mpp: {MPP}")
    for index in range(round(area_mm2 * 1e6 / np.prod(FIELD_PX) / MPP**2)):
        if not (data / f"{index}.csv").exists():
            write_field(frames, data / f"{index}.jpg", index)
    summary = mitoray.inspect(data)
    flags = "--from=none", f"--set=segmenter.steps={STEPS}", "--out", fresh(work / "large")
    cost = timed("train", data, *flags, measures=("pss", "rss"))
    return {
        "mm²": round(summary.area_mm2),
        "Fields": summary.fields,
        "Mitoses": summary.mitoses,
        "Peak GiB": round(cost["pss"], 2),
        "With shared pages counted for each process": round(cost["rss"], 2),
        "Disk foretold, GB": summary.disk_gb,
        "Minutes": round(cost["seconds"] / 60),
    }


def main() -> None:
    args = arguments(__doc__).parse_args()
    frames = list(read_folders(midesec(args.data, args.work)[0], None).samples)
    rows = [
        remembered(args.work / f"memory-{area}.json", partial(measure, frames, area, args.work))
        for area in (20, 200)
    ]
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
