"""Opens any image or slide: a file, its bytes or an RGB array."""

import io
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, ImageFile, ImageOps
from PIL import Image as Pillow
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from mitoray.errors import MitorayError, TooLargeError, UsageError
from mitoray.io.folders import SLIDE_SUFFIXES
from mitoray.io.images import (
    UM_PER_INCH,
    Box,
    Image,
    Level,
    Pyramid,
    Raster,
    blend_onto_glass,
    make_resolution,
    resolve_mpp,
    wrap_pixels,
)
from mitoray.storage import as_path, is_remote

MAX_FLAT_PIXELS = 500_000_000
PLUGINS = JpegImageFile, PngImageFile, TiffImageFile, BmpImageFile


def open_with_pillow(stream: IO[bytes], name: object) -> ImageFile.ImageFile:
    """Reads an image's header, and applies our limit on its size in place of Pillow's.

    `PIL.Image.open` obeys a lower, global limit, which is the host program's to set.
    """
    start = stream.read(16)
    stream.seek(0)
    for plugin in PLUGINS:
        if Pillow.OPEN[plugin.format][1](start):  # type: ignore[index, misc]
            file = plugin(stream)
            break
    else:
        raise ValueError("not a PNG, JPEG, BMP or TIFF")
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
    """Opens a format that Pillow decodes whole, and applies any EXIF rotation when it is read."""
    file = open_with_pillow(stream, name)
    if Pillow.getmodebase(file.mode) == "L" and file.mode != "P":
        raise MitorayError(f"{name}: is greyscale. Export the H&E image in colour.")
    # Pillow would decode a PNG to look for EXIF data behind its pixels.
    has_exif = file.format != "PNG" or "exif" in file.info
    turn = file.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1
    rotated = turn in range(2, 9)
    lock = threading.Lock()
    decoded = threading.Event()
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
            return blend_onto_glass(np.asarray(part.convert("RGBA")))
        pixels = np.asarray(part if part.mode == "RGB" else part.convert("RGB"))
        if part is file and pixels.max() <= 16:
            raise MitorayError(
                f"{name}: is all but black, as 12-bit data in a 16-bit PNG is."
                " Export it as 8-bit RGB, or as TIFF."
            )
        return pixels

    x_dpi, y_dpi = (float(value) or -1 for value in file.info.get("dpi", (0, 0)))
    own = make_resolution(UM_PER_INCH / x_dpi, UM_PER_INCH / y_dpi, as_dpi=True)
    return Pyramid([Level(size_px, read)], own, rotated=rotated)


ImageSource = str | Path | bytes | np.ndarray
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Limit:
    """The largest image that is accepted, and what to do with a larger one."""

    megapixels: int
    area_mm2: int
    remedy: str

    def admits(self, raster: Raster) -> bool:
        pixels = raster.area_mm2 / raster.mpp**2
        return pixels <= self.megapixels and raster.area_mm2 <= self.area_mm2


FIELD = Limit(150, 40, "Cut it into smaller images, or give it to 'mitoray detect' as a file.")
"""Of what is held in memory whole."""

SLIDE = Limit(500_000, 20_000, "Check its resolution: no slide is that large.")


def name_of(source: ImageSource, name: object = None) -> object:
    return name or ("the image" if isinstance(source, bytes | np.ndarray) else source)


def read_image(source: ImageSource, mpp: float | None, name: object = None) -> Image:
    """Reads a whole field into memory."""
    with open_raster(source, mpp, name, FIELD) as raster:
        return raster.cut((0, 0, *raster.size_px))


@contextmanager
def open_raster(
    source: ImageSource, mpp: float | None, name: object = None, limit: Limit = SLIDE
) -> Iterator[Raster]:
    """Opens an image without decoding it. Without `mpp`, the resolution is the file's own.

    Raises `MitorayError` for a file that cannot be read, and `TooLargeError` past `limit`.
    """
    name = name_of(source, name)
    with ExitStack() as stack:
        with _name_faults(name):
            pyramid = _open_pyramid(source, name, stack)
            if not all(min(level.size_px) > 0 for level in pyramid.levels):
                raise ValueError("it has no pixels")
        levels = [_guard(level, name) for level in pyramid.levels]
        raster = Raster(replace(pyramid, levels=levels), resolve_mpp(mpp, pyramid.stated, name))
        if not limit.admits(raster):
            raise TooLargeError(
                f"{name}: is larger than {limit.megapixels:,} megapixels or {limit.area_mm2:,} mm²."
                f" {limit.remedy}"
            )
        yield raster


def _guard(level: Level, name: object) -> Level:
    def read(box: Box) -> np.ndarray:
        with _name_faults(name):
            return level.read(box)

    return Level(level.size_px, read)


@contextmanager
def _name_faults(name: object) -> Iterator[None]:
    try:
        yield
    except MitorayError:
        raise
    except FileNotFoundError:
        raise MitorayError(f"{name}: no such file. Check the path.") from None
    except Exception as error:  # the decoders share no error type
        raise MitorayError(
            f"{name}: cannot be read as an image ({error}). Export it again, or remove it."
        ) from None


def _open_pyramid(source: ImageSource, name: object, stack: ExitStack) -> Pyramid:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise UsageError(f"{name}: pass RGB pixels as uint8 of shape (height, width, 3).")
        return wrap_pixels(np.ascontiguousarray(source))
    if isinstance(source, bytes):
        return _open_stream(io.BytesIO(source), name, stack)
    path = as_path(source)
    stream = stack.enter_context(path.open("rb"))
    is_scan = path.suffix.lower() in SLIDE_SUFFIXES
    if not is_scan and not _is_tiff(stream):
        return open_flat(stream, name)
    if is_remote(path):  # OpenSlide reads only from a disk
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
        with path.open("wb") as copy:
            shutil.copyfileobj(stream, copy, 2**24)
        stream = stack.enter_context(path.open("rb"))
    import openslide

    from mitoray.io.slides import open_slide, read_slide_pyramid

    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and is_scan:
        raise ValueError("OpenSlide does not know it; a slide of several files needs them all")
    if vendor in (None, "generic-tiff"):
        return _open_stream(stream, name, stack)
    pyramid = read_slide_pyramid(stack.enter_context(open_slide(path)))
    if vendor == "aperio" and (direct := _open_tiff(stream, stack, jpeg_only=True)):
        return replace(pyramid, levels=direct.levels)
    return pyramid


def _is_tiff(stream: IO[bytes]) -> bool:
    start = stream.read(4)
    stream.seek(0)
    return start in _TIFF_STARTS


def _open_stream(stream: IO[bytes], name: object, stack: ExitStack) -> Pyramid:
    if _is_tiff(stream) and (pyramid := _open_tiff(stream, stack)):
        return pyramid
    stream.seek(0)
    return open_flat(stream, name)


def _open_tiff(stream: IO[bytes], stack: ExitStack, jpeg_only: bool = False) -> Pyramid | None:
    import tifffile

    from mitoray.io.tiff import read_tiff_pyramid

    # An OME-TIFF can name other files. They are never opened.
    file = stack.enter_context(tifffile.TiffFile(stream, _multifile=False))  # type: ignore[arg-type]
    wanted = not jpeg_only or file.pages.first.compression == tifffile.COMPRESSION.JPEG
    return read_tiff_pyramid(file) if wanted else None
