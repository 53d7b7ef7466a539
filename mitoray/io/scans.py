"""Tells a file's scans from its label and previews, and makes one image of them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mitoray.io.images import COARSEST_MPP, LEVEL_SLACK, Box, Level, Pyramid, StatedResolution
from mitoray.io.pyramids import UnusableError, is_reduction, read_resized

_NO_SCAN = re.compile(r"(?i)(?<![a-z])(label|macro|thumbnail|preview|overview|barcode)(?![a-z])")
SAME_RESOLUTION = 0.02
GAP_PX = 256


@dataclass(frozen=True, eq=False)
class Picture:
    """One image of a file.

    `read` is given the smaller copies that could serve as its levels, and is None unless it is in
    colour. `is_declared` says that the file's metadata lists it as an image in its own right.
    """

    name: str
    size_px: tuple[int, int]
    stated: StatedResolution | None
    read: Callable[[Sequence["Picture"]], Pyramid] | None
    is_reduced: bool = False
    is_declared: bool = True
    source: Any = None

    @property
    def area_px(self) -> int:
        return math.prod(self.size_px)

    @property
    def mpp(self) -> float | None:
        """Its resolution, if that is one of a scan."""
        own = self.stated
        return own.mpp if own and own.meaningful and own.mpp <= COARSEST_MPP else None


def is_named_as_label(name: str) -> bool:
    """Tells whether a name is that of a slide's label or of a preview, which may show it."""
    return bool(_NO_SCAN.search(name))


def find_main_scan(pictures: Sequence[Picture]) -> Picture:
    """Returns the largest picture, of those with a scan's resolution and no label's name."""
    return max(
        pictures, key=lambda own: (bool(own.mpp), not is_named_as_label(own.name), own.area_px)
    )


def join_scans(pictures: Sequence[Picture]) -> Pyramid:
    """Reads every scan among a file's pictures, and notes any that could not be told."""
    main = find_main_scan(pictures)
    if main.read is None:
        raise UnusableError(f"its scan '{main.name}' is not upright RGB. Export it by itself.")
    wanted = [own for own in pictures if own is main or not is_named_as_label(own.name)]
    copies = [own for own in wanted if _is_smaller_copy(own, main)]
    scans, notes = {}, []
    for own in (own for own in wanted if own not in copies):
        name = f"{pictures.index(own) + 1}" + f" ('{own.name}')" * bool(own.name)
        if own.read and (own is main or _is_scan(own, main)):
            scans[name] = own.read(copies if own is main else ())
        else:
            notes.append(
                f"The file's image {name}, of {own.size_px[0]} x {own.size_px[1]} px, is unlike"
                " its scan and was not read. If it is tissue, save it by itself."
            )
    pyramid = _stack_scans(scans)
    return replace(pyramid, stated=main.stated, notes=(*pyramid.notes, *notes))


def _share_resolution(first: Picture, second: Picture) -> bool:
    return math.isclose(first.mpp or 0, second.mpp or 0, rel_tol=SAME_RESOLUTION)


def _is_smaller_copy(other: Picture, main: Picture) -> bool:
    if other.is_declared and other.mpp and _share_resolution(other, main):
        return False
    is_much_smaller = other.is_reduced or other.size_px[0] * 1.9 <= main.size_px[0]
    return is_much_smaller and is_reduction(other.size_px, main.size_px)


def _is_scan(other: Picture, main: Picture) -> bool:
    """Tells a further scan from a label or a preview that has no telling name."""
    if other.is_reduced:
        return False
    if other.mpp and not _share_resolution(other, main):
        raise UnusableError(
            f"holds scans of different resolutions: '{main.name}' at {main.mpp} and '{other.name}'"
            f" at {other.mpp} µm per pixel. Export each by itself."
        )
    return other.mpp is not None if main.mpp else other.area_px * 4 >= main.area_px


def _stack_scans(scans: Mapping[str, Pyramid]) -> Pyramid:
    """Lays scans of one resolution below one another, with glass between them."""
    pyramids = list(scans.values())
    if len(pyramids) == 1:
        return pyramids[0]
    sizes_px = np.array([pyramid.levels[0].size_px for pyramid in pyramids])
    *tops, end = np.r_[0, np.cumsum(sizes_px[:, 1] + GAP_PX)].tolist()
    whole_px = np.array([sizes_px[:, 0].max(), end - GAP_PX])
    deepest = max(pyramids, key=lambda pyramid: len(pyramid.levels))
    factors = [deepest.levels[0].size_px[0] / level.size_px[0] for level in deepest.levels]
    levels = [_stack_level(pyramids, tops, whole_px, factor) for factor in factors]
    places = ", ".join(
        f"image {name} from y = {top}" for name, top in zip(scans, tops, strict=True)
    )
    note = f"The file holds {len(scans)} scans. All count, laid below one another: {places}."
    notes = dict.fromkeys([note, *(own for pyramid in pyramids for own in pyramid.notes)])
    return replace(deepest, levels=levels, notes=tuple(notes), scans=len(scans))


def _stack_level(
    pyramids: Sequence[Pyramid], tops: Sequence[int], whole_px: np.ndarray, factor: float
) -> Level:
    def shrink(size_px: Sequence[int] | np.ndarray) -> tuple[int, int]:
        return math.ceil(size_px[0] / factor), math.ceil(size_px[1] / factor)

    def read(box: Box) -> np.ndarray:
        left, top, right, bottom = box
        pixels = np.full((bottom - top, right - left, 3), 255, np.uint8)
        for pyramid, own_top in zip(pyramids, tops, strict=True):
            width, height = size_px = shrink(pyramid.levels[0].size_px)
            shift = round(own_top / factor)
            first, last = max(top, shift), min(bottom, shift + height)
            if first < last and left < width:
                fine = [own for own in pyramid.levels if own.size_px[0] * LEVEL_SLACK >= width]
                own_box = left, first - shift, min(right, width), last - shift
                part = read_resized(fine[-1], size_px, own_box)
                pixels[first - top : last - top, : part.shape[1]] = part
        return pixels

    return Level(shrink(whole_px), read)
