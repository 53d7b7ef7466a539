"""Data folders: which files are images, and which belong together."""

import re
from collections.abc import Iterator
from pathlib import Path

from mitoray.io.file_kinds import is_dicom, is_harmless, is_image
from mitoray.storage import is_remote, list_remote_files

REVIEWED = "reviewed"
"""The files in a folder of this name overrule their images' other marks."""

CONTAINERS = {
    "images", "jpegimages", "annotations", "labels", "masks", "mitoses_ground_truth",
}  # fmt: skip
"""Folders that sort files by kind. They are no part of an image's identity, or of its case."""

_SPLIT = re.compile(
    r"(?i)(obj_)?(train(ing)?|val(id(ation)?)?|trainval|test(ing)?|dev|holdout)"
    r"(20\d\d|[-_ ]?(set|data|images))?"
)
_MASK_ENDING = re.compile(r"[-_. ]masks?$")
_COMPANIONS = {".mrxs": "{}", ".vsi": "_{}_", ".dzi": "{}_files"}
"""The folder in which a slide of each format keeps its parts."""

CASES_NAME = "cases.csv"

Identity = tuple[str, ...]


def find_files(folder: Path, within: bool = False) -> list[Path]:
    """Lists every file below `folder` in a stable order, through links, without hidden ones.

    A slide of many files is listed once: as its main file, or as its .zarr folder. With
    `within`, a link to a folder outside is not followed.
    """
    files = sorted(set(_list_objects(folder) if is_remote(folder) else _walk(folder, within)))
    parts = {
        path.with_name(pattern.format(path.stem))
        for path in files
        if (pattern := _COMPANIONS.get(path.suffix.lower()))
    }
    return [path for path in files if parts.isdisjoint(path.parents)] if parts else files


def _list_objects(folder: Path) -> Iterator[Path]:
    for path in list_remote_files(folder):
        below = path.parts[len(folder.parts) :]
        stores = [at for at, part in enumerate(below, start=1) if part.lower().endswith(".zarr")]
        below = below[: stores[0]] if stores else below
        if not any(map(_is_hidden, below)):
            yield folder.joinpath(*below)


def _walk(folder: Path, within: bool) -> Iterator[Path]:
    seen = set()
    pending = [folder]
    while pending:
        here = pending.pop()
        if here.resolve() in seen or (
            within and not here.resolve().is_relative_to(folder.resolve())
        ):
            continue
        seen.add(here.resolve())
        for path in here.iterdir():
            if _is_hidden(path.name):
                continue
            if path.is_dir() and path.suffix.lower() != ".zarr":
                pending.append(path)
            else:
                yield path


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db")


def subfolders(path: Path, root: Path) -> list[str]:
    """Returns the folders between `root` and a file, without the containers."""
    parts = path.parts[len(root.parts) : -1]
    return [part for part in parts if part.casefold() not in CONTAINERS]


def is_split(folder: str) -> bool:
    """Tells whether a folder's name is that of a part of a data set, such as `train`."""
    return bool(_SPLIT.fullmatch(folder))


def list_groups(path: Path, root: Path) -> list[str]:
    """Returns those of the folders above a file that can name its class or its case."""
    return [part for part in subfolders(path, root) if not is_split(part)]


def bare_name(path: Path) -> str:
    """Returns a file's name without its extension, or without both of `.ome.tif`."""
    return re.sub(r"(?i)\.ome$", "", path.stem)


def identity(path: Path, root: Path) -> Identity:
    """Returns what the paths of an image and of its annotation file have in common."""
    return tuple(part.casefold() for part in (*subfolders(path, root), bare_name(path)))


def sort_images(files: list[Path], root: Path) -> tuple[list[Path], dict[Path, Path]]:
    """Returns the images of tissue, and each mask with the image that it belongs to."""
    pictures = list(filter(is_image, files))
    if dicom := list(filter(is_dicom, pictures)):
        from mitoray.io.slides import keep_one_file_per_slide

        further_levels = set(dicom) - set(keep_one_file_per_slide(dicom))
        pictures = [path for path in pictures if path not in further_levels]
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


def list_strangers(files: list[Path]) -> list[Path]:
    """Returns the files that are neither images nor known to hold none, such as archives."""
    return [path for path in files if not is_harmless(path) and not is_image(path)]


def is_cases_file(path: Path) -> bool:
    return path.name.lower() == CASES_NAME
