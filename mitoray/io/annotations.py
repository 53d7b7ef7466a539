"""Pairs each image of a folder with its annotations."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from mitoray.errors import MitorayError
from mitoray.io import tables
from mitoray.io.folders import (
    REVIEWED,
    Format,
    Identity,
    bare_name,
    identity,
    is_cases_file,
    is_image,
    sort_images,
)
from mitoray.io.json_formats import is_coco, read_coco, read_geojson
from mitoray.io.marks import Annotation, NotAnnotationsError
from mitoray.io.other_formats import (
    NAME_FILES,
    read_class_names,
    read_mask,
    read_sliderunner,
    read_xml,
    read_yolo,
)
from mitoray.io.tables import DetectionsError, read_table
from mitoray.progress import log
from mitoray.storage import read_text

Pairs = Iterator[tuple[Path, Annotation | None]]
"""An image with its marks, or with None if the file declares it unlabelled."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NotAnnotationsError(
            f"{path}: is not valid JSON ({error}). Export it again."
        ) from None


class AnnotatedFolder:
    """A folder's images and annotation files. With `only`, other formats are passed over."""

    def __init__(self, root: Path, files: list[Path], only: Format | None) -> None:
        self.root, self.files, self.only = root, files, only
        self.images, masks = sort_images(files, root)
        self.masks = masks if only in (None, "mask") else {}
        suffixes = {s for s, reader in READERS.items() if only is None or only in reader.formats}
        self.reviews = [path for path in files if _is_review(path, root)]
        self.sources = [
            p for p in files if p.suffix.lower() in suffixes and not _is_review(p, root)
        ]
        self.by_stem = defaultdict(list)
        for image in self.images:
            self.by_stem[bare_name(image).casefold()].append(image)

    @property
    def has_own_files(self) -> bool:
        """Whether some image has a mask, or a table or XML file of its own name."""
        own = (path for path in self.sources if path.suffix.lower() not in (".txt", ".json"))
        named = {identity(path, self.root) for path in own}
        return bool(self.masks) or any(identity(i, self.root) in named for i in self.images)

    @cached_property
    def by_identity(self) -> dict[Identity, Path]:
        images: dict[Identity, Path] = {}
        for image in self.images:
            twin = images.setdefault(identity(image, self.root), image)
            if twin != image:
                raise MitorayError(f"{image}: has the same name as {twin}. Rename or remove one.")
        return images

    def annotations(self) -> dict[Path, Annotation]:
        """Reads the marks of every image, but for those that a file declares unlabelled."""
        found: dict[Path, Annotation] = {}
        unlabelled = set()
        passed_over = {}
        for path in (*self.masks, *self.sources):
            try:
                for image, annotation in self._read(path):
                    if annotation is None:
                        unlabelled.add(image)
                    else:
                        found[image] = _join(found.get(image), annotation, image)
            except NotAnnotationsError as error:
                passed_over[self._find_own(path)] = error
        for path in self.reviews:
            name = path.relative_to(self.root).with_suffix("").as_posix().casefold()
            if not (named := self._find_named(name.partition(f"{REVIEWED}/")[2], path)):
                raise MitorayError(f"{path}: no image has its name. Rename it after its image.")
            found[named] = read_geojson(read_json(path), path)
        for image, annotation in found.items():
            if annotation.source.stem.casefold() == f"{image.stem}_not_mitosis".casefold():
                raise MitorayError(
                    f"{annotation.source}: has no {image.stem}_mitosis.csv beside it."
                    " Add that; an empty one means no mitoses."
                )
        unlabelled -= found.keys()
        missing = [i for i in self.by_identity.values() if i not in found and i not in unlabelled]
        if missing and (missing[0] in passed_over or (None in passed_over and not found)):
            raise passed_over.get(missing[0]) or passed_over[None]
        if missing or not found:
            first, *others = missing or self.images
            more = f" (nor have {len(others)} more)" if others else ""
            raise MitorayError(
                f"{first}: has no annotations{more}. Add {first.stem}.geojson, .xml or .csv; if it"
                " has no mitoses, a CSV with only the header 'x,y'. For class folders of patches,"
                " list them as positive and negative in dataset.yaml."
            )
        if unlabelled:
            log.warning(f"{self.root}: left out {len(unlabelled)} images that MIDOG did not label.")
        return {image: found[image] for image in self.images if image in found}

    def _find_own(self, path: Path) -> Path | None:
        """Returns the image of the file's name. QuPath keeps the extension: `a.svs.geojson`."""
        twice = is_image(path.with_suffix(""))
        return self.by_identity.get(identity(path.with_suffix("") if twice else path, self.root))

    def _read(self, path: Path) -> Pairs:
        if path in self.masks:
            return iter([(self.masks[path], read_mask(path))])
        return READERS[path.suffix.lower()].read(self, path, self._find_own(path))

    def _read_sliderunner(self, path: Path, own: Path | None) -> Pairs:
        return self._match_listed(read_sliderunner(path), path)

    def _read_xml(self, path: Path, own: Path | None) -> Pairs:
        if own:
            yield own, read_xml(path)

    def _read_yolo(self, path: Path, own: Path | None) -> Pairs:
        if own and self._is_yolo(path):
            yield own, read_yolo(path, self._class_names)

    def _read_json(self, path: Path, own: Path | None) -> Pairs:
        if own or path.suffix.lower() == ".json":
            document = read_json(path)
            if is_coco(document) and self.only != "geojson":
                yield from self._match_listed(read_coco(document, path, self.only), path)
            elif own and self.only in (None, "geojson"):
                yield own, read_geojson(document, path)

    def _read_csv(self, path: Path, own: Path | None) -> Pairs:
        if is_cases_file(path) and not own:
            return
        label, contest = None, None if own else tables.MITOS14_NAME.fullmatch(path.stem)
        if contest and (own := self._find_named(contest[1], path)):
            label = contest[2]
        try:
            table = read_table(path)
        except NotAnnotationsError as error:
            if not own or isinstance(error, DetectionsError):
                raise
            if label:
                marks = tables.read_mitos14(path, label)
            elif self.only in ("xy", "tupac"):
                marks = tables.read_pairs(path, rows_first=self.only == "tupac")
            else:
                marks = tables.read_outlines(path)
            table = {None: marks}
        for name, marks in (table or {None: []}).items():
            image = own if name is None else self._find_named(name, path)
            if image:
                labelled = (m if m.label or not label else replace(m, label=label) for m in marks)
                yield image, Annotation(path, tuple(labelled))
            elif name is not None:
                raise MitorayError(
                    f"{path}: the image '{name}' is not there. Correct it, or remove its rows."
                )

    def _is_yolo(self, path: Path) -> bool:
        """Tells YOLO's labels from somebody's notes on an image."""
        folders = map(str.casefold, path.parts[len(self.root.parts) : -1])
        return bool(self.only or "labels" in folders or self._class_names)

    @cached_property
    def _class_names(self) -> dict[str, str]:
        """YOLO's class names. Roboflow keeps data.yaml above the folders of its splits."""
        inside = [path for path in self.files if path.name.lower() in NAME_FILES]
        above = filter(lambda path: path.is_file(), [self.root.absolute().parent / NAME_FILES[0]])
        return next(map(read_class_names, inside or above), {})

    def _match_listed(self, listed: Mapping[str, Annotation | None], path: Path) -> Pairs:
        """Pairs a whole set's annotations with those of its images that are here."""
        images = {name: self._find_named(name, path) for name in listed}
        if absent := [name for name, image in images.items() if image is None]:
            log.warning(f"{path}: {len(absent)} of its images are not here, such as '{absent[0]}'.")
        yield from ((image, listed[name]) for name, image in images.items() if image)

    def _find_named(self, name: str, table: Path) -> Path | None:
        """Returns the image that a table means, with or without its folders and extension."""
        written = PurePosixPath(name.replace("\\", "/").casefold())
        file = Path(written.name)
        options = self.by_stem.get(bare_name(file) if is_image(file) else written.name, [])
        if len(options) > 1:
            folders = written.parent.parts
            options = [o for o in options if o.is_relative_to(table.parent)] or options
            if folders:
                options = [
                    option
                    for option in options
                    if tuple(map(str.casefold, option.parent.parts[-len(folders) :])) == folders
                ]
        if len(options) > 1:
            raise MitorayError(
                f"{table}: the image '{name}' fits several images. Add its folder, or rename it."
            )
        return options[0] if options else None


