"""`calibrate` on ten of midesec's fields, scored on the other forty. Each run draws its own ten."""

from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from harness import Row, arguments, fresh, linked, print_table, remembered, timed
from main_job import RECIPES, scores, trained

from mitoray.api.inspection import read_data


def measure(run: Path, source: Path, draw: int) -> Row:
    samples, work = read_data(source, None, decode=False).samples, Path(f"{run}-calibrated")
    shuffled = [samples[index] for index in np.random.default_rng(draw).permutation(len(samples))]
    few, rest = (
        linked(shuffled[:10], source, work / "few"),
        linked(shuffled[10:], source, work / "rest"),
    )
    cost = timed("calibrate", run, few, "--out", fresh(work / "model"))
    before, after = scores(run, rest), scores(work / "model", rest)
    return {
        "F1 before": before["f1"],
        "F1 after": after["f1"],
        "Best threshold, before": before["best_f1"],
        "Best threshold, after": after["best_f1"],
        "Calibration error, before": before["calibration_error"],
        "And after": after["calibration_error"],
        "Seconds": cost["seconds"],
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:2])
    args, table = parser.parse_args(), []
    for recipe in args.recipes:
        rows = []
        for draw in range(3):
            trained(args.data, args.work, recipe, draw)
            job = partial(measure, args.work / f"{recipe}-{draw}", args.data / "midesec", draw)
            rows.append(remembered(args.work / f"calibration-{recipe}-{draw}.json", job))
        gaps = ", ".join(f"{row['Best threshold, before'] - row['F1 after']:.3f}" for row in rows)
        table.append([recipe, *(mean(row[key] for row in rows) for key in rows[0]), gaps])
    print_table(["Recipe", *rows[0], "Short of the best threshold before, by draw"], table)


if __name__ == "__main__":
    main()
