"""`calibrate` on ten of midesec's P0_ fields, scored on its P00_ fields, in three draws of ten."""

from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from harness import Row, arguments, fresh, linked, midesec, print_table, remembered, timed
from training import scores

from mitoray.data.discovery import read_folders


def measure(model: Path, data: Path, work: Path, draw: int) -> Row:
    source, test = midesec(data, work)
    samples = read_folders(source, None, decode=False).samples
    chosen = np.random.default_rng(draw).choice(len(samples), 10, replace=False)
    few = linked([samples[index] for index in chosen], source, work / "data/few")
    cost = timed("calibrate", model, few, "--out", fresh(work / "calibrated"))
    before, after = scores(model, test), scores(work / "calibrated", test)
    return {
        "F1 before": before["f1"],
        "F1 after": after["f1"],
        "Best threshold, before": before["best_f1"],
        "Calibration error, before": before["calibration_error"],
        "And after": after["calibration_error"],
        "Seconds": cost["seconds"],
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("model", type=Path, help="a model that has not seen midesec")
    args = parser.parse_args()
    rows = [
        remembered(
            args.work / f"calibration-{args.model.name}-{draw}.json",
            partial(measure, args.model, args.data, args.work, draw),
        )
        for draw in range(3)
    ]
    print_table(list(rows[0]), [[mean(row[key] for row in rows) for key in rows[0]]])


if __name__ == "__main__":
    main()
