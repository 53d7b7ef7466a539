"""The mitotic score, allowing for a model's errors and for the size of the slide.

A hotspot's count is a maximum, so on a large slide false alarms alone can raise it past a limit.
The score is therefore inferred. Many slides are drawn that could give the same total count. Each is
weighted by its chance of giving the same hotspot, and their true scores make the distribution.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

NOTTINGHAM_PER_MM2 = (3.65, 7.3)
"""The highest densities of the mitotic scores 1 and 2, in breast cancer."""

DRAWS = 4000
LEAST_CHANCE = 0.1
"""A score at either end stays in the range if it is at least so likely."""

OVERLAP = 6.0
"""A sliding window meets as high a count as so many separate ones in each of its own areas."""


class ErrorRates(BaseModel, frozen=True):
    """What a model makes of tissue, on cases that it has not seen.

    It finds `recall` of the mitoses. Its false alarms are `false_per_mitosis` for each mitosis, as
    look-alikes come with proliferation, and `false_per_mm2` besides. Each spread is the standard
    deviation, between slides, of a logarithm: of the last rate, and of the other two together.
    """

    recall: float = 0.7
    false_per_mitosis: float = 0.25
    false_per_mm2: float = 1.0
    area_spread: float = 0.5
    yield_spread: float = 0.15

    def refit(self, hits: int, false_alarms: int, mitoses: int, area_mm2: float) -> "ErrorRates":
        """Returns the rates of these counts. Proliferating tissue only bounds `false_per_mm2`."""
        per_mm2 = min(self.false_per_mm2, (false_alarms + 1) / area_mm2)
        rates = {
            "recall": (hits + 1) / (mitoses + 2),
            "false_per_mitosis": max(0, false_alarms - per_mm2 * area_mm2) / mitoses,
            "false_per_mm2": per_mm2,
        }
        return self.model_copy(update={name: round(rate, 4) for name, rate in rates.items()})


@dataclass(frozen=True)
class Grade:
    score: int
    lowest: int
    highest: int


def list_limits(window_mm2: float) -> list[int]:
    """Returns the highest counts of the scores 1 and 2."""
    return [int(density * window_mm2 + 1e-9) for density in NOTTINGHAM_PER_MM2]


def mitotic_score(count: int, window_mm2: float) -> int:
    """Returns the score of a count that is taken as true."""
    return 1 + sum(count > limit for limit in list_limits(window_mm2))


def infer_score(
    count: int, tissue_mm2: float, hotspot_count: int, window_mm2: float, rates: ErrorRates
) -> Grade:
    """Returns the likeliest true score of a slide with these detections, and its range."""
    from scipy.special import ndtr, ndtri

    rng, windows = np.random.default_rng(0), tissue_mm2 / window_mm2
    detected = rng.gamma(count + 0.5, size=DRAWS) / windows  # all rates are for one window
    usual = rates.false_per_mm2 * window_mm2
    below_all = ndtr(np.log(detected / usual) / rates.area_spread)
    false = usual * np.exp(rates.area_spread * ndtri(below_all * rng.random(DRAWS)))
    factor = np.exp(rates.yield_spread * rng.normal(size=DRAWS))
    recall = np.minimum(0.98, factor * rates.recall)
    extra = factor * rates.false_per_mitosis
    mitoses = np.maximum(0, detected - false) / (recall + extra)
    # A part of the slide, from one window to all, holds more than its share of the mitoses.
    hot_share = windows ** -rng.random(DRAWS)
    held = hot_share + (1 - hot_share) * rng.random(DRAWS)
    parts = (held, hot_share), (1 - held, np.maximum(1e-9, 1 - hot_share))

    def find_chance(most_true: int | None, most_detected: int) -> np.ndarray:
        """Returns each draw's chance that no window has more mitoses, or more detections."""
        chance = np.ones(DRAWS)
        for own_held, share in parts:
            true = mitoses * own_held / share
            means = recall * true, (1 - recall) * true, false + extra * true
            tries = np.minimum(1, share * windows) + OVERLAP * np.maximum(0, share * windows - 1)
            chance *= _find_window_chance(*means, most_true, most_detected) ** tries
        return chance

    def weigh(most_true: int | None) -> float:
        return float(
            np.sum(
                find_chance(most_true, hotspot_count) - find_chance(most_true, hotspot_count - 1)
            )
        )

    if not (total := weigh(None)) > 1e-12:  # no drawn slide is so uneven, so chance plays no part
        score = mitotic_score(
            round(hotspot_count / (rates.recall + rates.false_per_mitosis)), window_mm2
        )
        return Grade(score, score, score)
    at_most = np.array([weigh(limit) for limit in list_limits(window_mm2)]) / total
    return Grade(*(1 + int(np.sum(at_most < p)) for p in (0.5, LEAST_CHANCE, 1 - LEAST_CHANCE)))


def _find_window_chance(
    hits: np.ndarray,
    misses: np.ndarray,
    false: np.ndarray,
    most_true: int | None,
    most_detected: int,
) -> np.ndarray:
    """Returns the chance that Poisson counts with these means keep to both limits."""
    from scipy.special import gammaln, pdtr, xlogy

    if most_detected < 0:
        return np.zeros(len(hits))
    if most_true is None:
        return np.asarray(pdtr(most_detected, hits + false))
    found = np.arange(1 + min(most_true, most_detected))[:, None]
    exactly = np.exp(xlogy(found, hits) - hits - gammaln(found + 1))
    terms = exactly * pdtr(most_true - found, misses) * pdtr(most_detected - found, false)
    return np.asarray(terms.sum(axis=0))
