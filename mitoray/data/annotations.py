"""Pairs each image of a folder with its annotations."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from mitoray.common.errors import MitorayError
from mitoray.data.images import is_image
from mitoray.data.outlines import read_outlines
from mitoray.data.records import Annotation
from mitoray.data.table import NoHeaderError, read_table
from mitoray.data.voc import read_voc

CONTAINERS = {"images", "jpegimages", "annotations", "labels"}
"""Folders that sort files by kind. They are no part of an image's identity, or of its case."""

Identity = tuple[str, ...]


def subfolders(path: Path, root: Path) -> list[str]:
    """The folders between `root` and a file, without the containers."""
    parts = path.relative_to(root).parent.parts
    return [part for part in parts if part.casefold() not in CONTAINERS]


def identity(path: Path, root: Path) -> Identity:
    """What an image and its annotation file have in common."""
    return tuple(part.casefold() for part in (*subfolders(path, root), path.stem))


def is_annotation(path: Path) -> bool:
    return path.suffix.lower() in (".xml", ".csv")


def find_annotations(root: Path, files: list[Path]) -> dict[Path, Annotation]:
    images: dict[Identity, Path] = {}
    by_stem = defaultdict(list)
    for image in filter(is_image, files):
        twin = images.setdefault(identity(image, root), image)
        if twin != image:
            raise MitorayError(f"{image}: has the same name as {twin}. Rename or remove one.")
        by_stem[image.stem.casefold()].append(image)

    found: dict[Path, Annotation] = {}

    def assign(image: Path, annotation: Annotation) -> None:
        other = found.get(image)
        if other and other.source != annotation.source:
            raise MitorayError(
                f"{image}: is annotated in both {other.source} and {annotation.source}. Keep one."
            )
        marks = (*other.marks, *annotation.marks) if other else annotation.marks
        found[image] = Annotation(annotation.source, marks, annotation.size_px)

    passed_over = []
    for path in filter(is_annotation, files):
        own = images.get(identity(path, root))
        if path.suffix.lower() == ".xml":
            if own:
                assign(own, read_voc(path))
            continue
        try:
            table = read_table(path)
        except NoHeaderError as error:
            if not own:
                passed_over.append(error)
            elif outlines := read_outlines(path):
                assign(own, Annotation(path, tuple(outlines)))
            else:
                raise
            continue
        for name, marks in table.marks.items():
            target = own if name is None else _named(name, path, by_stem)
            if target:
                assign(target, Annotation(path, tuple(marks)))
        if own and not table.marks:
            assign(own, Annotation(path, ()))

    missing = [image for image in images.values() if image not in found]
    if missing and passed_over and not found:
        raise passed_over[0]
    if missing:
        more = f" (nor have {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise MitorayError(
            f"{missing[0]}: has no annotations{more}. Add {missing[0].stem}.xml or"
            f" {missing[0].stem}.csv; if it has no mitoses, a CSV with only the header 'x,y'."
            " For class folders of patches, list them as positive and negative in dataset.yaml."
        )
    return found


def _named(name: str, table: Path, by_stem: dict[str, list[Path]]) -> Path:
    """The image that a table means, with or without its folders and its extension."""
    written = PurePosixPath(name.replace("\\", "/").casefold())
    stem = written.stem if is_image(Path(written.name)) else written.name
    options = by_stem.get(stem, [])
    if len(options) > 1:
        folders = written.parent.parts
        options = [o for o in options if o.is_relative_to(table.parent)] or options
        if folders:
            options = [
                option
                for option in options
                if tuple(map(str.casefold, option.parent.parts[-len(folders) :])) == folders
            ]
    if len(options) != 1:
        cause = "fits several images. Add its folder" if options else "is not there. Correct it"
        raise MitorayError(f"{table}: the image '{name}' {cause}, or remove its rows.")
    return options[0]
