"""A results folder's reviews as data. Only what a person decided, or marked complete, is used."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from mitoray.data.fields import MarkedPart, split_into_fields
from mitoray.data.labelling import Marked
from mitoray.errors import MitorayError
from mitoray.io.images import Raster
from mitoray.io.labels import REGION, VERDICT_LABELS
from mitoray.io.marks import Mark, area
from mitoray.io.regions import Region
from mitoray.io.review_log import ReviewLog, Source
from mitoray.storage import fingerprint_file

LONE_CELL_UM = 48
"""The side of the patch around a cell that lies in no complete area."""


def locate_slide(log: ReviewLog, source: Source) -> Path:
    """Returns the slide that a log is about, also if it has moved along with the results."""
    for path in Path(source.path), log.path.parents[1] / source.relative:
        if path.exists() and fingerprint_file(path) == source.fingerprint:
            return path
    raise MitorayError(
        f"{log.path}: its slide, {source.path}, has moved or changed. Put it back, or make a"
        " decision on it in the page where it lies now."
    )


def split_review(log: ReviewLog, raster: Raster, slide: Path) -> Iterator[tuple[bool, MarkedPart]]:
    """Yields each complete area, and a patch for each other decided cell. True marks an area."""
    complete = log.join_areas("complete")
    inside, outside = list[Mark](), list[Mark]()
    for own in log.list_decisions():
        is_inside = shapely.intersects_xy(complete, own.x, own.y)
        (inside if is_inside else outside).append(Mark(own.x, own.y, VERDICT_LABELS[own.verdict]))
    if complete.area:
        marked = Marked(log.path, inside, [area([complete], REGION[0])], [])
        yield from ((True, part) for part in split_into_fields(marked, raster, slide, False))
    low, high = np.reshape(raster.bounds_px, (2, 2))
    for cell in outside:
        centre = np.rint((cell.x_px, cell.y_px)).clip(low + 1, high - 1)
        reach_px = int(min(LONE_CELL_UM / 2 / raster.mpp, *(centre - low), *(high - centre)))
        left, top, right, bottom = np.r_[centre - reach_px, centre + reach_px].astype(int).tolist()
        region = Region((left, top, right, bottom), shapely.box(left, top, right, bottom).wkt)
        yield False, MarkedPart([Mark(reach_px, reach_px, cell.label)], region)
