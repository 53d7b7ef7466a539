"""`recount`: an image's result again, from the marks that a person has corrected."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import shapely

from mitoray.api.detection import Batch
from mitoray.errors import MitorayError, UsageError
from mitoray.inference.candidates import RAYS
from mitoray.inference.counting import Basis, count_reviewed
from mitoray.inference.overview import draw_overview
from mitoray.inference.results import Detection, Detections, Findings
from mitoray.inference.results_folder import Receipt, Results
from mitoray.io.classing import Classer
from mitoray.io.folder_settings import FolderSettings
from mitoray.io.formats.geojson import read_features
from mitoray.io.formats.registry import open_document
from mitoray.io.labels import ATYPICAL_MITOSIS, DOUBTFUL, Vocabulary, normalise_label
from mitoray.io.marks import Mark
from mitoray.io.placing import SAME_CELL_UM, is_area, split_cells
from mitoray.io.reading import open_raster
from mitoray.io.regions import list_polygons
from mitoray.storage import fingerprint_file, reach_path

RADIUS_UM = 5
"""A point gets a disc of this radius as its outline."""


def recount(folder: str | Path) -> Batch[Detections]:
    """Gives the count, the hotspot, the score and the overview again, from corrected marks.

    Args:
        folder: What `detect` wrote, with corrections saved over NAME.geojson, or as
            reviewed/NAME.geojson.

    Raises:
        MitorayError: No image has corrections. One whose marks cannot be used is in `failures`.
    """
    results = Results(reach_path(folder))
    corrected = results.list_corrected()
    if not corrected:
        raise UsageError(
            f"{folder}: holds no corrected marks. Correct a NAME.geojson of 'mitoray detect' in"
            " QuPath, and export all objects over it, or to reviewed/NAME.geojson."
        )
    batch = Batch[Detections]()
    for receipt, marks in corrected:
        image = Path(receipt.row["image"])
        try:
            batch.results[image] = _recount_image(results, receipt, marks)
        except MitorayError as error:
            batch.fail(image, error)
    results.summarise()
    return batch


def _recount_image(results: Results, receipt: Receipt, path: Path) -> Detections:
    earlier, packed = results.receipts.read_result(receipt), results.receipts.read_basis(receipt)
    if earlier is None or packed is None:
        raise MitorayError(
            f"{path}: its image has no result of this version. Repeat 'mitoray detect', which keeps"
            " your marks, and then recount."
        )
    basis = Basis.unpack(packed)
    marks = _read_marks(path, earlier)
    result = count_reviewed(list(_list_mitoses(marks, path, earlier, basis)), earlier, basis)
    if open_questions := sum(normalise_label(mark.label or "") == DOUBTFUL for mark in marks):
        result.notes.append(f"{open_questions} cells are still classed doubtful, and do not count.")
    overview = None
    if results.has_overview(receipt):
        with ExitStack() as stack:
            image = results.receipts.locate_image(receipt)
            is_there = image.exists() and fingerprint_file(image) == receipt.fingerprint
            raster = stack.enter_context(open_raster(image, result.mpp)) if is_there else None
            overview = draw_overview(raster, basis.thumbnail, result, [], image.name)
    results.revise(receipt, Findings(result, overview=overview))
    return result


def _read_marks(path: Path, earlier: Detections) -> list[Mark]:
    """Returns a file's marks with their classes, in the image's pixels. Rulers are passed over."""
    document = open_document(path, FolderSettings(), has_image=True)
    annotation = read_features(document.parse_json(), document)
    classer = Classer(Vocabulary(), [])
    labelled = (classer.label(mark.move(1, earlier.origin)) for mark in annotation.marks)
    return [mark for mark in labelled if mark.label or not mark.is_line]


def _list_mitoses(
    marks: list[Mark], path: Path, earlier: Detections, basis: Basis
) -> Iterator[Detection]:
    """Yields the marks that are mitoses, each cell once. One that could be anything is refused."""
    vocabulary, mpp = Vocabulary(), earlier.mpp
    bounds = shapely.box(*(basis.thumbnail.bounds_um / mpp).ravel()).buffer(1)
    taken: list[complex] = []
    for mark in (cell for whole in marks for cell in split_cells(whole, mpp)):
        label = normalise_label(mark.label or "")
        place = f"({mark.x_px - earlier.origin[0]:.0f}, {mark.y_px - earlier.origin[1]:.0f})"
        is_large = mark.is_line or is_area(mark, mpp)
        is_positive = bool(label) and vocabulary.is_positive(label)
        if is_large and is_positive:
            raise MitorayError(f"{path}: the mitosis at {place} is no single cell. Mark each one.")
        if not (is_large or label == DOUBTFUL or (label and vocabulary.knows(label))):
            cause = f"the unknown class '{mark.label}'" if label else "no class"
            raise MitorayError(
                f"{path}: the mark at {place} has {cause}. Class it as mitosis or look-alike."
            )
        if not is_positive:
            continue
        if not shapely.intersects_xy(bounds, mark.x_px, mark.y_px):
            raise MitorayError(
                f"{path}: {place} lies outside the image. Export that image's marks."
            )
        centre = complex(mark.x_px, mark.y_px)
        if np.abs(np.subtract(taken, centre)).min(initial=np.inf) * mpp > SAME_CELL_UM:
            taken.append(centre)
            is_atypical = label == normalise_label(ATYPICAL_MITOSIS)
            yield Detection(
                x=round(mark.x_px, 1),
                y=round(mark.y_px, 1),
                probability=1,
                outline=_outline(mark, mpp).round(1).tolist(),
                atypical=None if earlier.atypical_count is None else float(is_atypical),
            )


def _outline(mark: Mark, mpp: float) -> np.ndarray:
    if parts := list_polygons(mark.shape):
        return shapely.get_coordinates(max(parts, key=lambda part: part.area).exterior)[:-1]
    return np.asarray(RADIUS_UM / mpp * np.c_[RAYS.real, RAYS.imag] + (mark.x_px, mark.y_px))
