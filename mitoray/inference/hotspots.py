"""The hotspot: the window that holds a given area of tissue, and the most mitoses.

A window is a square, grown around a place in the tissue until it holds that much. So it runs along
a narrow core, and reaches across glass to the nearest fragments.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from mitoray.inference.scanning import Thumbnail

MOST_CENTRES = 10_000
REFINED = 32
"""This many of the fullest windows on a coarse grid are shifted in finer steps."""

OUTLINE_PX = 400
BRIDGED_UM = 100
"""The outline passes over gaps in the tissue that are narrower than this."""


@dataclass(frozen=True)
class Window:
    """A hotspot's count, the outlines of its tissue, their corners, and the whole window's."""

    count: int
    corners_um: np.ndarray
    outlines_um: list[np.ndarray]
    box_um: np.ndarray


class _Sums:
    """Adds up a map's values over boxes, whose edges may cut its pixels."""

    def __init__(self, values: np.ndarray) -> None:
        self.table = cv2.integral(values if values.dtype == np.uint8 else values.astype(np.float64))
        self.size = np.array(values.shape[::-1])

    def over(self, lows_px: np.ndarray, highs_px: np.ndarray) -> np.ndarray:
        (left, top), (right, bottom) = (own.clip(0, self.size).T for own in (lows_px, highs_px))
        at = self._interpolate
        return at(right, bottom) - at(left, bottom) - at(right, top) + at(left, top)

    def _interpolate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        column = np.minimum(x.astype(int), self.size[0] - 1)
        row = np.minimum(y.astype(int), self.size[1] - 1)
        values, stride = self.table.ravel(), self.size[0] + 1
        first, share = row * stride + column, x - column
        upper, lower = (
            values.take(at) * (1 - share) + values.take(at + 1) * share
            for at in (first, first + stride)
        )
        return np.asarray(upper * (row + 1 - y) + lower * (y - row))


class Windows:
    """The windows that hold `tissue_mm2` of an image, which must have that much.

    They do not depend on the mitoses, so a review that counts again and again keeps them.
    """

    def __init__(self, thumbnail: Thumbnail, tissue_mm2: float) -> None:
        self.thumbnail, self.tissue_mm2 = thumbnail, tissue_mm2
        pixel_um, (height, width) = thumbnail.pixel_um, thumbnail.tissue.shape
        self._areas = _Sums(thumbnail.tissue * pixel_um.prod() / 1e6)
        step_px = max(np.sqrt(height * width / MOST_CENTRES), 50 * tissue_mm2**0.5 / pixel_um.min())
        centres_px = _make_grid(np.arange(0, width, step_px), np.arange(0, height, step_px))
        # A window around glass could take a long sliver from the edge of the tissue.
        around = self._areas.over(centres_px - step_px, centres_px + step_px)
        self._centres_px = centres_px[around >= around.max() / 4]
        self._coarse_px = self._grow(self._centres_px, 12)
        self._shifts_px = _make_grid(*[np.linspace(-step_px, step_px, 11)] * 2)
        self._fine_px: dict[int, np.ndarray] = {}

    def _grow(self, centres_px: np.ndarray, halvings: int) -> np.ndarray:
        """Returns both corners of each centre's window, by bisection of its reach."""
        pixel_um, bounds_um = self.thumbnail.pixel_um, self.thumbnail.bounds_um
        short = np.zeros((len(centres_px), 1))
        long = short + (bounds_um[1] - bounds_um[0]).max()
        for _ in range(halvings):
            reach_um = (short + long) / 2
            reach_px = reach_um / pixel_um
            is_enough = (
                self._areas.over(centres_px - reach_px, centres_px + reach_px) >= self.tissue_mm2
            )
            short = np.where(is_enough[:, None], short, reach_um)
            long = np.where(is_enough[:, None], reach_um, long)
        return np.array([centres_px - long / pixel_um, centres_px + long / pixel_um])

    def _refine(self, indices: list[int]) -> np.ndarray:
        """Returns the corners of the windows that lie around some of the coarse ones."""
        if new := [index for index in indices if index not in self._fine_px]:
            nearby_px = self._centres_px[new, None] + self._shifts_px
            grown_px = np.split(self._grow(nearby_px.reshape(-1, 2), 18), len(new), axis=1)
            self._fine_px |= zip(new, grown_px, strict=True)
        return np.concatenate([self._fine_px[index] for index in indices], axis=1)

    def _search(self, points_um: np.ndarray) -> tuple[int, np.ndarray]:
        """Returns the highest count, and the corners of its window in the thumbnail's pixels."""
        size_px = self.thumbnail.tissue.shape[::-1]
        points_px = self.thumbnail.in_pixels(points_um)
        cells = points_px[is_inside(points_px, np.zeros(2), np.array(size_px))].astype(int)
        binned = np.zeros(size_px[::-1], np.uint8)
        columns, rows = cells.clip(max=np.subtract(size_px, 1)).T
        np.add.at(binned, (rows, columns), 1)
        lows_px, highs_px = self._coarse_px
        # Of equally full windows, the most compact is the one that a pathologist would take.
        held = _Sums(binned).over(lows_px, highs_px).round(1)
        order = np.lexsort(((highs_px - lows_px)[:, 0], -held))
        lows_px, highs_px = self._refine(order[:REFINED].tolist())
        counts = _count_inside(points_px, lows_px, highs_px)
        best = np.lexsort(((highs_px - lows_px)[:, 0].round(2), -counts))[0]
        return int(counts[best]), np.clip([lows_px[best], highs_px[best]], 0, size_px)

    def count_fullest(self, points_um: np.ndarray) -> int:
        return self._search(points_um)[0] if len(points_um) else 0

    def find_fullest(self, points_um: np.ndarray) -> Window:
        count, box_px = self._search(points_um)
        box_um = self.thumbnail.bounds_um[0] + box_px * self.thumbnail.pixel_um
        outlines_um = _trace(self.thumbnail, box_um, points_um)
        joined = np.vstack(outlines_um)
        return Window(count, np.array([joined.min(0), joined.max(0)]), outlines_um, box_um)


