"""A mask image: each connected patch of non-zero pixels is a mitosis."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image as Pillow

from mitoray.common.errors import MitorayError
from mitoray.data.flat import FORMATS
from mitoray.data.formats import marks
from mitoray.data.formats.marks import Annotation


def read_mask(path: Path) -> Annotation:
    try:
        with path.open("rb") as stream, Pillow.open(stream, formats=FORMATS) as file:
            lossy = file.format == "JPEG" or file.info.get("compression") == "jpeg"
            bands, values = file.getbands(), np.asarray(file)  # of a palette, its indices
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
        raise MitorayError(f"{path}: cannot be read as a mask ({error}). Save it as PNG.") from None
    if lossy:
        raise MitorayError(f"{path}: JPEG speckles a mask with false marks. Export it as PNG.")
    values = np.atleast_3d(values)
    drawn = values.any(axis=2)
    if bands[-1] == "A":
        drawn = values[..., :-1].any(axis=2) & (values[..., -1] > 0)
    if drawn.mean() > 0.5:
        raise MitorayError(
            f"{path}: is mostly non-zero. Make the background 0 and the mitoses not."
        )
    contours, _ = cv2.findContours(drawn.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    found = tuple(marks.polygon(contour + 0.5, None) for contour in contours)
    return Annotation(path, found, (drawn.shape[1], drawn.shape[0]))
