"""Colour TIFF, as microscopes, scanners, OME and ImageJ write it: its scans, and their meaning."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from mitoray.io.images import (
    UM_PER_UNIT,
    Box,
    Level,
    Pyramid,
    StatedResolution,
    make_resolution,
)
from mitoray.io.pyramids import (
    Channel,
    UnusableError,
    convert_to_rgb,
    describe_planes,
    order_channels,
)
from mitoray.io.scans import Picture, find_main_scan, join_scans
from mitoray.io.tiff_pages import read_levels


def read_tiff_pyramid(file: tifffile.TiffFile) -> Pyramid | None:
    """Returns all scans of a file as one pyramid, or None for a kind that is left to Pillow."""
    file.filehandle.set_lock(True)
    pictures = list(_list_pictures(file))
    if find_main_scan(pictures) is pictures[0] and not pictures[0].read:
        return None
    return join_scans(pictures)


def _list_pictures(file: tifffile.TiffFile) -> Iterator[Picture]:
    unmatched = []
    if file.is_ome:
        unmatched = ElementTree.fromstring(file.pages.first.description).findall(".//{*}Pixels")
    for series in file.series:
        page = series.keyframe
        size_px = page.imagewidth, page.imagelength
        sizes = [(int(own.get("SizeX", 0)), int(own.get("SizeY", 0))) for own in unmatched]
        ome = unmatched.pop(sizes.index(size_px)) if size_px in sizes else None
        yield Picture(
            series.name,
            size_px,
            _read_resolution(file, page, ome),
            read=partial(_read_scan, series, ome) if _is_decodable(series) else None,
            is_reduced=page.is_reduced,
            is_declared=ome is not None,
            source=page,
        )


def _is_decodable(series: Any) -> bool:
    """Tells whether it is upright, of 8 or 16 bits, and in RGB or in several grey channels."""
    page = series.keyframe
    jpeg = page.compression == tifffile.COMPRESSION.JPEG
    in_colour = page.photometric == tifffile.PHOTOMETRIC.RGB or (
        page.photometric == tifffile.PHOTOMETRIC.YCBCR and jpeg and page.planarconfig == 1
    )
    is_grey = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
    has_channels = is_grey and len(_list_channel_pages(series)) * page.samplesperpixel > 2
    plain = page.imagedepth == 1 and page.tags.valueof("Orientation", 1) == 1
    return bool((in_colour or has_channels) and plain and page.dtype in (np.uint8, np.uint16))


def _list_channel_pages(series: Any) -> list[Any]:
    """Returns one page, or several where each channel has its own. Of a stack, the first plane."""
    outer = series.axes[: series.axes.index("Y")]
    if series.keyframe.samplesperpixel > 1 or "C" not in outer:
        return [series.keyframe]
    axis = outer.index("C")
    step = math.prod(series.shape[axis + 1 : len(outer)])
    return [series[index * step] for index in range(series.shape[axis])]


def _read_scan(series: Any, ome: ElementTree.Element | None, copies: Sequence[Picture]) -> Pyramid:
    page = series.keyframe
    if page.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC:
        raise UnusableError("has Aperio's JPEG 2000 outside an SVS. Export it again, as SVS.")
    by_level = [_list_channel_pages(level) for level in series.levels]
    channels = len(by_level[0])
    if len(by_level) == 1 and channels == 1:  # tifffile finds only whole downsamples
        by_level += [[own.source] for own in copies if _is_stored_alike(own.source, page)]
    by_level.sort(key=lambda pages: -pages[0].keyframe.imagewidth)
    order = [0, 1, 2]
    if page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        order = order_channels(_list_channels(page.parent, ome, channels * page.samplesperpixel))
    if channels > 1:
        planes = [read_levels([pages[channel] for pages in by_level]) for channel in order]
        levels = [
            replace(own[0], read=partial(_read_planes, own)) for own in zip(*planes, strict=True)
        ]
    else:
        levels = read_levels([pages[0] for pages in by_level])
        if order != [0, 1, 2]:
            levels = [replace(own, read=partial(_read_samples, own, order)) for own in levels]
    has_alpha = page.samplesperpixel == 4 and page.extrasamples[:1] in ((1,), (2,))
    return Pyramid(
        convert_to_rgb(levels, has_alpha and order == [0, 1, 2]),
        is_slide=page.is_tiled and len(levels) > 1,
        notes=describe_planes(series.size // (page.size * channels)),
    )


def _is_stored_alike(other: Any, page: Any) -> bool:
    alike = all(
        getattr(other, key) == getattr(page, key) for key in ("dtype", "axes", "photometric")
    )
    return bool(alike and other.is_tiled and page.is_tiled)


def _read_planes(planes: Sequence[Level], box: Box) -> np.ndarray:
    return np.dstack([plane.read(box) for plane in planes])


def _read_samples(level: Level, order: list[int], box: Box) -> np.ndarray:
    return level.read(box)[..., order]


def _list_channels(
    file: tifffile.TiffFile, ome: ElementTree.Element | None, count: int
) -> list[Channel]:
    """Returns the names and colours that OME-XML or ImageJ gives to the channels."""
    if ome is not None and len(listed := ome.findall("{*}Channel")) == count:
        colours = (int(own.get("Color", -1)).to_bytes(5, signed=True)[1:4] for own in listed)
        names = (own.get("Name") or own.get("Fluor", "") for own in listed)
        return [Channel(name, tuple(rgb)) for name, rgb in zip(names, colours, strict=True)]
    imagej = file.imagej_metadata or {}
    labels, tables = imagej.get("Labels", ()), imagej.get("LUTs", ())
    return [
        Channel(
            labels[index] if len(labels) == count else "",
            tuple(tables[index][:, -1].tolist()) if len(tables) == count else None,
        )
        for index in range(count)
    ]


def _read_resolution(
    file: tifffile.TiffFile, page: Any, ome: ElementTree.Element | None
) -> StatedResolution | None:
    if ome is not None:
        x_mpp, y_mpp = (
            float(ome.get(f"PhysicalSize{axis}", 0))
            * UM_PER_UNIT.get(ome.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        if own := make_resolution(x_mpp, y_mpp):
            return own
    if aperio := re.match(r"(?s)Aperio.*\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        mpp = float(aperio[1].replace(",", "."))
        return make_resolution(mpp, mpp)
    if "XResolution" not in page.tags:
        return None
    unit = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}.get(page.resolutionunit, "")
    unit = str((file.imagej_metadata or {}).get("unit", unit)).lower()
    x_mpp, y_mpp = (UM_PER_UNIT.get(unit, 0) / (count or -1) for count in page.resolution)
    return make_resolution(x_mpp, y_mpp, as_dpi=unit in ("inch", "cm"))
