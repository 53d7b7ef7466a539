"""Pixels of known resolution: in memory, or in a pyramid that is read a region at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.errors import MitorayError, ResolutionError, UsageError

FINEST_MPP, COARSEST_MPP = 0.05, 1.1
UM_PER_INCH = 25_400
UM_PER_UNIT: dict[str, float] = {
    "inch": UM_PER_INCH,
    **dict.fromkeys(("m", "meter"), 1e6),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("µm", "\u03bcm", "um", "micron", "microns", "micrometer", "\\u00b5m"), 1),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
}
PRINTING_DPI = 4800
"""A resolution tag up to this is a screen's or a printer's, and says nothing of the tissue."""

SQUARE, AGREEING = 1.05, 1.1


@dataclass(frozen=True)
class StatedResolution:
    """What a file says of its pixels. `as_dpi` marks a tag that every image tool fills in."""

    x_mpp: float
    y_mpp: float
    as_dpi: bool = False

    @property
    def mpp(self) -> float:
        return float(f"{math.sqrt(self.x_mpp * self.y_mpp):.6g}")

    @property
    def meaningful(self) -> bool:
        return not self.as_dpi or UM_PER_INCH / self.mpp > PRINTING_DPI * 1.001


class FolderMpp(float):
    """A resolution from dataset.yaml. Unlike `--mpp`, it may not contradict a file's own."""


class FallbackMpp(float):
    """A resolution for a file that states none."""


def make_resolution(x_mpp: float, y_mpp: float, as_dpi: bool = False) -> StatedResolution | None:
    """Returns what a file states, or None if its numbers cannot be a resolution."""
    usable = all(1e-9 < value < 1e9 for value in (x_mpp, y_mpp))
    return StatedResolution(x_mpp, y_mpp, as_dpi) if usable else None


def check_mpp(mpp: float, name: object) -> float:
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UsageError(
            f"{name}: {mpp:g} µm per pixel is outside {FINEST_MPP} to {COARSEST_MPP}, where mitoses"
            " can be seen. Give micrometres per pixel: about 0.25 at 40x and 0.5 at 20x."
        )
    return float(mpp)


def contradicts(own: StatedResolution | None, mpp: float) -> bool:
    """Tells whether a file's own resolution differs from `mpp` by more than a tenth."""
    return bool(own and own.meaningful and not 1 / AGREEING <= own.mpp / mpp <= AGREEING)


def resolve_mpp(given: float | None, own: StatedResolution | None, name: object) -> float:
    """Returns the resolution to use: the given one, or else the file's. It is never guessed."""
    if isinstance(given, FallbackMpp) and own and own.meaningful:
        given = None
    if given is not None:
        mpp = check_mpp(given, name)
        if own and isinstance(given, FolderMpp) and contradicts(own, mpp):
            raise _refuse_resolution(
                f"{name}: states {own.mpp:g} µm per pixel, but its folder's settings say {mpp:g}.",
                "Remove 'mpp' in dataset.yaml to trust the file, or overrule both with --mpp.",
            )
        return mpp
    if own is None or not own.meaningful:
        cause = f" (its {UM_PER_INCH / own.mpp:.0f} dpi is a print setting)" if own else ""
        raise _refuse_resolution(
            f"{name}: the resolution is unknown{cause}.",
            "Give micrometres per pixel as mpp (--mpp 0.25), or write 'mpp: 0.25' in the folder's"
            " dataset.yaml.",
        )
    overrule = "If the file is wrong, overrule it with --mpp."
    if not 1 / SQUARE <= own.x_mpp / own.y_mpp <= SQUARE:
        raise _refuse_resolution(
            f"{name}: its pixels are not square ({own.x_mpp:g} by {own.y_mpp:g} µm). Export it"
            " with square pixels.",
            overrule,
        )
    if not FINEST_MPP <= own.mpp <= COARSEST_MPP:
        fault = "coarse to show a mitosis" if own.mpp > COARSEST_MPP else "fine to be a scan"
        raise _refuse_resolution(
            f"{name}: at {own.mpp:.3g} µm per pixel it is too {fault}. Use a scan at 20x or 40x.",
            overrule,
        )
    return own.mpp


