"""`review`: the cells whose labels would teach the model most, as GeoJSON to correct in QuPath."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.affinity

from mitoray.api.detection import Batch, list_inputs
from mitoray.api.inspection import read_data
from mitoray.data.samples import Sample, View
from mitoray.device import announce_device, map_in_threads
from mitoray.errors import MitorayError, UsageError
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.candidates import Cells
from mitoray.inference.exports import GREEN, ORANGE
from mitoray.inference.pipeline import Pipeline, load
from mitoray.io.annotations import REVIEWED
from mitoray.io.images import Raster
from mitoray.io.json_formats import collection, feature, polygon
from mitoray.io.reading import FIELD, open_raster
from mitoray.io.regions import list_polygons
from mitoray.progress import log, show_progress
from mitoray.storage import Paths, reach_path, write_atomically
from mitoray.training.run import Run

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
    for part in list_polygons(shape_px):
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


Sheets = Iterator[tuple[Path, list[Feature], int]]
"""An image, its features, and how many of them are questions."""


@dataclass(frozen=True)
class Sheet:
    file: Path
    questions: int


def review(
    model: str | Path,
    data: Paths = (),
    *,
    out: str | Path,
    annotated: bool = False,
    count: int = 100,
    mpp: float | None = None,
    device: str | None = None,
) -> Batch[Sheet]:
    """Writes NAME.geojson into `out` for each image that holds one of the `count` questions.

    Of new images, they are the most doubtful candidates. Of `annotated` data, or without any of
    the run's own, they are the likeliest mitoses that nobody marked.
    """
    folder, pipeline, batch = reach_path(out), load(model, device), Batch[Sheet]()
    pipeline.require_segmenter()
    if count < 1:
        raise UsageError(f"There cannot be {count} questions. Give --count 1 or more.")
    if folder.is_file() or any(folder.glob("*")) or folder.name.casefold() == REVIEWED:
        raise UsageError(
            f"{out}: could hold corrections. Give --out a new folder, not '{REVIEWED}'."
        )
    announce_device(pipeline.device)
    if data and not annotated:
        made = list(_doubtful(pipeline, list_inputs(data, mpp), count, batch))
    else:
        if not data and not Run(model).record_path.exists():
            raise UsageError(f"{model}: is a bare bundle. Name the images to review after it.")
        known = read_data(data, mpp, decode=False) if data else Run(model).record().plan().training
        if not known.fields:
            raise UsageError("Patches have no unmarked cells. Give annotated fields.")
        made = list(_unmarked(pipeline, known.fields, count))
    if not made and not batch.failures:
        log.info("The model has no doubt about any cell here, so nothing was written.")
    for image, features, questions in made:
        file = folder.joinpath(*image.absolute().parts[-2:]).with_suffix(".geojson")
        if file.exists():
            raise MitorayError(f"{image}: has another image's name and folder. Rename one of them.")
        write_atomically(file, json.dumps(collection(features, pipeline.model_id)))
        batch.results[image] = Sheet(file, questions)
    return batch


def _unmarked(pipeline: Pipeline, fields: Sequence[Sample], count: int) -> Sheets:
    def search(field: Sample) -> Cells:
        return unmarked(field, pipeline.search(Raster.of(View(field).read())).cells)

    found = list(
        show_progress("Searching", len(fields), map_in_threads(search, fields, pipeline.device))
    )
    masks = highest([cells.chances for cells in found], count)
    by_image = defaultdict(list)
    for field, cells, mask in zip(fields, found, masks, strict=True):
        by_image[field.path].append((field, cells[mask]))
    for image, parts in by_image.items():
        if not (questions := sum(len(cells) for _, cells in parts)):
            continue
        with open_raster(image, parts[0][0].mpp) as raster:
            origin_px, features = np.array(raster.bounds_px[:2]), list[Feature]()
        for field, cells in parts:
            corner_px = field.corner_px - origin_px
            features += own_marks(field, corner_px)
            places_px = corner_px + cells.points_um / field.mpp
            features += points(places_px, UNMARKED, cells.chances)
            if field.region:
                features += regions(shapely.affinity.translate(field.region.shape, *-origin_px))
        yield image, features, questions


def _doubtful(
    pipeline: Pipeline, inputs: dict[Path, float | None], count: int, batch: Batch[Sheet]
) -> Sheets:
    threshold, found = pipeline.manifest.decision.threshold, {}
    for image, mpp in show_progress("Searching", items=inputs.items()):
        try:
            with open_raster(image, mpp) as raster:
                whole = FIELD.admits(raster) and not raster.pyramid.is_slide
                cells = pipeline.search(raster, label=image.name).cells
                found[image] = cells, raster.bounds_um, raster.mpp, whole
        except MitorayError as error:
            batch.fail(image, error)
    doubts = [doubt(cells.chances, threshold) for cells, *_ in found.values()]
    masks = highest(doubts, count) if doubts else []
    for (image, (cells, bounds_um, mpp, whole)), asked in zip(found.items(), masks, strict=True):
        if not asked.any():
            continue
        places_px, features = (cells.points_um - bounds_um[0]) / mpp, list[Feature]()
        called = (cells.chances >= threshold) & ~asked
        if not whole:  # nobody checks a whole slide, so only the windows around the questions count
            corners = (cells.points_um[asked] - bounds_um[0] - WINDOW_UM / 2) / mpp
            windows = shapely.box(*corners.T, *(corners + WINDOW_UM / mpp).T)
            shape = shapely.union_all(windows) & shapely.box(
                0, 0, *np.diff(bounds_um, axis=0)[0] / mpp
            )
            called &= shapely.intersects_xy(shape, *places_px.T)
            features += regions(shape)
        features += points(places_px[called], "mitosis", cells.chances[called])
        features += points(places_px[asked], DOUBTFUL, cells.chances[asked])
        yield image, features, int(asked.sum())
