"""Tells images and slides from other files, by their names and their first bytes."""

from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Literal

from mitoray.io.flat_images import find_plugin

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".btf", ".jp2", ".webp"}
SLIDE_SUFFIXES = {
    ".svs", ".ndpi", ".mrxs", ".scn", ".dcm", ".vms", ".vmu", ".bif", ".czi", ".qptiff", ".svslide",
    ".zarr",
}  # fmt: skip

_IN_QUPATH = "Open it in QuPath, and choose File > Export images > OME TIFF."
CONVERTERS = {
    **dict.fromkeys((".vsi", ".nd2", ".lif", ".oib", ".oir", ".zvi", ".ims"), _IN_QUPATH),
    **dict.fromkeys(
        (".isyntax", ".i2syntax"), "Convert it to OME-TIFF with isyntax2raw and raw2ometiff."
    ),
    **dict.fromkeys(
        (".kfb", ".sdpc", ".tmap", ".mds", ".mdsx", ".tron", ".ibl", ".dzi", ".szi"),
        "Export it from the scanner's software as SVS or pyramidal TIFF.",
    ),
    **dict.fromkeys((".heic", ".avif", ".gif", ".jxl"), "Save it as PNG or TIFF."),
}
"""Formats that are not read, with the way to convert each. A VSI file is only a preview."""

OTHER_SUFFIXES = {
    ".csv", ".tsv", ".txt", ".xlsx", ".json", ".geojson", ".xml", ".ndpa", ".roi", ".yaml", ".yml",
    ".names", ".md", ".html", ".pdf", ".log", ".ini", ".sqlite", ".qpdata", ".qpproj",
}  # fmt: skip
"""Files that hold no image, and need no look."""

OVERVIEW_SUFFIX = ".overview.jpg"
"""Ends the pictures that mitoray draws, which are never taken as input."""

Kind = Literal["flat", "tiff", "dicom", "czi"]


def tell_kind(stream: IO[bytes]) -> Kind | None:
    """Returns the kind of image that a file starts as, and rewinds it."""
    start = stream.read(132)
    stream.seek(0)
    if start[128:] == b"DICM":  # before TIFF, which the same file may be too
        return "dicom"
    if start.startswith(b"ZISRAWFILE"):
        return "czi"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    return "flat" if find_plugin(start) else None


def has_image_suffix(path: PurePath) -> bool:
    known = path.suffix.lower() in IMAGE_SUFFIXES | SLIDE_SUFFIXES | CONVERTERS.keys()
    return known and not path.name.endswith(OVERVIEW_SUFFIX)


def is_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" and path.is_dir()


def is_harmless(path: Path) -> bool:
    """Tells whether a file's name shows that it is no image to count."""
    is_known = path.suffix.lower() in OTHER_SUFFIXES or path.name.endswith(OVERVIEW_SUFFIX)
    return is_known or path.name.upper() == "DICOMDIR"


def is_image(path: Path) -> bool:
    """Tells whether a file is an image or slide, be it of a format that is not read."""
    return has_image_suffix(path) or (not is_harmless(path) and _look_into(path) is not None)


def is_dicom(path: Path) -> bool:
    return path.suffix.lower() == ".dcm" or (
        not has_image_suffix(path) and _look_into(path) == "dicom"
    )


def _look_into(path: Path) -> Kind | None:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait for ever
            with path.open("rb") as stream:
                return tell_kind(stream)
    return None