def _refuse_resolution(fault: str, remedy: str) -> ResolutionError:
    return ResolutionError(f"{fault} {remedy}", fault)


MAX_PATCH_UM = 140
BLANK = 236


@dataclass(frozen=True)
class Image:
    """RGB pixels, uint8 of shape (height, width, 3), at `mpp` micrometres per pixel."""

    pixels: np.ndarray
    mpp: float

    @property
    def size_um(self) -> np.ndarray:
        return np.array(self.pixels.shape[1::-1]) * self.mpp

    def at(self, mpp: float) -> "Image":
        """Resamples to `mpp`, by exactly the ratio of the resolutions so that nothing drifts."""
        scale = self.mpp / mpp
        if scale == 1:
            return self
        if min(self.pixels.shape[:2]) * scale < 1:
            return Image(self.pixels[:1, :1], mpp)
        step = max(scale, 0.5)  # OpenCV halves four times as fast as it takes any other share
        pixels = cv2.resize(self.pixels, None, fx=step, fy=step, interpolation=_choose_filter(step))
        if step != scale:
            return Image(pixels, 2 * self.mpp).at(mpp)
        return Image(pixels, mpp)

    def part(self, low_um: np.ndarray, high_um: np.ndarray) -> "Image":
        """Returns the part between two corners, which is never empty."""
        left, top = np.clip(low_um / self.mpp, 0, np.array(self.pixels.shape[1::-1]) - 1).astype(
            int
        )
        right, bottom = np.maximum(np.rint(high_um / self.mpp).astype(int), (left + 1, top + 1))
        return Image(self.pixels[top:bottom, left:right], self.mpp)

    def centre(self, side_px: int, mpp: float) -> np.ndarray:
        return np.asarray(self.patches(self.size_um[None] / 2, side_px, mpp)[0])

    def patches(self, centres_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        """Cuts squares around the centres, shape (n, side, side, 3), mirrored past the edge."""
        native_px = max(1, round(side_px * mpp / self.mpp))
        corners = np.rint(centres_um / self.mpp - native_px / 2).astype(int)
        method = _choose_filter(side_px / native_px)
        patches = np.empty((len(corners), side_px, side_px, 3), np.uint8)
        for patch, (x, y) in zip(patches, corners, strict=True):
            rows = _mirror_indices(y, native_px, self.pixels.shape[0])
            columns = _mirror_indices(x, native_px, self.pixels.shape[1])
            window = self.pixels[rows][:, columns]
            patch[:] = cv2.resize(window, (side_px, side_px), interpolation=method)
        return patches


def _choose_filter(scale: float) -> int:
    return cv2.INTER_AREA if scale < 0.75 else cv2.INTER_CUBIC


def _mirror_indices(start: int, count: int, length: int) -> slice | np.ndarray:
    if start >= 0 and start + count <= length:
        return slice(start, start + count)
    folded = np.arange(start, start + count) % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)


def check_patch_size(size_um: np.ndarray, name: object) -> None:
    if size_um.max() > MAX_PATCH_UM:
        raise MitorayError(
            f"{name}: at {size_um.max():.0f} µm it is a field, not a patch around one cell (at most"
            f" {MAX_PATCH_UM} µm). Check the resolution, or treat it as a field."
        )


Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

LEVEL_SLACK = 1.1
"""A level this much coarser than asked for still serves: scanners' 40x runs from 0.22 to 0.27."""


@dataclass(frozen=True)
class Level:
    """One level of a pyramid. `read` returns a box as RGB uint8, and works from any thread."""

    size_px: tuple[int, int]
    read: Callable[[Box], np.ndarray]
    tile_px: tuple[int, int] | None = None


