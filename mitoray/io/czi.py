"""Zeiss's CZI, through its makers' library."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
from pylibCZIrw import czi

from mitoray.io.images import Box, Level, Pyramid, make_resolution
from mitoray.io.pyramids import UnusableError, convert_to_rgb, describe_planes

WHITE = 1.0, 1.0, 1.0
SMALLEST_LEVEL_PX = 512


@contextmanager
def open_czi(path: Path) -> Iterator[Pyramid]:
    """Opens all scenes as one image, each where it lay on the stage."""
    with czi.open_czi(str(path)) as file:
        if file.get_channel_pixel_type(0) not in ("Bgr24", "Bgr48"):
            raise UnusableError("has no brightfield colour channel. Give a scan of H&E in colour.")
        x, y, width, height = file.total_bounding_rectangle_no_pyramid
        lock = threading.Lock()

        def read(factor: int, box: Box) -> np.ndarray:
            size_px = box[2] - box[0], box[3] - box[1]
            roi = x + box[0] * factor, y + box[1] * factor, size_px[0] * factor, size_px[1] * factor
            with lock:
                pixels = file.read(roi, zoom=1 / factor, background_pixel=WHITE)
            return np.asarray(cv2.resize(pixels, size_px))[..., ::-1]

        factors = [
            1,
            *(4**n for n in range(1, 8) if min(width, height) >= SMALLEST_LEVEL_PX * 4**n),
        ]
        levels = [Level((width // own, height // own), partial(read, own)) for own in factors]
        metadata = ElementTree.fromstring(file.raw_metadata)
        x_mpp, y_mpp = (
            1e6 * float(metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0)
            for axis in "XY"
        )
        extents = (span for axis, span in file.total_bounding_box.items() if axis not in "XY")
        yield Pyramid(
            convert_to_rgb(levels),
            make_resolution(x_mpp, y_mpp),
            is_slide=len(levels) > 1,
            notes=describe_planes(math.prod(stop - start for start, stop in extents)),
            scans=max(1, len(file.scenes_bounding_rectangle)),
        )
