"""Mask images."""

from pathlib import Path

import cv2
import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.flat_images import open_with_pillow
from mitoray.io.marks import Annotation, Mark, describe


def read_mask(path: Path) -> Annotation:
    """Reads a mask image, in which each connected patch of non-zero pixels is a cell."""
    try:
        with path.open("rb") as stream, open_with_pillow(stream, path) as file:
            lossy = file.format == "JPEG" or file.info.get("compression") == "jpeg"
            bands, values = file.getbands(), np.asarray(file)  # of a palette, its indices
    except (OSError, ValueError, SyntaxError) as error:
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
    found = [_describe_patch(contour, values, drawn) for contour in contours]
    return Annotation(path, tuple(found), (drawn.shape[1], drawn.shape[0]))


def _describe_patch(contour: np.ndarray, values: np.ndarray, drawn: np.ndarray) -> Mark:
    """Makes a mark of a patch, with its commonest value, which may be its class."""
    left, top, width, height = cv2.boundingRect(contour)
    window = slice(top, top + height), slice(left, left + width)
    kinds, counts = np.unique(values[window][drawn[window]][:, :3], axis=0, return_counts=True)
    value = " ".join(map(str, kinds[counts.argmax()].astype(int)))
    return describe([marks.polygon(contour + 0.5)], {"mask colour": value})[0]
