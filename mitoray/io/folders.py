"""Data folders: which files are images, which belong together, and the settings in dataset.yaml."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from mitoray.io.images import FolderMpp
from mitoray.settings import Settings, read_mapping, validate
from mitoray.storage import StoredPath, is_remote, list_remote_files

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".btf"}
SLIDE_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".dcm", ".vms", ".vmu", ".bif", ".czi"}
OVERVIEW_SUFFIX = ".overview.jpg"
"""Ends the pictures that mitoray draws, which are never taken as input."""

REVIEWED = "reviewed"
"""The GeoJSON files in a folder of this name overrule their images' other marks."""

CONTAINERS = {"images", "jpegimages", "annotations", "labels", "masks", "mitoses_ground_truth"}
"""Folders that sort files by kind. They are no part of an image's identity, or of its case."""

_MASK_ENDING = re.compile(r"[-_. ]masks?$")

Identity = tuple[str, ...]


def find_files(folder: Path) -> list[Path]:
    """Lists every file below `folder` in a stable order, through links, without hidden ones."""
    if is_remote(folder):
        below = ((path, path.parts[len(folder.parts) :]) for path in list_remote_files(folder))
        return sorted(path for path, parts in below if not any(map(_is_hidden, parts)))
    files: list[Path] = []
    seen = set()
    pending = [folder]
    while pending:
        here = pending.pop()
        if here.resolve() in seen:
            continue
        seen.add(here.resolve())
        for path in here.iterdir():
            if not _is_hidden(path.name):
                (pending if path.is_dir() else files).append(path)
    return sorted(files)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db")


def is_image(path: Path) -> bool:
    known = path.suffix.lower() in IMAGE_SUFFIXES | SLIDE_SUFFIXES
    return known and not path.name.endswith(OVERVIEW_SUFFIX)


def subfolders(path: Path, root: Path) -> list[str]:
    """Returns the folders between `root` and a file, without the containers."""
    parts = path.parts[len(root.parts) : -1]
    return [part for part in parts if part.casefold() not in CONTAINERS]


def bare_name(path: Path) -> str:
    """Returns a file's name without its extension, or without both of `.ome.tif`."""
    return re.sub(r"(?i)\.ome$", "", path.stem)


def identity(path: Path, root: Path) -> Identity:
    """Returns what the paths of an image and of its annotation file have in common."""
    return tuple(part.casefold() for part in (*subfolders(path, root), bare_name(path)))


def sort_images(files: list[Path], root: Path) -> tuple[list[Path], dict[Path, Path]]:
    """Returns the images of tissue, and each mask with the image that it belongs to."""
    pictures = list(filter(is_image, files))
    if any(path.suffix.lower() == ".dcm" for path in pictures):
        from mitoray.io.slides import keep_one_file_per_slide

        pictures = keep_one_file_per_slide(pictures)
    apart = {
        path
        for path in pictures
        if {"masks", "labels"} & {part.casefold() for part in path.parts[len(root.parts) : -1]}
    }
    owners = {identity(path, root): path for path in pictures if path not in apart}
    masks = {}
    marked_copies = set()
    for path in pictures:
        *folders, name = identity(path, root)
        owner = owners.get((*folders, _MASK_ENDING.sub("", name)))
        if owner and (path in apart or _MASK_ENDING.search(name)):
            masks[path] = owner
    # MITOS-ATYPIA-14 ships a copy of each frame with its marks drawn on.
    names = {name for *_, name in owners}
    for path in pictures:
        frame = re.fullmatch(r"(.+?)(_not)?_mitosis", path.stem.casefold())
        if frame and frame[1] in names and path.with_suffix(".csv").exists():
            marked_copies.add(path)
    return [path for path in pictures if path not in masks and path not in marked_copies], masks


CASES_NAME = "cases.csv"
SETTINGS_NAMES = ("dataset.yaml", "dataset.yml")
Format = Literal[
    "csv", "xy", "tupac", "voc", "asap", "coco", "midog", "geojson", "yolo", "sliderunner", "mask"
]


class FolderSettings(Settings):
    """The keys of dataset.yaml."""

    mpp: float | None = None
    case: str | None = None
    positive: tuple[str, ...] | None = None
    negative: tuple[str, ...] | None = None
    format: Format | None = None
    complete: bool | None = None

    @field_validator("format", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return re.sub(r"[\d+]+$", "", value.strip().lower()) if isinstance(value, str) else value

    @field_validator("mpp", mode="before")
    @classmethod
    def _decimal_comma(cls, value: Any) -> Any:
        return value.replace(",", ".") if isinstance(value, str) else value

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _single_label(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("case")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern


class Folder(FolderSettings):
    """A folder with the settings that overrule its dataset.yaml."""

    path: StoredPath

    def resolve_settings(self) -> FolderSettings:
        overrides = self.model_dump(exclude={"path"}, exclude_none=True)
        return read_folder_settings(self.path).model_copy(update=overrides)


def is_settings_file(path: Path) -> bool:
    return path.name.lower() in SETTINGS_NAMES


def is_cases_file(path: Path) -> bool:
    return path.name.lower() == CASES_NAME


def read_folder_settings(folder: Path) -> FolderSettings:
    return _find_settings(folder) or FolderSettings()


def _find_settings(folder: Path) -> FolderSettings | None:
    for path in sorted(filter(is_settings_file, folder.iterdir())):
        return validate(FolderSettings, read_mapping(path), path)
    return None


def find_nearest_mpp(folder: Path) -> float | None:
    """Returns the resolution in the dataset.yaml of `folder`, or of one of the two above it."""
    for here in (folder.absolute(), *folder.absolute().parents[:2]):
        with suppress(PermissionError):  # a folder above the data may be closed to listing
            if settings := _find_settings(here):
                return None if settings.mpp is None else FolderMpp(settings.mpp)
    return None