def find_hotspot(points_um: np.ndarray, thumbnail: Thumbnail, tissue_mm2: float) -> Window:
    """Returns the fullest window that holds `tissue_mm2`. The image must have that much."""
    return Windows(thumbnail, tissue_mm2).find_fullest(points_um)


def _make_grid(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)


def _count_inside(points: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Counts the points in each box, a group of neighbouring boxes at a time."""
    counts = []
    for own_lows, own_highs in zip(
        *(np.array_split(a, REFINED) for a in (lows, highs)), strict=True
    ):
        near = points[is_inside(points, own_lows.min(axis=0), own_highs.max(axis=0))]
        counts.append(is_inside(near, own_lows[:, None], own_highs[:, None]).sum(axis=1))
    return np.concatenate(counts)


def is_inside(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    across, down = (
        (points[..., axis] >= low[..., axis]) & (points[..., axis] <= high[..., axis])
        for axis in (0, 1)
    )
    return np.asarray(across & down)


def _trace(thumbnail: Thumbnail, corners_um: np.ndarray, points_um: np.ndarray) -> list[np.ndarray]:
    """Outlines the tissue in a window, with every point that the window holds."""
    xs_um, ys_um = np.linspace(corners_um[0], corners_um[1], OUTLINE_PX).T
    step_um = np.diff(corners_um, axis=0)[0] / (OUTLINE_PX - 1)
    last = np.array(thumbnail.tissue.shape[::-1]) - 1
    columns, rows = thumbnail.in_pixels(np.c_[xs_um, ys_um]).astype(int).clip(0, last).T
    mask = np.uint8(thumbnail.tissue[np.ix_(rows, columns)] > 0)
    held = np.rint((points_um[is_inside(points_um, *corners_um)] - corners_um[0]) / step_um)
    for point in held.astype(int).tolist():
        cv2.circle(mask, point, 4, 1, -1)
    kernel = np.ones(2 * np.ceil(BRIDGED_UM / 2 / step_um[::-1]).astype(int) + 1, np.uint8)
    mask = cv2.dilate(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, kernel), None)
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [corners_um[0] + contour[:, 0] * step_um for contour in contours]
