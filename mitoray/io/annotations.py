"""Pairs each image of a folder with its annotations."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

from mitoray.errors import MitorayError
from mitoray.io.file_kinds import OVERVIEW_SUFFIX, has_image_suffix
from mitoray.io.folder_settings import FolderSettings, is_settings_file
from mitoray.io.folders import REVIEWED, Identity, bare_name, identity, is_cases_file, sort_images
from mitoray.io.formats.contests import MITOS14_NAME
from mitoray.io.formats.document import Listing
from mitoray.io.formats.masks import read_mask
from mitoray.io.formats.registry import find_reader, read_listing, read_single, strip_gzip
from mitoray.io.formats.yolo import NAME_FILES, read_class_names, read_yolo
from mitoray.io.labels import fold_text
from mitoray.io.marks import Annotation, NotAnnotationsError
from mitoray.progress import log

_DECORATION = re.compile(r"(?i)^(cellcounter|roiset)[-_ ]|[-_ ](points|roiset|annotations)$")
"""What tools add to an image's name when they save its marks."""

Pairs = Iterator[tuple[Path, Annotation | None]]
"""An image with its marks, or with None if the file declares it unlabelled."""


class AnnotatedFolder:
    """A folder's images, and the files that may hold their marks."""

    def __init__(self, root: Path, files: list[Path], settings: FolderSettings) -> None:
        self.root, self.files, self.settings = root, files, settings
        self.images, masks = sort_images(files, root)
        self.masks = masks if settings.format in (None, "mask") else {}
        pictures = {*self.images, *masks}
        others = [path for path in files if path not in pictures and not _is_furniture(path)]
        self.reviews = [path for path in others if REVIEWED in _list_folders(path, root)]
        self.sources = [path for path in others if REVIEWED not in _list_folders(path, root)]
        self.by_stem = defaultdict(list)
        for image in self.images:
            self.by_stem[fold_text(bare_name(image))].append(image)
        self._read_names = cache(read_class_names)

    @property
    def has_own_files(self) -> bool:
        """Whether some image has a mask, or a file of its own name that is hardly a note."""
        own = (path for path in self.sources if path.suffix.lower() not in (".txt", ".json"))
        named = {identity(path, self.root) for path in own if find_reader(path)}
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
        found = {image: read_mask(mask) for mask, image in self.masks.items()}
        unlabelled = set()
        unread: dict[Path, MitorayError] = {}
        for path in self.sources:
            try:
                pairs = list(self._read(path))
            except MitorayError as error:
                if self._is_meant_as_marks(path) and not isinstance(error, NotAnnotationsError):
                    raise
                unread[path], pairs = error, []
            for image, annotation in pairs:
                if annotation is None:
                    unlabelled.add(image)
                else:
                    found[image] = _join(found.get(image), annotation, image)
        found |= self._read_reviews()
        _check_contest_pairs(found)
        unlabelled -= found.keys()
        missing = [i for i in self.by_identity.values() if i not in found and i not in unlabelled]
        if missing or not found:
            raise self._explain_missing(missing or self.images, unread)
        if unread and not self.settings.format:
            first, *others = unread.values()
            more = f" The same goes for {len(others)} more files." * bool(others)
            log.warning(f"Passed over a file that may hold no marks. {first}{more}")
        if unlabelled:
            log.warning(f"{self.root}: left out {len(unlabelled)} images that MIDOG did not label.")
        return {image: found[image] for image in self.images if image in found}

    def _is_meant_as_marks(self, path: Path) -> bool:
        """Tells whether a file is named after an image, and is no text that could be a note."""
        is_own = self._find_own(path) or MITOS14_NAME.fullmatch(path.stem)
        return bool(is_own) and path.suffix.lower() != ".txt"

    def _explain_missing(
        self, missing: list[Path], unread: dict[Path, MitorayError]
    ) -> MitorayError:
        first, *others = missing
        more = f" (nor have {len(others)} more)" if others else ""
        name = bare_name(first).casefold()

        def rank(path: Path) -> tuple[bool, ...]:
            is_own, is_broken = self._find_own(path) == first, type(unread[path]) is MitorayError
            return is_own, is_broken, name in path.name.casefold(), bool(find_reader(path))

        blamed = max(
            (p for p in unread if self._find_own(p) in (first, None)), key=rank, default=None
        )
        if blamed and any(rank(blamed)[:2]):
            return MitorayError(f"{first}: has no annotations{more}. {unread[blamed]}")
        hint = f" This file was not understood: {unread[blamed]}" if blamed else ""
        return MitorayError(
            f"{first}: has no annotations{more}. Add {first.stem}.geojson, .xml or .csv; if it has"
            " no mitoses, a CSV with only the header 'x,y'. For class folders of patches, list them"
            f" as positive and negative in dataset.yaml.{hint}"
        )

    def _read_reviews(self) -> dict[Path, Annotation]:
        found: dict[Path, Annotation] = {}
        for path in self.reviews:
            name = strip_gzip(path).relative_to(self.root).with_suffix("").as_posix().casefold()
            image = self._find_named(name.partition(f"{REVIEWED}/")[2], path)
            if not image and not find_reader(path):
                continue
            if not image:
                raise MitorayError(f"{path}: no image has its name. Rename it after its image.")
            found[image] = _join(found.get(image), read_single(path, self.settings), image)
        return found

    def _find_own(self, path: Path) -> Path | None:
        """Returns the image of the file's name. QuPath keeps the extension: `a.svs.geojson`."""
        stem = re.sub(r"(?i)\.geojson$", "", strip_gzip(path).stem)
        for name in filter(None, (stem, _DECORATION.sub("", stem))):
            like = path.with_name(name if has_image_suffix(PurePosixPath(name)) else f"{name}.png")
            if image := self.by_identity.get(identity(like, self.root)):
                return image
        if stem.casefold() == "roiset":  # ImageJ's own name for any set
            beside = [image for image in self.images if image.parent == path.parent]
            return beside[0] if len(beside) == 1 else None
        return None

    def _read(self, path: Path) -> Pairs:
        own, reader, only = self._find_own(path), find_reader(path), self.settings.format
        if own and self._is_yolo(path):
            yield own, read_yolo(path, self._find_class_names(path))
            return
        if is_cases_file(path) and not own:
            return
        if reader is None:
            raise NotAnnotationsError(
                f"{path}: is of no format that mitoray reads. Export marks as GeoJSON or CSV."
            )
        if only not in (None, *reader.formats):
            raise NotAnnotationsError(
                f"{path}: is not of the format '{only}'. Correct 'format' in dataset.yaml."
            )
        listing = read_listing(path, self.settings, bool(own)) if own or reader.names_images else {}
        if own and None in listing:
            yield own, listing.pop(None)
        elif None in listing or not listing:
            raise NotAnnotationsError(f"{path}: names no image. Rename it after its image.")
        yield from self._match_listed(listing, path)

    def _is_yolo(self, path: Path) -> bool:
        """Tells YOLO's labels from a table, or from somebody's notes on an image."""
        if path.suffix.lower() != ".txt" or self.settings.format not in (None, "yolo"):
            return False
        in_place = "labels" in _list_folders(path, self.root) or self._find_class_names(path)
        return bool(self.settings.format or in_place or _YOLO_LINE.match(path.read_bytes()))

    @cached_property
    def _name_files(self) -> list[Path]:
        """The files of YOLO's class names. Roboflow keeps its own above the folders of splits."""
        inside = [path for path in self.files if path.name.lower() in NAME_FILES]
        above = self.root.absolute().parent / NAME_FILES[0]
        return inside or [above] * above.is_file()

    def _find_class_names(self, labels: Path) -> dict[str, str]:
        def count_shared_folders(path: Path) -> int:
            return len(set(path.parents) & set(labels.parents))

        nearest = max(self._name_files, key=count_shared_folders, default=None)
        return self._read_names(nearest) if nearest else {}

    def _match_listed(self, listing: Listing, path: Path) -> Pairs:
        """Pairs a whole set's annotations with those of its images that are here."""
        names, absent = defaultdict[Path, list[str]](list), list[str]()
        for name in filter(None, listing):
            image = self._find_named(name, path)
            (names[image] if image else absent).append(name)
        if absent and not names:
            raise NotAnnotationsError(
                f"{path}: none of its images is here, such as '{absent[0]}'. Correct the names."
            )
        for image, claims in names.items():
            own = _choose_namesakes(claims, image, path)
            absent += set(claims) - set(own)
            yield from ((image, listing[name]) for name in own)
        if absent:
            log.warning(f"{path}: {len(absent)} of its images are not here, such as '{absent[0]}'.")

    def _find_named(self, name: str, table: Path) -> Path | None:
        """Returns the image that a table means, with or without its folders and extension."""
        written = _parse_name(name)
        file = Path(written.name)
        options = self.by_stem.get(bare_name(file) if has_image_suffix(file) else written.name, [])
        if len(options) > 1:
            options = [o for o in options if o.is_relative_to(table.parent)] or options
        if written.parent.name in self._folder_names or len(options) > 1:
            depths = [_count_shared_ends(written, option) for option in options]
            best = max([*depths, int(bool(written.parent.name))])
            options = [o for o, depth in zip(options, depths, strict=True) if depth == best]
        if len(options) > 1:
            raise MitorayError(
                f"{table}: the image '{name}' fits several images. Add its folder, or rename it."
            )
        return options[0] if options else None

    @cached_property
    def _folder_names(self) -> set[str]:
        return {name for image in self.images for name in _list_folders(image, self.root)[-1:]}


