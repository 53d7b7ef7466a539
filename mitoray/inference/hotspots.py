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
    """A hotspot's count, its corners, and the outlines of the tissue in it."""

    count: int
    corners_um: np.ndarray
    outlines_um: list[np.ndarray]


class _Sums:
    """Adds up a map's values over boxes, whose edges may cut its pixels."""

    def __init__(self, values: np.ndarray) -> None:
        self.table = cv2.integral(values.astype(np.float64))
        self.size = np.array(values.shape[::-1])

    def over(self, lows_px: np.ndarray, highs_px: np.ndarray) -> np.ndarray:
        (left, top), (right, bottom) = (own.clip(0, self.size).T for own in (lows_px, highs_px))
        at = self._interpolate
        return at(right, bottom) - at(left, bottom) - at(right, top) + at(left, top)

    def _interpolate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        column = np.minimum(x.astype(int), self.size[0] - 1)
        row = np.minimum(y.astype(int), self.size[1] - 1)
        upper, lower = (
            self.table[own, column] * (column + 1 - x) + self.table[own, column + 1] * (x - column)
            for own in (row, row + 1)
        )
        return np.asarray(upper * (row + 1 - y) + lower * (y - row))


def find_hotspot(points_um: np.ndarray, thumbnail: Thumbnail, tissue_mm2: float) -> Window:
    """Returns the fullest window that holds `tissue_mm2`. The image must have that much."""
    pixel_um, (height, width) = thumbnail.pixel_um, thumbnail.tissue.shape
    points_px = thumbnail.in_pixels(points_um)
    areas = _Sums(thumbnail.tissue * pixel_um.prod() / 1e6)

    def grow(centres_px: np.ndarray, halvings: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the corners of each centre's window, by bisection of its reach."""
        short = np.zeros((len(centres_px), 1))
        long = short + (thumbnail.bounds_um[1] - thumbnail.bounds_um[0]).max()
        for _ in range(halvings):
            reach_um = (short + long) / 2
            held = areas.over(centres_px - reach_um / pixel_um, centres_px + reach_um / pixel_um)
            is_enough = held[:, None] >= tissue_mm2
            short, long = np.where(is_enough, short, reach_um), np.where(is_enough, reach_um, long)
        return centres_px - long / pixel_um, centres_px + long / pixel_um

    step_px = max(np.sqrt(height * width / MOST_CENTRES), 50 * tissue_mm2**0.5 / pixel_um.min())
    centres_px = _make_grid(np.arange(0, width, step_px), np.arange(0, height, step_px))
    # A window around glass could take a long sliver from the edge of the tissue.
    around = areas.over(centres_px - step_px, centres_px + step_px)
    centres_px = centres_px[around >= around.max() / 4]
    binned = np.histogramdd(points_px[:, ::-1], (height, width), [(0, height), (0, width)])[0]
    lows_px, highs_px = grow(centres_px, 12)
    # Of equally full windows, the most compact is the one that a pathologist would take.
    order = np.lexsort(
        ((highs_px - lows_px)[:, 0], -_Sums(binned).over(lows_px, highs_px).round(1))
    )
    shifts_px = np.linspace(-step_px, step_px, 11)
    nearby_px = centres_px[order[:REFINED], None] + _make_grid(shifts_px, shifts_px)
    lows_px, highs_px = grow(nearby_px.reshape(-1, 2), 18)
    counts = _count_inside(points_px, lows_px, highs_px)
    best = np.lexsort(((highs_px - lows_px)[:, 0].round(2), -counts))[0]
    box_px = np.clip([lows_px[best], highs_px[best]], 0, (width, height))
    corners_um = thumbnail.bounds_um[0] + box_px * pixel_um
    outlines_um = _trace(thumbnail, corners_um, points_um)
    joined = np.vstack(outlines_um)
    return Window(int(counts[best]), np.array([joined.min(0), joined.max(0)]), outlines_um)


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
    return np.asarray(((points >= low) & (points <= high)).all(axis=-1))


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
