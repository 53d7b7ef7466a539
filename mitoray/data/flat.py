"""PNG, JPEG, BMP and the rarer kinds of TIFF, which Pillow decodes whole."""

import threading
import warnings
from typing import IO

import numpy as np
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from mitoray.common.errors import MitorayError, TooLargeError
from mitoray.data.rasters import Box, Level, Pyramid, on_glass
from mitoray.data.resolution import UM_PER_INCH, stated

MAX_FLAT_PIXELS = 500_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP")

# Pillow warns from its limit, and refuses from twice that. The limit above decides.
if Pillow.MAX_IMAGE_PIXELS:
    Pillow.MAX_IMAGE_PIXELS = max(Pillow.MAX_IMAGE_PIXELS, MAX_FLAT_PIXELS // 2)
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # a real fault is raised


def open_flat(stream: IO[bytes], name: object) -> Pyramid:
    """Reads only the header until pixels are asked for. An EXIF rotation is applied."""
    try:
        file = Pillow.open(stream, formats=FORMATS)
    except Pillow.DecompressionBombError:
        file = None
    except Pillow.UnidentifiedImageError:
        raise ValueError("not a PNG, JPEG, BMP or TIFF") from None
    if file is None or file.width * file.height > MAX_FLAT_PIXELS:
        raise TooLargeError(
            f"{name}: is larger than {MAX_FLAT_PIXELS // 10**6} megapixels, the limit of a format"
            " that must be decoded whole. Save it as a tiled TIFF."
        )
    if Pillow.getmodebase(file.mode) == "L" and file.mode != "P":
        raise MitorayError(f"{name}: is greyscale. Export the H&E image in colour.")
    # Pillow would decode a PNG to look for EXIF data behind its pixels.
    has_exif = file.format != "PNG" or "exif" in file.info
    turn = file.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    rotated, lock, decoded = turn in range(2, 9), threading.Lock(), threading.Event()
    # A TIFF's size is that after the turn already.
    swapped = turn in range(5, 9) and file.format != "TIFF"
    size_px = (file.height, file.width) if swapped else file.size

    def read(box: Box) -> np.ndarray:
        with lock:
            if not decoded.is_set():
                file.load()
                if rotated:
                    ImageOps.exif_transpose(file, in_place=True)
                decoded.set()
            part = file if box == (0, 0, *size_px) else file.crop(box)
        if part.has_transparency_data:
            return on_glass(np.asarray(part.convert("RGBA")))
        pixels = np.asarray(part if part.mode == "RGB" else part.convert("RGB"))
        if part is file and pixels.max() <= 16:
            raise MitorayError(
                f"{name}: is all but black, as 12-bit data in a 16-bit PNG is."
                " Export it as 8-bit RGB, or as TIFF."
            )
        return pixels

    x_dpi, y_dpi = (float(value) or -1 for value in file.info.get("dpi", (0, 0)))
    own = stated(UM_PER_INCH / x_dpi, UM_PER_INCH / y_dpi, as_dpi=True)
    return Pyramid([Level(size_px, read)], own, rotated=rotated)
