"""Opens any image or slide, by its content: a file, its bytes, a PIL image or an RGB array."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import IO

import numpy as np
from PIL import Image as Pillow

from mitoray.errors import MitorayError, TooLargeError, UsageError
from mitoray.io.file_kinds import CONVERTERS, SLIDE_SUFFIXES, is_zarr, tell_kind
from mitoray.io.flat_images import open_flat, wrap_pillow
from mitoray.io.images import Box, Image, Level, Pyramid, Raster, resolve_mpp, wrap_pixels
from mitoray.io.pyramids import UnusableError, mend_levels
from mitoray.storage import as_path, is_remote

ImageSource = str | Path | bytes | IO[bytes] | np.ndarray | Pillow.Image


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


def locate(source: ImageSource) -> Path | None:
    """Returns the path or URI that a source is, or None for one in memory."""
    is_place = isinstance(source, str | os.PathLike) or hasattr(source, "iterdir")
    return as_path(source) if is_place else None


def name_of(source: ImageSource, name: object = None) -> object:
    return name or (source if locate(source) else "the image")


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
        levels = [_guard(level, name) for level in mend_levels(pyramid.levels)]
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
    except UnusableError as error:
        raise MitorayError(f"{name}: {error}") from None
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
    if isinstance(source, Pillow.Image):
        return wrap_pillow(source)
    path = locate(source)
    if path and is_zarr(path):
        return _open_zarr(path)
    suffix = PurePath(str(path or name)).suffix.lower()
    if suffix in CONVERTERS:
        raise UnusableError(f"is of a format that mitoray cannot read. {CONVERTERS[suffix]}")
    stream = stack.enter_context(path.open("rb")) if path else _as_stream(source)
    kind = tell_kind(stream)
    if kind == "flat" and suffix != ".mrxs":  # which is a JPEG preview of the slide beside it
        return open_flat(stream, name)
    if kind is None and suffix not in SLIDE_SUFFIXES:
        raise ValueError("it is of no format that mitoray or OpenSlide knows")
    if path is None or is_remote(path):
        path = _copy_to_disk(stream, suffix if suffix in SLIDE_SUFFIXES else "", stack)
        check_standalone(path, name)
        stream = stack.enter_context(path.open("rb"))
    if kind == "czi":
        return _open_czi(path, stack)
    return _open_slide(path, stream if kind == "tiff" else None, name, stack)


def check_standalone(path: Path, name: object) -> None:
    """Refuses a file that arrived by itself, unless it is an image that names no other files."""
    import openslide

    if advice := CONVERTERS.get(PurePath(str(name)).suffix.lower()):
        raise MitorayError(f"{name}: is of a format that mitoray cannot read. {advice}")
    with path.open("rb") as stream:
        kind = tell_kind(stream)
    is_index = PurePath(str(name)).suffix.lower() in (".mrxs", ".vms", ".vmu")
    if kind not in ("tiff", "flat"):
        is_index |= openslide.OpenSlide.detect_format(path) not in (None, "dicom", "zeiss")
    if kind is None or is_index:
        raise MitorayError(
            f"{name}: is no image by itself. A slide of several files must lie in a folder on disk."
        )


def _as_stream(source: object) -> IO[bytes]:
    content = source.read() if hasattr(source, "read") else source
    if not isinstance(content, bytes | bytearray | memoryview):
        raise UsageError(
            f"An image cannot be a {type(source).__name__}. Pass its path, its file's bytes,"
            " a PIL image or an RGB array."
        )
    return io.BytesIO(content)


def _copy_to_disk(stream: IO[bytes], suffix: str, stack: ExitStack) -> Path:
    """Gives the scanners' libraries the file that they need, in a private folder."""
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"slide{suffix}")
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy, 2**24)
    return path


def _open_slide(path: Path, tiff: IO[bytes] | None, name: object, stack: ExitStack) -> Pyramid:
    """Opens a scanner's format through OpenSlide, and any other TIFF directly."""
    import openslide

    from mitoray.io.slides import agree, open_slide, read_slide_pyramid

    vendor = openslide.OpenSlide.detect_format(path)
    if vendor in (None, "generic-tiff"):
        if tiff is None or path.suffix.lower() in (".ndpi", ".scn", ".bif"):
            raise ValueError("OpenSlide does not know it; a slide of several files needs them all")
        return _open_tiff(tiff, stack) or open_flat(tiff, name)
    pyramid = read_slide_pyramid(stack.enter_context(open_slide(path)))
    if vendor == "aperio" and tiff:
        with suppress(Exception):  # our decoder is only the faster of the two
            direct = _open_tiff(tiff, stack, jpeg_only=True)
            if direct and agree(direct, pyramid):
                return replace(pyramid, levels=direct.levels)
    return pyramid


def _open_tiff(stream: IO[bytes], stack: ExitStack, jpeg_only: bool = False) -> Pyramid | None:
    import tifffile

    from mitoray.io.tiff import read_tiff_pyramid

    # An OME-TIFF can name other files. They are never opened.
    file = stack.enter_context(tifffile.TiffFile(stream, _multifile=False))  # type: ignore[arg-type]
    wanted = not jpeg_only or file.pages.first.compression == tifffile.COMPRESSION.JPEG
    return read_tiff_pyramid(file) if wanted else None


def _open_czi(path: Path, stack: ExitStack) -> Pyramid:
    if find_spec("pylibCZIrw"):
        from mitoray.io.czi import open_czi

        return stack.enter_context(open_czi(path))
    import openslide

    from mitoray.io.slides import open_slide, read_slide_pyramid

    try:
        return read_slide_pyramid(stack.enter_context(open_slide(path)))
    except openslide.OpenSlideError as error:
        raise UnusableError(
            f"is a CZI that OpenSlide cannot read ({error}). Install the extra 'mitoray[czi]', or"
            " convert it to OME-TIFF in ZEN or QuPath."
        ) from None


def _open_zarr(folder: Path) -> Pyramid:
    if not find_spec("zarr"):
        raise UnusableError("is an OME-Zarr. Install the extra 'mitoray[zarr]' to read it.")
    from mitoray.io.ome_zarr import read_zarr_pyramid

    return read_zarr_pyramid(folder)
