"""A sample with its marks drawn on, to check them by eye."""

import cv2
import numpy as np

from mitoray.data.records import Sample

LONGEST_PX, RING_UM = 4000, 9
GREEN, BLUE, YELLOW = (0, 190, 0), (0, 110, 255), (255, 235, 0)


def drawn(sample: Sample) -> bytes:
    """A JPEG: mitoses ringed in green and look-alikes in blue, with any outlines in yellow."""
    image = sample.read()
    image = image.at(max(image.mpp, image.size_um.max() / LONGEST_PX))
    pixels, width = image.pixels.copy(), max(1, round(0.7 / image.mpp))
    for points_um, colour in (sample.mitoses_um, GREEN), (sample.lookalikes_um, BLUE):
        for centre in np.rint(points_um / image.mpp).astype(int).tolist():
            cv2.circle(pixels, centre, round(RING_UM / image.mpp), colour, width, cv2.LINE_AA)
    rings = [np.rint(ring / image.mpp).astype(np.int32) for ring in sample.outlines_um]
    cv2.polylines(pixels, rings, True, YELLOW, 1, cv2.LINE_AA)
    return bytes(cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1])
