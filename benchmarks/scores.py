"""How often `score_range` holds the true score, on simulated slides with a model's error rates.

The slides are not drawn as the score assumes: their mitoses cluster in a smooth random field.
"""

import argparse

import cv2
import numpy as np
from harness import print_table

import mitoray
from mitoray.inference.grading import ErrorRates, infer_score, mitotic_score
from mitoray.inference.hotspots import find_hotspot
from mitoray.inference.scanning import Thumbnail

AREAS_MM2 = 5, 20, 100, 300
WINDOW_MM2, CELL_UM = 2.0, 100
KINDS = {"No mitoses": 0, "0.1 to 30 per mm²": None}


def simulate(area_mm2: float, density: float, rates: ErrorRates, rng: np.random.Generator) -> list:
    """Returns a square slide's true score, its inferred grade, and its score taken as counted."""
    side = round(area_mm2**0.5 * 1000 / CELL_UM)
    noise = rng.normal(size=(side + 60, side + 60))
    field = cv2.GaussianBlur(noise, (0, 0), rng.uniform(500, 1500) / CELL_UM)
    field = np.exp(rng.uniform(0, 1) * field / field.std())[30:-30, 30:-30]
    cell_mm2 = CELL_UM**2 / 1e6
    expected = density * cell_mm2 * field / field.mean()

    def scatter(means: np.ndarray) -> np.ndarray:
        cells = np.repeat(np.argwhere(np.ones_like(means)), rng.poisson(means).ravel(), axis=0)
        return (cells + rng.random(cells.shape)) * CELL_UM

    factor = rng.lognormal(0, rates.yield_spread)
    false = rates.false_per_mm2 * rng.lognormal(0, rates.area_spread) * cell_mm2
    mitoses = scatter(expected)
    found = mitoses[rng.random(len(mitoses)) < factor * rates.recall]
    detections = np.vstack([found, scatter(false + factor * rates.false_per_mitosis * expected)])
    thumbnail = Thumbnail.start(np.array([[0, 0], [side, side]]) * CELL_UM, None, CELL_UM)
    thumbnail.tissue[:] = 1
    true, seen = (find_hotspot(own, thumbnail, WINDOW_MM2).count for own in (mitoses, detections))
    grade = infer_score(len(detections), side**2 * cell_mm2, seen, WINDOW_MM2, rates)
    return [mitotic_score(true, WINDOW_MM2), grade, mitotic_score(seen, WINDOW_MM2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--slides", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rates, rng = mitoray.load(args.model).manifest.errors, np.random.default_rng(args.seed)
    rows = []
    for kind, density in KINDS.items():
        for area in AREAS_MM2:
            drawn = np.exp(rng.uniform(np.log(0.1), np.log(30), args.slides))
            slides = [
                simulate(area, own if density is None else density, rates, rng) for own in drawn
            ]
            checks = [
                (
                    g.lowest <= true <= g.highest,
                    g.lowest == g.highest,
                    g.score == true,
                    seen == true,
                )
                for true, g, seen in slides
            ]
            rows.append([kind, area, *np.mean(checks, axis=0).tolist()])
    header = "Range holds the truth", "Range is one score", "Score is right", "Count alone is right"
    print_table(["Slides", "mm²", *header], rows)


if __name__ == "__main__":
    main()
