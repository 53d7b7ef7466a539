"""`review`: the cells whose labels would teach the model most."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import shapely.affinity

from mitoray.api.batches import Batch, list_inputs
from mitoray.api.inspection import read_data
from mitoray.common.device import announce_device
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.files import write_atomically
from mitoray.common.progress import bar, notice
from mitoray.common.storage import Paths, reachable
from mitoray.common.threads import in_threads
from mitoray.data.annotations import REVIEWED
from mitoray.data.formats.geojson import collection
from mitoray.data.rasters import Raster
from mitoray.data.reading import FIELD, open_raster
from mitoray.data.records import Sample
from mitoray.data.views import View
from mitoray.evaluation import review as sheets
from mitoray.pipeline.cells import Cells
from mitoray.pipeline.pipeline import Pipeline, load
from mitoray.training.run import Run

Sheets = Iterator[tuple[Path, list[sheets.Feature], int]]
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
    folder, pipeline, batch = reachable(out), load(model, device), Batch[Sheet]()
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
        notice("The model has no doubt about any cell here, so nothing was written.")
    for image, features, questions in made:
        file = folder.joinpath(*image.absolute().parts[-2:]).with_suffix(".geojson")
        if file.exists():
            raise MitorayError(f"{image}: has another image's name and folder. Rename one of them.")
        write_atomically(file, json.dumps(collection(features, pipeline.model_id)))
        batch.results[image] = Sheet(file, questions)
    return batch


def _unmarked(pipeline: Pipeline, fields: Sequence[Sample], count: int) -> Sheets:
    def search(field: Sample) -> Cells:
        return sheets.unmarked(field, pipeline.search(Raster.of(View(field).read())).cells)

    found = list(bar("Searching", len(fields), in_threads(search, fields, pipeline.device)))
    masks = sheets.highest([cells.chances for cells in found], count)
    by_image = defaultdict(list)
    for field, cells, mask in zip(fields, found, masks, strict=True):
        by_image[field.path].append((field, cells[mask]))
    for image, parts in by_image.items():
        if not (questions := sum(len(cells) for _, cells in parts)):
            continue
        with open_raster(image, parts[0][0].mpp) as raster:
            origin_px, features = np.array(raster.bounds_px[:2]), list[sheets.Feature]()
        for field, cells in parts:
            corner_px = field.corner_px - origin_px
            features += sheets.own_marks(field, corner_px)
            places_px = corner_px + cells.points_um / field.mpp
            features += sheets.points(places_px, sheets.UNMARKED, cells.chances)
            if field.region:
                features += sheets.regions(
                    shapely.affinity.translate(field.region.shape, *-origin_px)
                )
        yield image, features, questions


def _doubtful(
    pipeline: Pipeline, inputs: dict[Path, float | None], count: int, batch: Batch[Sheet]
) -> Sheets:
    threshold, found = pipeline.manifest.decision.threshold, {}
    for image, mpp in bar("Searching", items=inputs.items()):
        try:
            with open_raster(image, mpp) as raster:
                whole = FIELD.admits(raster) and not raster.pyramid.is_slide
                cells = pipeline.search(raster, label=image.name).cells
                found[image] = cells, raster.bounds_um, raster.mpp, whole
        except MitorayError as error:
            batch.fail(image, error)
    doubts = [sheets.doubt(cells.chances, threshold) for cells, *_ in found.values()]
    masks = sheets.highest(doubts, count) if doubts else []
    for (image, (cells, bounds_um, mpp, whole)), asked in zip(found.items(), masks, strict=True):
        if not asked.any():
            continue
        places_px, features = (cells.points_um - bounds_um[0]) / mpp, list[sheets.Feature]()
        called = (cells.chances >= threshold) & ~asked
        if not whole:  # nobody checks a whole slide, so only the windows around the questions count
            corners = (cells.points_um[asked] - bounds_um[0] - sheets.WINDOW_UM / 2) / mpp
            windows = shapely.box(*corners.T, *(corners + sheets.WINDOW_UM / mpp).T)
            shape = shapely.union_all(windows) & shapely.box(
                0, 0, *np.diff(bounds_um, axis=0)[0] / mpp
            )
            called &= shapely.intersects_xy(shape, *places_px.T)
            features += sheets.regions(shape)
        features += sheets.points(places_px[called], "mitosis", cells.chances[called])
        features += sheets.points(places_px[asked], sheets.DOUBTFUL, cells.chances[asked])
        yield image, features, int(asked.sum())
