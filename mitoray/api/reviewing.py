"""`review`: the cells whose labels would teach the model most, as GeoJSON to correct in QuPath."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.affinity

from mitoray.api.detection import Batch, list_inputs
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample
from mitoray.device import announce_device
from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.scores import predict
from mitoray.geometry import MATCH_RADIUS_UM, nearest_distance
from mitoray.inference.exports import BLUE, GREEN, ORANGE
from mitoray.inference.pipeline import Pipeline, load
from mitoray.inference.scanning import watch_in_terminal
from mitoray.io.folders import REVIEWED
from mitoray.io.formats.geojson import collection, feature, join_polygons, polygon
from mitoray.io.labels import DOUBTFUL
from mitoray.io.reading import FIELD, open_raster
from mitoray.io.regions import list_polygons
from mitoray.progress import log, show_progress
from mitoray.storage import Paths, reach_path, write_atomically
from mitoray.training.run import Run

UNMARKED = "unmarked"
"""A class that training refuses, so that no question goes unanswered into the labels."""

COLOURS = {"mitosis": GREEN, "look-alike": BLUE, "region": (90, 90, 90)}
WINDOW_UM = 200
LEAST_PROBABILITY = 0.02

Feature = dict[str, Any]


def measure_doubt(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Returns 1 at the threshold, and 0 where the model is certain."""
    return np.minimum(probabilities / threshold, (1 - probabilities) / (1 - threshold))