@dataclass(frozen=True)
class Reader:
    """Reads a kind of file. It is given the folder, the file, and any image of the file's name."""

    formats: tuple[Format, ...]
    read: Callable[[AnnotatedFolder, Path, Path | None], Pairs]


READERS = {
    ".csv": Reader(("csv", "xy", "tupac"), AnnotatedFolder._read_csv),
    ".xml": Reader(("voc", "asap"), AnnotatedFolder._read_xml),
    ".json": Reader(("coco", "midog", "geojson"), AnnotatedFolder._read_json),
    ".geojson": Reader(("geojson",), AnnotatedFolder._read_json),
    ".txt": Reader(("yolo",), AnnotatedFolder._read_yolo),
    **dict.fromkeys(
        (".sqlite", ".sqlite3", ".db"), Reader(("sliderunner",), AnnotatedFolder._read_sliderunner)
    ),
}
"""The reader for each extension. Masks are images, and are told apart by their names."""


def _is_review(path: Path, root: Path) -> bool:
    folders = map(str.casefold, path.parts[len(root.parts) : -1])
    return path.suffix.lower() == ".geojson" and REVIEWED in folders


def _join(first: Annotation | None, second: Annotation, image: Path) -> Annotation:
    if first is None:
        return second
    both = all(tables.MITOS14_NAME.fullmatch(one.source.stem) for one in (first, second))
    if first.source != second.source and not both:
        raise MitorayError(
            f"{image}: is annotated in both {first.source} and {second.source}."
            " Keep one, or choose with 'format' in dataset.yaml."
        )
    source = min(first.source, second.source, key=lambda path: len(path.name))
    return replace(second, source=source, marks=first.marks + second.marks)
