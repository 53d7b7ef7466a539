"""A review as GeoJSON for QuPath."""

from typing import Any

import numpy as np

from mitoray.inference.exports import BLUE, GREEN, GREY, MAGENTA, ORANGE, YELLOW
from mitoray.inference.review import Review
from mitoray.io.formats.geojson import feature, join_polygons, polygon
from mitoray.io.labels import REGION, VERDICT_LABELS
from mitoray.io.review_log import Ring

UNREVIEWED = "mitosis: unreviewed"
"""The class of a model's mark that nobody decided. Training refuses it."""

COLOURS = {"mitosis": GREEN, "atypical": MAGENTA, "rejected": BLUE}
AREA_LABELS = {"tumour": "Tumor", "complete": REGION[0]}


def export_review(review: Review) -> dict[str, Any]:
    """Returns a person's marks and the model's, each in classes of their own, and the areas."""
    tally, origin = review.tally(), review.result.origin

    def point(x: float, y: float) -> dict[str, Any]:
        return {"type": "Point", "coordinates": np.subtract((x, y), origin).round(1).tolist()}

    def shape(outlines: list[Ring]) -> Any:
        return join_polygons([polygon(np.subtract(ring, origin)) for ring in outlines])

    features = [
        feature(
            point(own.x, own.y),
            VERDICT_LABELS[own.verdict],
            COLOURS[own.verdict],
            metadata={"note": f"decided by {own.reviewer}"},
        )
        for own in tally.decisions
    ]
    for cell in review.list_open():
        told = {"model's probability": cell.probability}
        features.append(feature(point(cell.x, cell.y), UNREVIEWED, YELLOW, measurements=told))
    features += [feature(shape(own.outlines), AREA_LABELS[own.kind], GREY) for own in tally.areas]
    if spot := tally.hotspot:  # as 'hotspot', it would be read as an area that is complete
        counted = {"count": spot.count, "area_mm2": spot.area_mm2}
        features.append(feature(shape(spot.outlines), "counted area", ORANGE, measurements=counted))
    return {"type": "FeatureCollection", "features": features}