def pick_highest(values: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """Returns a mask for each array, of the `count` highest values among them all."""
    joined = np.concatenate(values)
    chosen = np.zeros(len(joined), bool)
    chosen[np.argsort(-joined, kind="stable")[:count]] = True
    return np.split(chosen & (joined > LEAST_PROBABILITY), np.cumsum(list(map(len, values)))[:-1])


def list_points(
    places_px: np.ndarray, label: str, probabilities: np.ndarray | None = None
) -> Iterator[Feature]:
    for index, place in enumerate(places_px.round(1).tolist()):
        told = (
            {}
            if probabilities is None
            else {"measurements": {"probability": round(probabilities[index], 4)}}
        )
        yield feature(
            {"type": "Point", "coordinates": place}, label, COLOURS.get(label, ORANGE), **told
        )


def list_regions(shape_px: Any) -> Iterator[Feature]:
    for part in list_polygons(shape_px):
        yield feature(part.__geo_interface__, "region", COLOURS["region"])


def list_own_marks(sample: Sample, corner_px: np.ndarray) -> Iterator[Feature]:
    """Yields a sample's cells under their own labels, as outlines where those were drawn."""
    for cell in sample.cells:
        centre_px = corner_px + np.array([cell.x_um, cell.y_um]) / sample.mpp
        geometry: Mapping[str, Any] = {"type": "Point", "coordinates": centre_px.round(1).tolist()}
        if cell.outlines_um:
            rings = (corner_px + np.array(ring) / sample.mpp for ring in cell.outlines_um)
            geometry = join_polygons(list(map(polygon, rings)))
        yield feature(geometry, cell.label, COLOURS["mitosis" if cell.positive else "look-alike"])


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
    """Writes the cells whose labels would teach the model most, as GeoJSON to correct in QuPath.

    In new images, they are the most doubtful candidates. In annotated ones, they are the likeliest
    mitoses that nobody marked.

    Args:
        model: "pretrained", a bundle or a run folder.
        data: Images or folders. By default, the run's own fields.
        out: A new folder, which gets a file for each image with a question.
        annotated: Whether `data` has marks.
        count: The number of questions.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: `out` is not empty, or the model has no segmenter.
    """
    folder = reach_path(out)
    pipeline = load(model, device)
    batch = Batch[Sheet]()
    pipeline.extractor.require_segmenter()
    if count < 1:
        raise UsageError(f"There cannot be {count} questions. Give --count 1 or more.")
    if folder.is_file() or any(folder.glob("*")) or folder.name.casefold() == REVIEWED:
        raise UsageError(
            f"{out}: could hold corrections. Give --out a new folder, not '{REVIEWED}'."
        )
    announce_device(pipeline.device)
    if data and not annotated:
        made = list(_ask_about_doubtful(pipeline, list_inputs(data, mpp), count, batch))
    else:
        if not data and not Run(model).record_path.exists():
            raise UsageError(f"{model}: is a bare bundle. Name the images to review after it.")
        known = read_folders(data, mpp, decode=False) if data else Run(model).record().training
        if not known.fields:
            raise UsageError("Patches have no unmarked cells. Give annotated fields.")
        made = list(_ask_about_unmarked(pipeline, known.fields, count))
    if not made and not batch.failures:
        log.info("The model has no doubt about any cell here, so nothing was written.")
    for image, features, questions in made:
        file = folder.joinpath(*image.absolute().parts[-2:]).with_suffix(".geojson")
        if file.exists():
            raise MitorayError(f"{image}: has another image's name and folder. Rename one of them.")
        write_atomically(file, json.dumps(collection(features, pipeline.model_id)))
        batch.results[image] = Sheet(file, questions)
    return batch


def _ask_about_unmarked(pipeline: Pipeline, fields: Sequence[Sample], count: int) -> Sheets:
    found = [
        own.cells[nearest_distance(own.cells.points_um, own.sample.points_um) > MATCH_RADIUS_UM]
        for own in predict(pipeline, fields)
    ]
    masks = pick_highest([cells.probabilities for cells in found], count)
    by_image = defaultdict(list)
    for field, cells, mask in zip(fields, found, masks, strict=True):
        by_image[field.path].append((field, cells[mask]))
    for image, parts in by_image.items():
        if not (questions := sum(len(cells) for _, cells in parts)):
            continue
        with open_raster(image, parts[0][0].mpp) as raster:
            origin_px = np.array(raster.bounds_px[:2])
            features = list[Feature]()
        for field, cells in parts:
            corner_px = field.corner_px - origin_px
            features += list_own_marks(field, corner_px)
            places_px = corner_px + cells.points_um / field.mpp
            features += list_points(places_px, UNMARKED, cells.probabilities)
            if field.region:
                features += list_regions(
                    shapely.affinity.translate(field.region.shape, *-origin_px)
                )
        yield image, features, questions


def _ask_about_doubtful(
    pipeline: Pipeline, inputs: dict[Path, float | None], count: int, batch: Batch[Sheet]
) -> Sheets:
    threshold, found = pipeline.manifest.threshold, {}
    for image, mpp in show_progress("Searching", items=inputs.items()):
        try:
            with open_raster(image, mpp) as raster:
                whole = FIELD.admits(raster) and not raster.pyramid.is_slide
                cells = pipeline.scan(raster, watch=watch_in_terminal(image.name)).cells
                found[image] = cells, raster.bounds_um, raster.mpp, whole
        except MitorayError as error:
            batch.fail(image, error)
    doubts = [measure_doubt(cells.probabilities, threshold) for cells, *_ in found.values()]
    masks = pick_highest(doubts, count) if doubts else []
    for (image, (cells, bounds_um, mpp, whole)), asked in zip(found.items(), masks, strict=True):
        if not asked.any():
            continue
        places_px = (cells.points_um - bounds_um[0]) / mpp
        features = list[Feature]()
        called = (cells.probabilities >= threshold) & ~asked
        if not whole:  # nobody checks a whole slide, so only the windows around the questions count
            corners = (cells.points_um[asked] - bounds_um[0] - WINDOW_UM / 2) / mpp
            windows = shapely.box(*corners.T, *(corners + WINDOW_UM / mpp).T)
            shape = shapely.union_all(windows) & shapely.box(
                0, 0, *np.diff(bounds_um, axis=0)[0] / mpp
            )
            called &= shapely.intersects_xy(shape, *places_px.T)
            features += list_regions(shape)
        features += list_points(places_px[called], "mitosis", cells.probabilities[called])
        features += list_points(places_px[asked], DOUBTFUL, cells.probabilities[asked])
        yield image, features, int(asked.sum())
