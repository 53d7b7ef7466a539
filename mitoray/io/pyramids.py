"""Makes sound levels of 8-bit RGB from the levels and channels that a file holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import cv2
import numpy as np

from mitoray.io.images import Box, Level, blend_onto_glass


class UnusableError(Exception):
    """A file opens, but is no scan that can be counted. The message lacks the file's name."""


def mend_levels(levels: Sequence[Level]) -> list[Level]:
    """Trims the padding off reduced levels, and drops those that are not the whole image."""
    finest, *others = levels
    mended = [finest]
    for level in others:
        size_px = _find_unpadded_size(level, finest.size_px, mended[-1].size_px)
        if size_px and is_reduction(size_px, finest.size_px):
            mended.append(replace(level, size_px=size_px))
    return mended


def is_reduction(size_px: tuple[int, int], whole_px: tuple[int, int]) -> bool:
    """Tells whether an image is smaller than another, and of its shape but for rounding."""
    (width, height), (whole_width, whole_height) = size_px, whole_px
    slack_px = 1 + whole_height / whole_width + height / 100
    return 0 < width < whole_width and abs(height - width * whole_height / whole_width) <= slack_px


def _find_unpadded_size(
    level: Level, whole_px: tuple[int, int], finer_px: tuple[int, int]
) -> tuple[int, int] | None:
    """Returns the part of a level that shows the image, or None if several sizes would fit.

    Some writers halve the image again and again, and pad each level to whole tiles.
    """
    tile_px, stored_px = np.array(level.tile_px or level.size_px), np.array(level.size_px)
    if level.tile_px is None or (stored_px % tile_px).any():
        return level.size_px
    halvings = (np.divide(whole_px, 2**count) for count in range(1, 16))
    fitting = [
        size
        for size in halvings
        if size[0] < finer_px[0] - 1 and (np.ceil(size / tile_px) * tile_px == stored_px).all()
    ]
    if not fitting or (fitting[0] > stored_px - 1).all():
        return level.size_px
    return (round(fitting[0][0]), round(fitting[0][1])) if len(fitting) == 1 else None


def read_resized(level: Level, size_px: tuple[int, int], box: Box) -> np.ndarray:
    """Reads a box of a level as if that level had the size `size_px`."""
    if level.size_px == size_px:
        return level.read(box)
    corners = np.reshape(box, (2, 2)) * np.divide(level.size_px, size_px)
    start, stop = corners.round()
    start = start.clip(max=np.subtract(level.size_px, 1))
    stop = stop.clip(start + 1, level.size_px)
    left, top, right, bottom = np.r_[start, stop].astype(int).tolist()
    width, height = box[2] - box[0], box[3] - box[1]
    pixels = level.read((left, top, right, bottom))
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA).reshape(
        height, width, -1
    )


def convert_to_rgb(levels: Sequence[Level], has_alpha: bool = False) -> list[Level]:
    """Converts levels of 8 or 16 bits, whose first channels are red, green and blue."""
    bits = cache(lambda: _infer_bits(levels[-1]))

    def read(level: Level, box: Box) -> np.ndarray:
        pixels = level.read(box)
        if pixels.dtype != np.uint8:
            pixels = (pixels >> (bits() - 8)).clip(max=255).astype(np.uint8)
        if has_alpha:
            return blend_onto_glass(np.ascontiguousarray(pixels[..., :4]))
        return np.ascontiguousarray(pixels[..., :3])

    return [replace(level, read=partial(read, level)) for level in levels]


def _infer_bits(level: Level) -> int:
    """Infers how many of 16 bits a camera used. Padding and a few hot pixels do not count."""
    width, height = level.size_px
    xs, ys = (range(0, side, max(256, side // 12)) for side in level.size_px)
    boxes = ((x, y, min(width, x + 256), min(height, y + 256)) for x in xs for y in ys)
    values = np.concatenate([level.read(box)[::2, ::2, :3].ravel() for box in boxes])
    values = values[(values > 0) & (values < 2**16 - 1)]
    return max(8, int(np.quantile(values, 0.995)).bit_length()) if len(values) else 16


@dataclass(frozen=True)
class Channel:
    """What a file says of a grey plane: its name, and the RGB in which to show it."""

    name: str = ""
    colour: tuple[int, ...] | None = None


_COLOUR_NAMES = r"\b(red|r)\b", r"\b(green|g)\b", r"\b(blue|b)\b"
_DYES = r"dapi|hoechst|fitc|tritc|texas|alexa|opal|[gyr]fp|mcherry|\b(cy|af) ?\d"


def order_channels(channels: Sequence[Channel]) -> list[int]:
    """Returns the places of red, green and blue: by name, else by colour, else as they come."""
    names = [channel.name.casefold().replace("_", " ") for channel in channels]
    listed = ", ".join(filter(None, (channel.name for channel in channels))) or "unnamed"
    if any(re.search(_DYES, name) for name in names):
        raise UnusableError(f"is a fluorescence image ({listed}). Give a brightfield scan of H&E.")
    if len(channels) == 1:
        raise UnusableError("is greyscale. Export the H&E image in colour.")
    by_name = [[at for at, n in enumerate(names) if re.search(own, n)] for own in _COLOUR_NAMES]
    lit = [np.flatnonzero(channel.colour or ()).tolist() for channel in channels]
    by_colour = [[at for at, own in enumerate(lit) if own == [band]] for band in range(3)]
    for places in by_name, by_colour:
        if all(len(own) == 1 for own in places):
            return [own[0] for own in places]
    if len(channels) == 3 and not any(by_name):
        return [0, 1, 2]
    raise UnusableError(
        f"has {len(channels)} channels ({listed}), and does not say which are red, green and blue."
        " Export it as RGB."
    )


def describe_planes(count: int) -> tuple[str, ...]:
    """Returns the note for a stack of focal planes, times or pages, if the file is one."""
    note = f"The file holds {count} planes. Only the first was read: save any other by itself."
    return (note,) if count > 1 else ()
