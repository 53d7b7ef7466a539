"""Unpacks an annotation file, and gives it to the reader of its format."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

from mitoray.errors import MitorayError, TooLargeError
from mitoray.io.folder_settings import FolderSettings, Format
from mitoray.io.formats.coco import is_coco, read_coco
from mitoray.io.formats.document import Document, Listing
from mitoray.io.formats.geojson import read_geojson
from mitoray.io.formats.imagej import read_rois
from mitoray.io.formats.labelme import is_labelme, read_labelme
from mitoray.io.formats.sliderunner import read_sliderunner
from mitoray.io.formats.table import read_table
from mitoray.io.formats.xml_tools import read_xml
from mitoray.io.marks import Annotation, NotAnnotationsError

MOST_UNPACKED_BYTES = 2**29


def _read_json(document: Document) -> Listing:
    values = document.parse_json()
    if is_coco(values):
        return read_coco(values, document)
    return read_labelme(values, document) if is_labelme(values) else read_geojson(values, document)


@dataclass(frozen=True)
class Reader:
    """Reads the files of one extension. `names_images` says that they can describe a whole set."""

    read: Callable[[Document], Listing]
    formats: tuple[Format, ...]
    names_images: bool = True


_SLIDERUNNER = Reader(read_sliderunner, ("sliderunner",))
READERS = {
    ".csv": Reader(read_table, ("csv", "xy", "tupac")),
    ".tsv": Reader(read_table, ("tsv",)),
    ".txt": Reader(read_table, ("tsv",), names_images=False),
    ".xlsx": Reader(read_table, ("xlsx",)),
    ".xml": Reader(read_xml, ("voc", "asap", "imagescope", "cvat", "cellcounter")),
    ".ndpa": Reader(read_xml, ("ndpa",), names_images=False),
    ".json": Reader(_read_json, ("coco", "midog", "geojson", "labelme")),
    ".geojson": Reader(_read_json, ("geojson",), names_images=False),
    ".roi": Reader(read_rois, ("imagej",), names_images=False),
    ".zip": Reader(read_rois, ("imagej", "geojson"), names_images=False),
    **dict.fromkeys((".sqlite", ".sqlite3", ".db"), _SLIDERUNNER),
}
"""The reader for each extension. Masks and YOLO's labels are told by their places."""


def strip_gzip(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def find_reader(path: Path) -> Reader | None:
    return READERS.get(strip_gzip(path).suffix.lower())


def open_document(path: Path, settings: FolderSettings, has_image: bool) -> Document:
    """Reads a file, or the one that it holds if it is compressed."""
    suffix, content = strip_gzip(path).suffix.lower(), path.read_bytes()
    try:
        if path.suffix.lower() == ".gz":
            content = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)), path)
        elif suffix == ".zip":
            archive = zipfile.ZipFile(io.BytesIO(content))
            names = [name for name in archive.namelist() if name.lower().endswith("json")]
            if len(names) == 1:  # as QuPath compresses its export
                suffix = PurePath(names[0]).suffix.lower()
                content = _read_limited(archive.open(names[0]), path)
    except (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise MitorayError(f"{path}: cannot be unpacked ({error}). Export it again.") from None
    return Document(path, suffix, content, settings, has_image)


def _read_limited(stream: IO[bytes] | gzip.GzipFile, path: Path) -> bytes:
    content = stream.read(MOST_UNPACKED_BYTES + 1)
    if len(content) > MOST_UNPACKED_BYTES:
        raise TooLargeError(
            f"{path}: unpacks to over {MOST_UNPACKED_BYTES >> 20} MiB. Export only the annotations."
        )
    return content


def read_listing(path: Path, settings: FolderSettings, has_image: bool) -> Listing:
    """Reads any file of marks. One that holds something else raises `NotAnnotationsError`."""
    document = open_document(path, settings, has_image)
    if document.suffix not in READERS:
        raise NotAnnotationsError(
            f"{path}: is of no format that mitoray reads. Export the marks as GeoJSON or CSV."
        )
    return READERS[document.suffix].read(document)


def read_single(path: Path, settings: FolderSettings) -> Annotation:
    """Reads a file that is known to be about one image."""
    any_format = settings.model_copy(update={"format": None}) if path.suffix != ".csv" else settings
    first, *others = read_listing(path, any_format, has_image=True).values() or [None]
    if first is None or others:
        raise MitorayError(f"{path}: is not about one image. Export that image's shapes alone.")
    return first
