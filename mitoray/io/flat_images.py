"""Formats that are decoded whole, and images that Pillow holds already."""

import threading
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, ImageFile, ImageOps
from PIL import Image as Pillow
from PIL.BmpImagePlugin import BmpImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from mitoray.errors import TooLargeError
from mitoray.io.images import (
    UM_PER_INCH,
    Box,
    Level,
    Pyramid,
    StatedResolution,
    blend_onto_glass,
    make_resolution,
    wrap_pixels,
)
from mitoray.io.pyramids import UnusableError, convert_to_rgb, describe_planes

MAX_FLAT_PIXELS = 500_000_000
PLUGINS = JpegImageFile, PngImageFile, TiffImageFile, BmpImageFile, Jpeg2KImageFile, WebPImageFile
PNG_DEPTH_AT = 24
"""The byte of a PNG that gives its bits for each sample."""


def find_plugin(start: bytes) -> type[ImageFile.ImageFile] | None:
    """Returns Pillow's reader for a file that starts with these bytes."""
    accepting = (own for own in PLUGINS if Pillow.OPEN[own.format][1](start))  # type: ignore[index, misc]
    return next(accepting, None)


def open_with_pillow(stream: IO[bytes], name: object) -> ImageFile.ImageFile:
    """Reads an image's header, and applies our limit on its size in place of Pillow's.

    `PIL.Image.open` obeys a lower, global limit, which is the host program's to set.
    """
    stream.seek(0)
    plugin = find_plugin(stream.read(16))
    if plugin is None:
        raise ValueError("it is of no format that mitoray or OpenSlide knows")
    stream.seek(0)
    file = plugin(stream)
    if file.width * file.height > MAX_FLAT_PIXELS:
        raise TooLargeError(
            f"{name}: is larger than {MAX_FLAT_PIXELS // 10**6} megapixels, the limit of a format"
            " that must be decoded whole. Save it as a tiled TIFF."
        )
    if isinstance(file, TiffImageFile):  # it would check again as it makes room for its pixels
        stored_px = file.tag_v2[ExifTags.Base.ImageWidth], file.tag_v2[ExifTags.Base.ImageLength]
        file.im = Pillow.new(file.mode, stored_px, None).im
    return file


def open_flat(stream: IO[bytes], name: object) -> Pyramid:
    """Opens a file without decoding it. Any EXIF rotation is applied when it is read."""
    stream.seek(PNG_DEPTH_AT)
    depth = stream.read(1)
    file = open_with_pillow(stream, name)
    _refuse_grey(file)
    # Pillow would decode a PNG to look for EXIF data behind its pixels.
    has_exif = file.format != "PNG" or "exif" in file.info
    turn = file.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    rotated = turn in range(2, 9)
    # A TIFF's size is that after the turn already.
    swapped = turn in range(5, 9) and file.format != "TIFF"
    size_px = (file.height, file.width) if swapped else file.size
    lock = threading.Lock()

    @cache
    def decode() -> Pillow.Image:
        file.load()
        if rotated:
            ImageOps.exif_transpose(file, in_place=True)
        return file

    def read(box: Box) -> np.ndarray:
        with lock:
            part = decode() if box == (0, 0, *size_px) else decode().crop(box)
        return _as_rgb(part, is_whole=part is file)

    is_deep = file.format == "PNG" and depth == b"\x10" and not rotated
    level = _read_deep_png(stream, file) if is_deep else Level(size_px, read)
    notes = describe_planes(getattr(file, "n_frames", 1))
    return Pyramid([level], _read_dpi(file), rotated=rotated, notes=notes)


def _read_deep_png(stream: IO[bytes], file: Pillow.Image) -> Level:
    """Keeps all 16 bits. Pillow keeps the upper eight, of which a camera may fill few."""
    import imagecodecs

    lock = threading.Lock()

    @cache
    def decode() -> np.ndarray:
        stream.seek(0)
        return np.asarray(imagecodecs.png_decode(stream.read()))

    def read(box: Box) -> np.ndarray:
        with lock:
            pixels = decode()
        if pixels.shape[2] < 3:  # grey with alpha, which Pillow calls RGBA
            raise UnusableError(_GREY)
        return pixels[box[1] : box[3], box[0] : box[2]]

    return convert_to_rgb([Level(file.size, read)], has_alpha=file.mode == "RGBA")[0]


def wrap_pillow(image: Pillow.Image) -> Pyramid:
    """Takes an image that the caller has opened or made, and leaves it as it is."""
    _refuse_grey(image)
    pixels = _as_rgb(ImageOps.exif_transpose(image), is_whole=True)
    return Pyramid(wrap_pixels(pixels).levels, _read_dpi(image))


_GREY = "is greyscale. Export the H&E image in colour."


def _refuse_grey(image: Pillow.Image) -> None:
    if Pillow.getmodebase(image.mode) == "L" and image.mode != "P":
        raise UnusableError(_GREY)


def _as_rgb(image: Pillow.Image, is_whole: bool) -> np.ndarray:
    if image.has_transparency_data:
        return blend_onto_glass(np.asarray(image.convert("RGBA")))
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if is_whole and pixels.max() <= 16:
        raise UnusableError("is all but black. Export it again, as 8-bit RGB or as TIFF.")
    return pixels


def _read_dpi(image: Pillow.Image) -> StatedResolution | None:
    x_dpi, y_dpi = (float(value) or -1 for value in image.info.get("dpi", (0, 0)))
    return make_resolution(UM_PER_INCH / x_dpi, UM_PER_INCH / y_dpi, as_dpi=True)
