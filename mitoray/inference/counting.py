"""From judged cells, or a person's marks, to a result: the count, the hotspot and the score."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import safetensors.numpy

from mitoray.geometry import as_points
from mitoray.inference.bundle import Manifest
from mitoray.inference.candidates import Cells
from mitoray.inference.familiarity import list_warnings
from mitoray.inference.grading import infer_score, list_limits, mitotic_score
from mitoray.inference.hotspots import Window, find_hotspot, is_inside
from mitoray.inference.quality import Condition, Fault, describe_wrong_size, list_doubts
from mitoray.inference.results import (
    Detection,
    Detections,
    Exclusion,
    Hotspot,
    Point,
    Ring,
    check_threshold,
    check_window,
    count_atypical,
    list_detections,
    list_points,
)
from mitoray.inference.scanning import Scan, Thumbnail

DOUBTFUL = 0.1, 0.9
"""A cell whose probability lies between these is worth a person's look."""

MOST_DECIDING = 12
LEAST_DRAWN_UM2 = 2500


@dataclass(frozen=True)
class Basis:
    """What a count rests on, beside its cells.

    `notes` describe the image, and `doubts` are the reasons for which it can have no score.
    `doubtful` has x, y and the probability of each cell that is not counted, but worth a look.
    """

    thumbnail: Thumbnail
    window_mm2: float
    notes: list[str]
    doubts: list[str]
    doubtful: list[tuple[float, float, float]]

    def pack(self) -> bytes:
        thumbnail = self.thumbnail
        pictures = {
            "picture": cv2.imencode(".jpg", thumbnail.picture)[1],
            "tissue": cv2.imencode(".png", np.rint(65535 * thumbnail.tissue).astype(np.uint16))[1],
            "faults": cv2.imencode(".png", thumbnail.faults)[1],
        }
        others = self.window_mm2, self.notes, self.doubts, self.doubtful
        rest = json.dumps([thumbnail.bounds_um.tolist(), *others])
        return safetensors.numpy.save(pictures | {"rest": np.frombuffer(rest.encode(), np.uint8)})

    @staticmethod
    def unpack_picture(content: bytes) -> np.ndarray:
        picture = safetensors.numpy.load(content)["picture"]
        return np.asarray(cv2.imdecode(picture, cv2.IMREAD_UNCHANGED))

    @classmethod
    def unpack(cls, content: bytes) -> "Basis":
        arrays = safetensors.numpy.load(content)
        bounds_um, *rest = json.loads(arrays.pop("rest").tobytes())
        own = {name: cv2.imdecode(array, cv2.IMREAD_UNCHANGED) for name, array in arrays.items()}
        own["tissue"] = own["tissue"] / np.float32(65535)
        return cls(Thumbnail(np.array(bounds_um), **own), *rest)


def check_image(
    condition: Condition, stain: np.ndarray | None, cells: Cells, manifest: Manifest
) -> tuple[list[str], bool]:
    """Returns each reason to distrust an image's count, and whether it is unfamiliar."""
    limits = manifest.inference.quality
    doubts = list_doubts(condition, limits)
    warnings = list_warnings(manifest.references, manifest.familiarity, stain, cells.offsets)
    return doubts or warnings, bool(warnings or describe_wrong_size(condition, limits))


def count_scan(
    scan: Scan, manifest: Manifest, model_id: str, window_mm2: float, threshold: float
) -> tuple[Detections, Basis]:
    """Counts the cells from `threshold`, and scores the image if it can support that."""
    check_window(window_mm2)
    check_threshold(threshold)
    condition, mpp = scan.condition, scan.mpp
    doubts, is_unfamiliar = check_image(condition, scan.stain, scan.cells, manifest)
    probabilities = scan.cells.probabilities
    below = list_points(
        scan.cells[(probabilities >= DOUBTFUL[0]) & (probabilities < threshold)], mpp
    )
    doubtful = [(cell.x, cell.y, cell.probability) for cell in below]
    basis = Basis(scan.thumbnail, window_mm2, scan.notes, doubts, doubtful)
    detections = list_detections(scan.cells[scan.cells.probabilities >= threshold], mpp, manifest)
    values, window = _count_marks(detections, condition.tissue_mm2, mpp, basis)
    if window and not doubts:
        if threshold != manifest.threshold:  # the only one at which its errors are known
            points_um = scan.cells.points_um[scan.cells.probabilities >= manifest.threshold]
            window = find_hotspot(points_um, scan.thumbnail, window_mm2)
        values |= _score_scan(scan, window, window_mm2, manifest, values["notes"])
    result = Detections(
        atypical_count=count_atypical(detections) if manifest.tells_atypical else None,
        tissue_mm2=round(condition.tissue_mm2, 5),
        excluded_mm2=round(sum(condition.excluded_mm2.values()), 5),
        exclusions=_trace_exclusions(scan.thumbnail, mpp),
        mpp=mpp,
        origin=np.rint(scan.thumbnail.bounds_um[0] / mpp).tolist(),
        threshold=threshold,
        model=model_id,
        unfamiliar=is_unfamiliar,
        **values,
    )
    return result, basis


