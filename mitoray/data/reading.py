"""Opens any image or slide: a file, its bytes or an RGB array."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from mitoray.common.errors import MitorayError, TooLargeError, UsageError
from mitoray.common.storage import as_path, is_remote
from mitoray.data.flat import open_flat
from mitoray.data.images import Image
from mitoray.data.listing import SLIDE_SUFFIXES
from mitoray.data.rasters import Box, Level, Pyramid, Raster, in_memory
from mitoray.data.resolution import settle_mpp

ImageSource = str | Path | bytes | np.ndarray
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class Limit:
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
    with open_raster(source, mpp, name, FIELD) as raster:
        return raster.cut((0, 0, *raster.size_px))


@contextmanager
def open_raster(
    source: ImageSource, mpp: float | None, name: object = None, limit: Limit = SLIDE
) -> Iterator[Raster]:
    """Decodes nothing yet. Without `mpp`, the resolution is the file's."""
    name = name_of(source, name)
    with ExitStack() as stack:
        with _faults_named(name):
            pyramid = _pyramid(source, name, stack)
            if not all(min(level.size_px) > 0 for level in pyramid.levels):
                raise ValueError("it has no pixels")
        levels = [_guarded(level, name) for level in pyramid.levels]
        raster = Raster(replace(pyramid, levels=levels), settle_mpp(mpp, pyramid.stated, name))
        if not limit.admits(raster):
            raise TooLargeError(
                f"{name}: is larger than {limit.megapixels:,} megapixels or {limit.area_mm2:,} mm²."
                f" {limit.remedy}"
            )
        yield raster


def _guarded(level: Level, name: object) -> Level:
    def read(box: Box) -> np.ndarray:
        with _faults_named(name):
            return level.read(box)

    return Level(level.size_px, read)


@contextmanager
def _faults_named(name: object) -> Iterator[None]:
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


def _pyramid(source: ImageSource, name: object, stack: ExitStack) -> Pyramid:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise UsageError(f"{name}: pass RGB pixels as uint8 of shape (height, width, 3).")
        return in_memory(np.ascontiguousarray(source))
    if isinstance(source, bytes):
        return _from_stream(io.BytesIO(source), name, stack)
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

    from mitoray.data.slides import open_slide, slide_pyramid

    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and is_scan:
        raise ValueError("OpenSlide does not know it; a slide of several files needs them all")
    if vendor in (None, "generic-tiff"):
        return _from_stream(stream, name, stack)
    pyramid = slide_pyramid(stack.enter_context(open_slide(path)))
    if vendor == "aperio" and (direct := _tiff(stream, stack, jpeg_only=True)):
        return replace(pyramid, levels=direct.levels)
    return pyramid


def _is_tiff(stream: IO[bytes]) -> bool:
    start = stream.read(4)
    stream.seek(0)
    return start in _TIFF_STARTS


def _from_stream(stream: IO[bytes], name: object, stack: ExitStack) -> Pyramid:
    if _is_tiff(stream) and (pyramid := _tiff(stream, stack)):
        return pyramid
    stream.seek(0)
    return open_flat(stream, name)


def _tiff(stream: IO[bytes], stack: ExitStack, jpeg_only: bool = False) -> Pyramid | None:
    import tifffile

    from mitoray.data.tiffs import tiff_pyramid

    # An OME-TIFF can name other files. They are never opened.
    file = stack.enter_context(tifffile.TiffFile(stream, _multifile=False))  # type: ignore[arg-type]
    wanted = not jpeg_only or file.pages.first.compression == tifffile.COMPRESSION.JPEG
    return tiff_pyramid(file) if wanted else None