@dataclass(frozen=True)
class Pyramid:
    """What a file holds, finest level first.

    `scanned_px` is a slide's bounds, if it has any. `notes` name what else the file holds.
    `centre_um` is the place of the image's centre on the glass, as Hamamatsu states it.
    """

    levels: Sequence[Level]
    stated: StatedResolution | None = None
    scanned_px: Box | None = None
    rotated: bool = False
    is_slide: bool = False
    notes: tuple[str, ...] = ()
    scans: int = 1
    centre_um: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class Raster:
    """A pyramid with its resolution. Micrometres count from the finest level's top left corner."""

    pyramid: Pyramid
    mpp: float

    @classmethod
    def of(cls, image: Image) -> "Raster":
        return cls(wrap_pixels(image.pixels), image.mpp)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.pyramid.levels[0].size_px

    @property
    def bounds_px(self) -> Box:
        return self.pyramid.scanned_px or (0, 0, *self.size_px)

    @property
    def bounds_um(self) -> np.ndarray:
        """The top left and the bottom right corner, shape (2, 2)."""
        return np.reshape(self.bounds_px, (2, 2)) * self.mpp

    @property
    def area_mm2(self) -> float:
        return float(np.diff(self.bounds_um, axis=0).prod()) / 1e6

    def level_for(self, mpp: float) -> Level:
        """Returns the coarsest level that is fine enough."""
        finest, *others = self.pyramid.levels
        fine = [level for level in others if self.pixel_um(level).mean() <= mpp * LEVEL_SLACK]
        return fine[-1] if fine else finest

    def pixel_um(self, level: Level) -> np.ndarray:
        """Returns a level's pixel size on each axis. A rounded downsample would drift."""
        return np.asarray(np.divide(self.size_px, level.size_px) * self.mpp)

    def region(self, corners_um: np.ndarray, mpp: float) -> tuple[Image, np.ndarray]:
        """Reads what exists between two corners, at `mpp` or finer. Also returns its origin."""
        level = self.level_for(mpp)
        pixel_um = self.pixel_um(level)
        start, stop = np.rint(corners_um / pixel_um).astype(int)
        start = start.clip(0, np.subtract(level.size_px, 1))
        left, top, right, bottom = np.r_[start, stop.clip(start + 1, level.size_px)].tolist()
        return Image(level.read((left, top, right, bottom)), pixel_um.mean()), start * pixel_um

    def cut(self, box_px: Box) -> Image:
        """Reads a box of the finest level."""
        return Image(self.pyramid.levels[0].read(box_px), self.mpp)

    def patch(self, centre_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        reach_um = side_px * mpp / 2 + 2
        image, origin_um = self.region(np.array([centre_um - reach_um, centre_um + reach_um]), mpp)
        return np.asarray(image.patches((centre_um - origin_um)[None], side_px, mpp)[0])

    def view(self, centre_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        """Cuts a square for a person to look at: what lies past the edge is blank, not mirrored."""
        pixels = self.patch(centre_um.clip(*self.bounds_um), side_px, mpp)
        steps_um = (np.arange(side_px) + 0.5 - side_px / 2) * mpp
        places_um = centre_um + steps_um[:, None]
        is_past = (places_um < self.bounds_um[0]) | (places_um > self.bounds_um[1])
        pixels[:, is_past[:, 0]] = pixels[is_past[:, 1]] = BLANK
        return pixels


def wrap_pixels(pixels: np.ndarray) -> Pyramid:
    height, width = pixels.shape[:2]
    return Pyramid([Level((width, height), lambda box: pixels[box[1] : box[3], box[0] : box[2]])])


def blend_onto_glass(pixels: np.ndarray) -> np.ndarray:
    """Converts RGBA to RGB. What is transparent was not scanned, and becomes white like glass."""
    colours = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(pixels, 3)
    if alpha.min() == 255:
        return np.asarray(colours)
    return np.asarray(~cv2.multiply(~colours, cv2.merge([alpha] * 3), scale=1 / 255))
