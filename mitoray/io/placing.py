"""Brings marks into their image's pixels, from the unit and the origin that their file has."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mitoray.errors import MitorayError
from mitoray.geometry import as_points, distances
from mitoray.io.folder_settings import Unit
from mitoray.io.images import MAX_PATCH_UM, UM_PER_UNIT, Raster, contradicts
from mitoray.io.marks import Annotation, Mark, area

SIZE_SLACK_PX = 2  # converters state sizes that are a pixel off
OTHER_RESOLUTION = 1.3
WIDEST_CELL_UM = 25
"""Pieces whose centres lie further apart are no two halves of one mitosis."""

SAME_CELL_UM, NEAREST_CELLS_UM = 3, 6
"""Nearer marks are of one cell, or may be. No two of MIDOG++'s 11,937 mitoses lie within 6 µm."""


def place_marks(
    annotation: Annotation, raster: Raster, image: object, unit: Unit | None = None
) -> Annotation:
    """Returns marks in pixels from the corner, with the image's size and resolution.

    `unit` serves if the file states none. The result's own is None if both are missing.
    """
    if annotation.marks:
        _check_image(annotation, raster, image)
    unit = annotation.unit or unit
    pyramid, size_px = raster.pyramid, np.array(raster.size_px)
    own = pyramid.stated
    is_stated = own and own.meaningful and not contradicts(own, raster.mpp)
    pixel_um = np.array([own.x_mpp, own.y_mpp] if own and is_stated else [raster.mpp] * 2)
    scales: dict[str | None, Any] = {
        None: 1,
        "px": 1,
        "fraction": size_px,
        "percent": size_px / 100,
    }
    scale = scales[unit] if unit in scales else UM_PER_UNIT[str(unit)] / pixel_um
    offset = {
        "corner": 0,
        "bounds": raster.bounds_px[:2],
        "centre": size_px / 2 - pyramid.centre_um / pixel_um,
    }[annotation.origin]
    found = annotation.marks
    if np.any(scale != 1) or np.any(offset):
        found = tuple(mark.move(scale, offset) for mark in found)
    is_checked = unit or np.any(offset)
    placed = replace(annotation, marks=found, size_px=raster.size_px, mpp=raster.mpp)
    return replace(placed, unit="px" if is_checked else None, origin="corner")


def is_same_size(first_px: tuple[int, int], second_px: tuple[int, int]) -> bool:
    return all(
        abs(one - other) <= SIZE_SLACK_PX for one, other in zip(first_px, second_px, strict=True)
    )


def _check_image(annotation: Annotation, raster: Raster, image: object) -> None:
    source, size_px = annotation.source, raster.size_px
    if raster.pyramid.rotated:
        raise MitorayError(
            f"{image}: has an EXIF rotation, which some annotation tools apply and others ignore."
            " Save it without one, the way round that it was annotated."
        )
    if raster.pyramid.scans > 1:
        raise MitorayError(
            f"{source}: does not say which of the {raster.pyramid.scans} scans in {image} it was"
            " drawn on. Save that scan as a file of its own."
        )
    if annotation.size_px and not is_same_size(annotation.size_px, size_px):
        raise MitorayError(
            f"{source}: was drawn on an image of {annotation.size_px} px, but {image} has"
            f" {size_px}. Use the image that was annotated."
        )
    stated = annotation.mpp or raster.mpp
    if not 1 / OTHER_RESOLUTION < stated / raster.mpp < OTHER_RESOLUTION:
        raise MitorayError(
            f"{source}: was drawn at {stated:g} µm per pixel, but {image} has {raster.mpp:g}."
            " Use the image that was annotated."
        )


def check_units(placed: Sequence[Annotation]) -> None:
    """Refuses marks without a stated unit whose numbers look like anything but pixels."""
    unstated = [own for own in placed if own.unit is None and own.marks]
    for annotation in unstated:
        points = _list_centres(annotation)
        if np.abs(points).max() <= 1 and (points % 1).any():
            raise _doubt_unit(annotation.source, "fractions of the image", "fraction")
    for group in *([own] for own in unstated), unstated:
        if group and _look_like_micrometres(group):
            raise _doubt_unit(group[0].source, "micrometres", "um")


def _list_centres(annotation: Annotation) -> np.ndarray:
    return as_points([(mark.x_px, mark.y_px) for mark in annotation.marks])


def _look_like_micrometres(group: Sequence[Annotation]) -> bool:
    """Tells whether marks fill the corner to which micrometres would shrink them, beyond chance."""
    shares, chance, has_decimals = [], 1.0, False
    for annotation in group:
        points, mpp = _list_centres(annotation), annotation.mpp or 1
        size_um = as_points(annotation.size_px) * mpp
        shares.append(points / size_um)
        chance *= min(mpp, 1) ** points.size
        has_decimals |= bool((points % 0.5).any())
    reach = np.vstack(shares).max(axis=0)
    if reach.max() > 1:
        return False
    is_unlikely = reach.min() > 0.4 and chance < (1e-3 if has_decimals else 1e-9)
    return bool(is_unlikely or all(annotation.may_be_um for annotation in group))


def _doubt_unit(source: Path, name: str, unit: Unit) -> MitorayError:
    return MitorayError(
        f"{source}: its coordinates could be {name}, and it does not say. Write 'unit: {unit}' or"
        " 'unit: px' in dataset.yaml."
    )


def is_area(mark: Mark, mpp: float) -> bool:
    """Tells whether a shape is too large for a cell."""
    return not mark.is_line and mark.width_px * mpp > MAX_PATCH_UM


def split_cells(mark: Mark, mpp: float) -> list[Mark]:
    """Splits outlines that were merged into one object, but keeps a dividing cell's halves."""
    parts = shapely.get_parts(mark.shape) if mark.shape is not None else ()
    if len(parts) < 2:
        return [mark]
    centres = shapely.get_coordinates(shapely.centroid(parts))
    free, cells = np.ones(len(parts), bool), []
    while free.any():
        own = free & (distances(centres[[free.argmax()]], centres)[0] * mpp <= WIDEST_CELL_UM)
        free &= ~own
        cell = area(list(parts[own]))
        cells.append(replace(mark, x_px=cell.x_px, y_px=cell.y_px, shape=cell.shape))
    return cells