def _score_scan(
    scan: Scan, window: Window, window_mm2: float, manifest: Manifest, notes: list[str]
) -> dict[str, Any]:
    """Returns a result's fields for its score, from the hotspot at the model's own threshold."""
    tissue_mm2, threshold = scan.condition.tissue_mm2, manifest.threshold
    count = int(np.sum(scan.cells.probabilities >= threshold))
    grade = infer_score(count, tissue_mm2, window.count, window_mm2, manifest.errors)
    deciding, notes = [], notes.copy()
    if grade.lowest < grade.highest:
        deciding = _list_deciding(scan, window, threshold)
        notes.append(_explain_range(grade.lowest, window_mm2, len(deciding)))
    if grade.score != mitotic_score(window.count, window_mm2):
        notes.append(
            f"The score is not that of the hotspot's {window.count} detections from probability"
            f" {threshold:.2f}: it allows for the model's errors in {tissue_mm2:.0f} mm² of tissue."
        )
    scores = {"mitotic_score": grade.score, "score_range": (grade.lowest, grade.highest)}
    return scores | {"deciding": deciding, "notes": notes}


def count_reviewed(marks: Sequence[Detection], earlier: Detections, basis: Basis) -> Detections:
    """Returns an image's result for a person's marks, which are taken as true."""
    values, window = _count_marks(marks, earlier.tissue_mm2, earlier.mpp, basis)
    values |= {"reviewed": True, "deciding": [], "score_range": None}
    if earlier.atypical_count is not None:
        values["atypical_count"] = count_atypical(marks)
    if window and not basis.doubts:
        score = mitotic_score(window.count, basis.window_mm2)
        values |= {"mitotic_score": score, "score_range": (score, score)}
    return earlier.model_copy(update=values)


def _count_marks(
    marks: Sequence[Detection], tissue_mm2: float, mpp: float, basis: Basis
) -> tuple[dict[str, Any], Window | None]:
    """Returns those fields of a result that follow from its marks, but for a score."""
    window, hotspot, window_mm2 = None, None, basis.window_mm2
    notes = basis.notes + basis.doubts
    if tissue_mm2 >= window_mm2:
        points_um = as_points([(mark.x, mark.y) for mark in marks]) * mpp
        window = find_hotspot(points_um, basis.thumbnail, window_mm2)
        hotspot = describe_hotspot(window, mpp, window_mm2)
    elif tissue_mm2:
        notes.append(
            f"There is no score: it needs {window_mm2:g} mm² of usable tissue. Give a larger image"
            " or region."
        )
    values = {
        "count": len(marks),
        "detections": list(marks),
        "density_per_mm2": round(len(marks) / tissue_mm2, 3) if tissue_mm2 else None,
        "hotspot": hotspot,
        "mitotic_score": None,
        "notes": notes,
    }
    return values, window


def describe_hotspot(window: Window, mpp: float, window_mm2: float) -> Hotspot:
    (x, y), (width, height) = (np.diff(window.corners_um, axis=0, prepend=0) / mpp).round(1)
    box = {"x": x, "y": y, "width": width, "height": height}
    outlines = [_as_ring(outline_um, mpp) for outline_um in window.outlines_um]
    sizes = {"area_mm2": window_mm2, "tissue_mm2": window_mm2}
    return Hotspot(count=window.count, outlines=outlines, **box, **sizes)


def _list_deciding(scan: Scan, window: Window, threshold: float) -> list[Point]:
    """Returns the hotspot's doubtful cells that lie nearest to the threshold, on either side."""
    cells = scan.cells[is_inside(scan.cells.points_um, *window.corners_um)]
    return list_points(
        cells[rank_doubtful(cells.probabilities, threshold)[:MOST_DECIDING]], scan.mpp
    )


def rank_doubtful(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Returns the indices of the doubtful cells, the nearest to the threshold first."""
    lowest = min(DOUBTFUL[0], threshold)
    doubtful = np.flatnonzero((probabilities >= lowest) & (probabilities < DOUBTFUL[1]))
    return doubtful[np.argsort(np.abs(probabilities[doubtful] - threshold), kind="stable")]


def _explain_range(lowest: int, window_mm2: float, deciding: int) -> str:
    needed = list_limits(window_mm2)[lowest - 1] + 1
    cells = f"its {deciding} doubtful cells ('deciding')" if deciding else "its cells"
    return (
        f"The score may be above {lowest}, which takes {needed} mitoses in the hotspot."
        f" Check {cells} in the page, or in QuPath with 'mitoray recount'."
    )


def _trace_exclusions(thumbnail: Thumbnail, mpp: float) -> list[Exclusion]:
    """Outlines each patch of a fault, but for specks."""
    exclusions = []
    for fault in map(Fault, np.unique(thumbnail.faults[thumbnail.faults > 0]).tolist()):
        mask = np.uint8(thumbnail.faults == fault)
        contours, (links,) = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings: dict[int, list[Ring]] = {}
        for index in np.argsort(links[:, 3], kind="stable").tolist():  # outlines before holes
            contour, parent = contours[index], int(links[index, 3])
            if cv2.contourArea(contour) * thumbnail.pixel_um.prod() >= LEAST_DRAWN_UM2:
                outline_um = thumbnail.bounds_um[0] + (contour[:, 0] + 0.5) * thumbnail.pixel_um
                rings.setdefault(index if parent < 0 else parent, []).append(
                    _as_ring(outline_um, mpp)
                )
        exclusions += [Exclusion(cause=fault.title, rings=own) for own in rings.values()]
    return exclusions


def _as_ring(points_um: np.ndarray, mpp: float) -> Ring:
    return [(x, y) for x, y in (points_um / mpp).round(1).tolist()]
