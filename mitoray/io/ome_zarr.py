"""OME-Zarr 0.4 and 0.5, as an image or as the series that bioformats2raw writes."""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from mitoray.io.images import UM_PER_UNIT, Box, Level, Pyramid, StatedResolution, make_resolution
from mitoray.io.pyramids import (
    Channel,
    UnusableError,
    convert_to_rgb,
    describe_planes,
    order_channels,
)
from mitoray.io.scans import Picture, join_scans
from mitoray.storage import read_if_present


def read_zarr_pyramid(folder: Path) -> Pyramid:
    """Returns all scans of a store as one pyramid."""
    root = zarr.open_group(str(folder), mode="r")
    groups: list[Any] = [root]
    if "multiscales" not in _read_attributes(root):
        numbers = itertools.takewhile(root.__contains__, map(str, itertools.count()))
        groups = [root[number] for number in numbers]
    if not groups:
        raise UnusableError("holds no OME-Zarr image. Give an image's own .zarr folder.")
    description = ElementTree.fromstring(read_if_present(folder / "OME/METADATA.ome.xml") or "<a/>")
    names = [image.get("Name") for image in description.findall("{*}Image")]
    names = names if len(names) == len(groups) else [None] * len(groups)
    return join_scans(list(map(_describe, groups, names)))


def _read_attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _describe(group: Any, name: str | None) -> Picture:
    scales = _read_attributes(group)["multiscales"][0]
    axes = [axis["name"].lower() for axis in scales["axes"]]
    arrays = [group[level["path"]] for level in scales["datasets"]]
    sizes = dict(zip(axes, arrays[0].shape, strict=True))
    return Picture(
        name or scales.get("name", ""),
        (sizes["x"], sizes["y"]),
        _read_resolution(scales, axes),
        read=lambda _: _read_scan(group, arrays, axes),
    )


def _read_resolution(scales: Any, axes: list[str]) -> StatedResolution | None:
    steps = [*scales["datasets"][0]["coordinateTransformations"]]
    steps += scales.get("coordinateTransformations", [])
    x_mpp, y_mpp = (
        math.prod(step["scale"][at] for step in steps if step["type"] == "scale")
        * UM_PER_UNIT.get(scales["axes"][at].get("unit"), 0)
        for at in (axes.index("x"), axes.index("y"))
    )
    return make_resolution(x_mpp, y_mpp)


def _read_scan(group: Any, arrays: list[Any], axes: list[str]) -> Pyramid:
    sizes = dict(zip(axes, arrays[0].shape, strict=True))
    if arrays[0].dtype.kind != "u" or arrays[0].dtype.itemsize > 2:
        raise UnusableError(f"has pixels of the type {arrays[0].dtype}. Export it as 8-bit RGB.")
    channels = [Channel()] * sizes.get("c", 1)
    if len(listed := _read_attributes(group).get("omero", {}).get("channels", ())) == len(channels):
        colours = (tuple(bytes.fromhex(own.get("color", ""))) for own in listed)
        channels = list(map(Channel, (own.get("label", "") for own in listed), colours))
    order = order_channels(channels)

    def read(array: Any, box: Box) -> np.ndarray:
        spans = {"y": slice(box[1], box[3]), "x": slice(box[0], box[2]), "c": slice(None)}
        kept = [axis for axis in axes if axis in spans]
        pixels = array[tuple(spans.get(axis, 0) for axis in axes)]
        return np.asarray(pixels.transpose(list(map(kept.index, "yxc")))[..., order])

    x_at, y_at = axes.index("x"), axes.index("y")
    levels = [Level((own.shape[x_at], own.shape[y_at]), partial(read, own)) for own in arrays]
    planes = math.prod(size for axis, size in sizes.items() if axis not in ("x", "y", "c"))
    return Pyramid(convert_to_rgb(levels), is_slide=len(levels) > 1, notes=describe_planes(planes))