_YOLO_LINE = re.compile(rb"\s*\d+( +[01]?\.\d+){4}")


def _list_folders(path: Path, root: Path) -> list[str]:
    return list(map(fold_text, path.parts[len(root.parts) : -1]))


def _is_furniture(path: Path) -> bool:
    """Tells whether a file is one of those that data sets have beside their marks."""
    name = path.name.lower()
    is_listing = re.fullmatch(r"(train|val|valid|test|trainval)\.txt|obj\.data|labels\.cache", name)
    is_text = re.match(r"readme|licen[cs]e|dicomdir", name) or name.endswith(OVERVIEW_SUFFIX)
    is_picture = has_image_suffix(path)
    return bool(is_listing or is_text or is_picture or name in NAME_FILES or is_settings_file(path))


def _parse_name(name: str) -> PurePosixPath:
    return PurePosixPath(fold_text(name.replace("\\", "/")))


def _count_shared_ends(written: PurePosixPath, image: Path) -> int:
    """Counts the folders, from the innermost, that a written path shares with an image's."""
    ours = list(map(fold_text, image.absolute().parent.parts))
    pairs = zip(reversed(written.parent.parts), reversed(ours), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _choose_namesakes(names: list[str], image: Path, table: Path) -> list[str]:
    """Returns those of a table's names that mean `image`, where several have its file name."""
    written = {name: _parse_name(name) for name in names}
    if len({own.parent for own in written.values() if own.parent.name}) > 1:
        depths = {name: _count_shared_ends(own, image) for name, own in written.items()}
        written = {n: own for n, own in written.items() if depths[n] == max(depths.values())}
    if len({own.suffix for own in written.values() if has_image_suffix(own)}) > 1:
        written = {n: own for n, own in written.items() if own.suffix == image.suffix.casefold()}
    if len({own.parent for own in written.values() if own.parent.name}) > 1 or not written:
        raise MitorayError(
            f"{table}: '{names[0]}' and '{names[1]}' could both be {image}. Give the image the"
            " folder and the name that the right one has."
        )
    return list(written)


def _check_contest_pairs(found: dict[Path, Annotation]) -> None:
    for image, annotation in found.items():
        if annotation.source.stem.casefold() == f"{image.stem}_not_mitosis".casefold():
            raise MitorayError(
                f"{annotation.source}: has no {image.stem}_mitosis.csv beside it."
                " Add that; an empty one means no mitoses."
            )


def _join(first: Annotation | None, second: Annotation, image: Path) -> Annotation:
    if first is None:
        return second
    both = all(MITOS14_NAME.fullmatch(one.source.stem) for one in (first, second))
    if first.source != second.source and not both:
        differ = first.source.suffix.lower() != second.source.suffix.lower()
        raise MitorayError(
            f"{image}: is annotated in both {first.source} and {second.source}. Keep one"
            + ", or choose with 'format' in dataset.yaml" * differ
            + "."
        )
    source = min(first.source, second.source, key=lambda path: len(path.name))
    return replace(second, source=source, marks=first.marks + second.marks)
