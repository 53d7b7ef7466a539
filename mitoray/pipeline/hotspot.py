"""Where the mitoses are densest, and what that count means."""

import numpy as np

WINDOW_MM2 = 2.0
NOTTINGHAM_PER_MM2 = (3.65, 7.3)
"""The highest densities of the mitotic scores 1 and 2, in breast cancer."""


def mitotic_score(count: int, window_mm2: float) -> int:
    return 1 + sum(count / window_mm2 > limit for limit in NOTTINGHAM_PER_MM2)


def find_hotspot(
    points_um: np.ndarray, bounds_um: np.ndarray, window_mm2: float
) -> tuple[np.ndarray, int]:
    """The corners of the fullest window inside `bounds_um`, and its count.

    It is a square where one fits, and lies evenly around its points.
    """
    area_um2, extent = window_mm2 * 1e6, bounds_um[1] - bounds_um[0]
    width = min(max(area_um2**0.5, area_um2 / extent[1]), extent[0])
    size = np.array([width, area_um2 / width])
    points = points_um[np.argsort(points_um[:, 0])]
    ends = np.searchsorted(points[:, 0], points[:, 0] + size[0], "right")
    fullest = points[:0]
    # Some fullest window has a point on its left edge, and one on its top.
    for first, end in enumerate(ends):
        if end - first > len(fullest):
            strip = points[first:end][np.argsort(points[first:end, 1])]
            stops = np.searchsorted(strip[:, 1], strip[:, 1] + size[1], "right")
            top = (stops - np.arange(len(strip))).argmax()
            fullest = max(fullest, strip[top : stops[top]], key=len)
    held = fullest if len(fullest) else bounds_um
    corner = (held.min(axis=0) + held.max(axis=0) - size) / 2
    corner = np.maximum(np.minimum(corner, bounds_um[1] - size), bounds_um[0])
    return np.array([corner, corner + size]), len(fullest)
