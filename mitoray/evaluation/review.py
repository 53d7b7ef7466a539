"""What a person should look at next, as GeoJSON that becomes an annotation once it is corrected."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mitoray.data.formats.geojson import feature, polygon
from mitoray.data.records import Sample
from mitoray.data.regions import polygons_of
from mitoray.geometry.matching import MATCH_RADIUS_UM
from mitoray.geometry.points import nearest_distance
from mitoray.pipeline.cells import Cells
from mitoray.pipeline.exports import GREEN, ORANGE

DOUBTFUL, UNMARKED = "doubtful", "unmarked"
"""Classes that training refuses, so that no question goes unanswered into the labels."""

COLOURS = {"mitosis": GREEN, "look-alike": (0, 110, 255), "region": (90, 90, 90)}
WINDOW_UM = 200
LEAST_CHANCE = 0.02

Feature = dict[str, Any]


def doubt(chances: np.ndarray, threshold: float) -> np.ndarray:
    """1 at the threshold, and 0 where the model is certain."""
    return np.minimum(chances / threshold, (1 - chances) / (1 - threshold))


def unmarked(sample: Sample, cells: Cells) -> Cells:
    """Candidates on which nobody has passed judgement."""
    marks_um = np.vstack([sample.mitoses_um, sample.lookalikes_um])
    return cells[nearest_distance(cells.points_um, marks_um) > MATCH_RADIUS_UM]


def highest(values: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """A mask for each array, of the `count` highest values among them all."""
    joined = np.concatenate(values)
    chosen = np.zeros(len(joined), bool)
    chosen[np.argsort(-joined, kind="stable")[:count]] = True
    return np.split(chosen & (joined > LEAST_CHANCE), np.cumsum(list(map(len, values)))[:-1])


def points(
    places_px: np.ndarray, label: str, chances: np.ndarray | None = None
) -> Iterator[Feature]:
    for index, place in enumerate(places_px.round(1).tolist()):
        told = (
            {} if chances is None else {"measurements": {"probability": round(chances[index], 4)}}
        )
        yield feature(
            {"type": "Point", "coordinates": place}, label, COLOURS.get(label, ORANGE), **told
        )


def regions(shape_px: Any) -> Iterator[Feature]:
    for part in polygons_of(shape_px):
        yield feature(part.__geo_interface__, "region", COLOURS["region"])


def own_marks(sample: Sample, corner_px: np.ndarray) -> Iterator[Feature]:
    """The sample's annotation, with a mitosis's outline in place of its centre where it has one."""
    centres = sample.mitoses_um
    pieces: dict[int, list[Any]] = {}
    for ring in sample.outlines_um:
        nearest = int(np.hypot(*(centres - ring.mean(axis=0)).T).argmin())
        pieces.setdefault(nearest, []).append(polygon(corner_px + ring / sample.mpp)["coordinates"])
    for own in pieces.values():
        yield feature({"type": "MultiPolygon", "coordinates": own}, "mitosis", GREEN)
    yield from points(corner_px + np.delete(centres, list(pieces), axis=0) / sample.mpp, "mitosis")
    yield from points(corner_px + sample.lookalikes_um / sample.mpp, "look-alike")
