"""Hard negative mining: which of the cells that are no marked mitosis a network should see most.

Mined cells are rows of the sample's index, x, y and a logit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mitoray.data.samples import Field, Sample, Tissue, count_positives
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.scanning import Scanner
from mitoray.training.crops import Centres, CropSampler

MOST_PER_MM2 = 1000
"""No more of an image's candidates than this are mined, or a hundred in a small image."""

TISSUE_PER_MM2 = 400
"""Of all the tissue's candidates, about as many are kept as detection would meet."""


@dataclass(frozen=True)
class Mining:
    """When a network's negatives are mined, and which are kept.

    A round comes before each step in `steps`. It takes the candidates above `least_logit`, and
    keeps the worst `per_mitosis` of the fields'.

    Tissue and a patch's neighbours may hold mitoses that nobody marked. A cell of theirs that
    outscores `suspect_share` of the held-out mitoses is ignored, and one that outscores
    `likely_share` counts as a mitosis. The others are drawn in proportion to
    1 / (rank + `focus` * their number).
    """

    steps: Sequence[int] = ()
    per_mitosis: float = 4
    least_logit: float = -3.0
    suspect_share: float = 0.3
    likely_share: float = 0.5
    focus: float = 0.01


def find_false_alarms(sampler: CropSampler, scanner: Scanner, index: int) -> np.ndarray:
    """Returns an image's candidates that are no marked mitosis, the surest first."""
    sample = sampler.samples[index]
    cells = scanner.scan(sampler.rasters[index]).cells
    cells = cells[nearest_distance(cells.points_um, sample.positives_um) > MATCH_RADIUS_UM]
    rows = np.c_[np.full(len(cells), index), cells.points_um, cells.logits["segmenter"]]
    return _sort(rows)[: max(100, round(MOST_PER_MM2 * sample.area_mm2))]


def thin_tissue(samples: Sequence[Sample], scanned: Sequence[int], rows: np.ndarray) -> np.ndarray:
    """Drops the least sure of the candidates that lie in the `scanned` samples' tissue."""
    tissue = [index for index in scanned if isinstance(samples[index], Tissue)]
    most = TISSUE_PER_MM2 * sum(samples[index].area_mm2 for index in tissue)
    rows = _sort(rows)
    in_tissue = np.isin(rows[:, 0], tissue)
    return rows[~in_tissue | (np.cumsum(in_tissue) <= most)]


def choose_negatives(
    sampler: CropSampler, rows: np.ndarray, mitosis_logits: np.ndarray | None, mining: Mining
) -> Centres:
    """Returns the sampler's mined sources after a round that has scored `rows`.

    `mitosis_logits` are on the same scale. Without them, no unmarked cell is preferred to another.
    """
    rows = _sort(rows)
    kinds = np.array([sample.kind for sample in sampler.samples])[rows[:, 0].astype(int)]
    fields = [sample for sample in sampler.samples if isinstance(sample, Field)]
    worst = rows[kinds == "field"][: round(mining.per_mitosis * count_positives(fields)), :3]
    mined = {"false alarms": np.vstack([sampler.mined.get("false alarms", worst[:0]), worst])}
    if mitosis_logits is None:
        return mined | {"tissue": rows[kinds == "tissue", :3]}
    suspect, likely = np.quantile(mitosis_logits, [mining.suspect_share, mining.likely_share])
    is_suspect = rows[:, 3] > suspect
    for source, kind in ("tissue", "tissue"), ("neighbours", "patch"):
        mined[source] = _favour_first(rows[(kinds == kind) & ~is_suspect, :3], mining.focus)
    mined["suspects"] = rows[(kinds != "field") & is_suspect, :3]
    mined["likely mitoses"] = rows[(kinds == "tissue") & (rows[:, 3] > likely), :3]
    return mined


def _sort(rows: np.ndarray) -> np.ndarray:
    """Puts the highest logit first, in an order that does not depend on who mined what."""
    return rows[np.lexsort((rows[:, 2], rows[:, 1], rows[:, 0], -rows[:, 3]))]


def _favour_first(rows: np.ndarray, focus: float) -> np.ndarray:
    """Repeats the early rows and thins the late ones, so that an even draw favours the first."""
    shares = (np.arange(len(rows)) + 0.5) / max(1, len(rows))
    ranks = focus * len(rows) * ((1 + 1 / focus) ** shares - 1)
    return rows[ranks.astype(int)]
