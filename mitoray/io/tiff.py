"""Colour TIFF, as microscopes, scanners, OME and ImageJ write it.

Tiles are decoded here and not by OpenSlide, whose compositing takes three times as long.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from mitoray.io.images import (
    UM_PER_INCH,
    Box,
    Level,
    Pyramid,
    StatedResolution,
    blend_onto_glass,
    make_resolution,
)

UM_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": UM_PER_INCH}
UM_PER_UNIT |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00b5m"), 1)
LARGEST_TILE = 8192**2
IN_MEMORY_BYTES = 2**29

Samples = Callable[[Box], np.ndarray]
"""Gives shape (height, width, channels), in the file's own type."""


def read_tiff_pyramid(file: tifffile.TiffFile) -> Pyramid | None:
    """Returns the levels of upright RGB of 8 or 16 bits, or None. Of a stack, the first plane."""
    series = file.series[0]
    page = series.keyframe
    channels = _channel_pages(series)
    jpeg = page.compression == tifffile.COMPRESSION.JPEG
    in_colour = page.photometric == tifffile.PHOTOMETRIC.RGB or (
        page.photometric == tifffile.PHOTOMETRIC.YCBCR and jpeg and page.planarconfig == 1
    )
    usable = (in_colour or len(channels) == 3) and page.dtype in (np.uint8, np.uint16)
    plain = page.samplesperpixel <= 4 and page.imagedepth == 1
    if not (usable and plain) or page.tags.valueof("Orientation", 1) != 1:
        return None
    file.filehandle.set_lock(True)
    pages = [_channel_pages(level) for level in series.levels]
    if len(pages) == 1 and page.is_tiled and len(channels) == 1:
        pages += [
            [other.keyframe] for other in file.series[1:] if _is_reduction(other.keyframe, page)
        ]
    sizes = [(first.keyframe.imagewidth, first.keyframe.imagelength) for first, *_ in pages]
    readers = list(map(_samples, pages))
    has_alpha = bool(page.extrasamples) and page.extrasamples[0] in (1, 2)
    bits = cache(lambda: _bits_in_use(readers[-1], sizes[-1]))

    def level(size_px: tuple[int, int], samples: Samples) -> Level:
        def read(box: Box) -> np.ndarray:
            pixels = samples(box)
            if pixels.dtype != np.uint8:
                pixels = (pixels >> (bits() - 8)).clip(max=255).astype(np.uint8)
            if has_alpha:
                return blend_onto_glass(np.ascontiguousarray(pixels[..., :4]))
            return np.ascontiguousarray(pixels[..., :3])

        return Level(size_px, read)

    levels = sorted(map(level, sizes, readers), key=lambda level: -level.size_px[0])
    return Pyramid(levels, read_tiff_resolution(file), is_slide=page.is_tiled and len(levels) > 1)


def _is_reduction(other: Any, page: Any) -> bool:
    """Tells whether `other` is a level of `page`. tifffile finds only whole downsamples."""
    height = other.imagewidth * page.imagelength / page.imagewidth
    alike = other.is_tiled and (other.dtype, other.shape[2:]) == (page.dtype, page.shape[2:])
    return bool(alike and other.is_reduced and abs(other.imagelength - height) <= 2)


def _channel_pages(series: Any) -> list[Any]:
    """Returns one page, or three where each colour has its own."""
    outer = series.axes[: series.axes.index("Y")]
    if series.keyframe.samplesperpixel > 1 or "C" not in outer:
        return [series.keyframe]
    axis = outer.index("C")
    step = math.prod(series.shape[axis + 1 : len(outer)])
    return [series[index * step] for index in range(3)] if series.shape[axis] == 3 else [series[0]]


def _samples(pages: list[Any]) -> Samples:
    readers = [(_from_tiles if page.keyframe.is_tiled else _from_strips)(page) for page in pages]
    if len(readers) == 1:
        return readers[0]
    return lambda box: np.dstack([read(box) for read in readers])


def _from_strips(page: Any) -> Samples:
    """Returns a reader that decodes all strips once: if they are large, into a temporary file."""

    @cache
    def whole() -> np.ndarray:
        large = page.keyframe.nbytes > IN_MEMORY_BYTES
        planes = page.asarray(out="memmap" if large else None, squeeze=False, maxworkers=1)[:, 0]
        return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)

    def read(box: Box) -> np.ndarray:
        with page.parent.filehandle.lock:
            return whole()[box[1] : box[3], box[0] : box[2]]

    return read


def _from_tiles(page: Any) -> Samples:
    layout, handle = page.keyframe, page.parent.filehandle
    height, width = layout.tilelength, layout.tilewidth
    if not 0 < height * width <= LARGEST_TILE:
        raise ValueError(f"its tiles of {width} x {height} px are too large")
    across, down = -(-layout.imagewidth // width), -(-layout.imagelength // height)
    planes, depth, decode = layout.shaped[0], layout.shaped[-1], layout.decode

    def read(box: Box) -> np.ndarray:
        left, top, right, bottom = box
        pixels = np.empty((bottom - top, right - left, planes * depth), layout.dtype)
        ys, xs = range(top - top % height, bottom, height), range(left - left % width, right, width)
        for plane, y, x in itertools.product(range(planes), ys, xs):
            index = (plane * down + y // height) * across + x // width
            with handle.lock:
                handle.seek(page.dataoffsets[index])
                data = handle.read(page.databytecounts[index])
            if len(data) < page.databytecounts[index]:
                raise ValueError("the file is cut short")
            rows = slice(max(y - top, 0), y + height - top)
            columns = slice(max(x - left, 0), x + width - left)
            target = pixels[rows, columns, plane * depth : (plane + 1) * depth]
            if data:
                tile = decode(data, index, jpegtables=page.jpegtables)[0][0]
                target[:] = tile[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            else:  # never scanned
                target[:] = 255 if layout.dtype == np.uint8 else 0
        return pixels

    return read


def _bits_in_use(samples: Samples, size_px: tuple[int, int]) -> int:
    """Infers from the brightest place whether a camera put 10, 12 or 14 bits into 16."""
    width, height = size_px
    xs, ys = (range(0, side, max(256, side // 12)) for side in size_px)
    boxes = ((x, y, min(width, x + 256), min(height, y + 256)) for x in xs for y in ys)
    brightest = max(int(samples(box)[..., :3].max()) for box in boxes)
    return next(bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)


def read_tiff_resolution(file: tifffile.TiffFile) -> StatedResolution | None:
    page = file.series[0].keyframe
    if file.is_ome:
        for pixels in ElementTree.fromstring(page.description).findall(".//{*}Pixels")[:1]:
            x_mpp, y_mpp = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * UM_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            if own := make_resolution(x_mpp, y_mpp):
                return own
    if "XResolution" not in page.tags:
        return None
    unit = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}.get(page.resolutionunit, "")
    unit = str((file.imagej_metadata or {}).get("unit", unit)).lower()
    x_mpp, y_mpp = (UM_PER_UNIT.get(unit, 0) / (count or -1) for count in page.resolution)
    return make_resolution(x_mpp, y_mpp, as_dpi=unit in ("inch", "cm"))
