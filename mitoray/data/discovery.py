"""Reads data folders into samples, and finds every fault in them before any training starts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import shapely

from mitoray.data.fields import MarkedPart, split_into_fields
from mitoray.data.labelling import Labeller, Marked
from mitoray.data.reviews import locate_slide, split_review
from mitoray.data.samples import (
    Dataset,
    Field,
    LabelledCell,
    Patch,
    Sample,
    Tissue,
    digest_image,
    name_own_case,
)
from mitoray.device import map_in_threads
from mitoray.errors import MitorayError, UsageError
from mitoray.io.annotations import AnnotatedFolder
from mitoray.io.folder_settings import Folder, is_settings_file
from mitoray.io.folders import find_files, is_split, list_groups, subfolders
from mitoray.io.images import FolderMpp, Raster, check_mpp, check_patch_size
from mitoray.io.labels import DEFAULT_POSITIVE, Vocabulary, canonicalise_labels
from mitoray.io.marks import Annotation, Mark
from mitoray.io.placing import check_units, place_marks
from mitoray.io.reading import open_raster
from mitoray.io.regions import list_polygons
from mitoray.io.review_log import ReviewLog, list_logs
from mitoray.progress import log, show_progress
from mitoray.storage import Paths, as_paths, reach_path

LEAST_TISSUE_UM = 100
"""A smaller image without marks is more likely a patch whose class was not understood."""

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[\da-f]{32}")
"""Roboflow's name for each of the augmented copies of one image."""


def _label_cell(mark: Mark, mpp: float, vocabulary: Vocabulary) -> LabelledCell:
    parts = list_polygons(mark.shape) if mark.is_outline else []
    rings = (shapely.get_coordinates(part.exterior.simplify(0.25 / mpp)) * mpp for part in parts)
    return LabelledCell(
        x_um=mark.x_px * mpp,
        y_um=mark.y_px * mpp,
        label=mark.label or DEFAULT_POSITIVE[0],
        positive=vocabulary.is_positive(mark.label),
        outlines_um=tuple(tuple(map(tuple, ring.tolist())) for ring in rings),
    )


def read_dataset(
    folders: Sequence[Folder],
    mpp: float | None = None,
    decode: bool = True,
    for_training: bool = False,
) -> Dataset:
    """Reads folders, with `mpp` in place of their own. Without `decode`, pixels go unchecked.

    In data `for_training`, a folder that holds nothing but large images is unlabelled tissue.
    """
    if not folders:
        raise UsageError("No data was given. Name a folder, or list 'data' in the configuration.")
    check_shared_mpp(folders, mpp)
    kinds = (_ReviewReader if list_logs(own.path) else _FolderReader for own in folders)
    readers = [kind(own, mpp, decode) for kind, own in zip(kinds, folders, strict=True)]
    plain = [reader for reader in readers if for_training and reader.holds_plain_tissue()]
    labelled = [reader for reader in readers if reader not in plain] or readers
    # A folder whose positive labels the caller lists is settled; the others must agree.
    unsettled = [reader for reader in labelled if not reader.is_settled]
    first = (unsettled or labelled)[0]
    for reader in unsettled:
        if reader.positive != first.positive:
            raise UsageError(
                f"{reader.root}: its positive labels ({', '.join(reader.positive)}) differ from"
                f" those of {first.root} ({', '.join(first.positive)}). List the folders under"
                " 'data' in a --config file, with 'positive' and 'negative' where they differ."
            )
    read = (r.read_labelled() if r in labelled else r.read_tissue() for r in readers)
    return Dataset(tuple(_drop_copies(list(chain.from_iterable(read)))), first.positive)


def check_shared_mpp(folders: Sequence[Folder], mpp: float | None) -> None:
    """Refuses one --mpp for folders that state different resolutions, or only some of them."""
    stated = {f.path: f.resolve_settings().mpp for f in folders if reach_path(f.path).is_dir()}
    for path, own in stated.items():
        if mpp and own not in (None, mpp) and len(set(stated.values())) > 1:
            raise UsageError(
                f"{path}: states {own} µm per pixel, but --mpp {mpp} would apply to every folder."
                " Leave --mpp out, and write 'mpp' in each folder's dataset.yaml."
            )


def _drop_copies(samples: list[Sample]) -> list[Sample]:
    """Keeps one of an image's copies, or none of them if their labels differ."""
    by_content = defaultdict(list)
    for sample in samples:
        by_content[sample.digest].append(sample)
    kept, repeats = [], 0
    for copies in by_content.values():
        first, *others = [own for own in copies if not isinstance(own, Tissue)] or copies
        if rival := next((own for own in others if own.key != first.key), None):
            fault = f"{rival.path}: is a copy of {first.path} with other labels."
            log.warning(f"{fault} Both are left out; remove the wrong one to use the other.")
        else:
            kept.append(first)
            repeats += len(copies) - 1
    if not kept:
        raise MitorayError(f"{fault} Remove one of them.")
    if repeats:
        log.warning(f"Left out {repeats} exact copies of other images.")
    return kept


class _Reader:
    """Makes the samples of one folder, under its settings."""

    def __init__(self, folder: Folder, mpp: float | None, decode: bool) -> None:
        self.root = root = folder.path
        if not root.is_dir():
            raise UsageError(f"{root}: is not a folder. Name the folder that holds the images.")
        self.settings = settings = folder.resolve_settings()
        self.mpp = folder.mpp if mpp is None else mpp
        if self.mpp is None and settings.mpp is not None:
            self.mpp = FolderMpp(settings.mpp)
        if self.mpp is not None:
            check_mpp(self.mpp, root)
        self.decode = decode
        self.is_settled = folder.positive is not None
        self.vocabulary = Vocabulary(settings.positive, settings.negative, settings.regions)
        if self.vocabulary.contradictions:
            raise UsageError(
                f"{root}: '{self.vocabulary.contradictions[0]}' is both positive and negative."
                " Set both lists, with each label in one of them."
            )
        self.positive = canonicalise_labels(self.vocabulary.positive)

    def holds_plain_tissue(self) -> bool:
        return False

    def read_tissue(self) -> Iterator[Sample]:
        return iter(())

    def read_labelled(self) -> Iterator[Sample]:
        raise NotImplementedError

    def _make_sample(
        self, kind: type[Sample], path: Path, raster: Raster, part: MarkedPart, folders: list[str]
    ) -> Sample:
        left, top, right, bottom = part.region.box_px if part.region else raster.bounds_px
        if self.decode:
            raster.cut((left, top, right, bottom))
        digest = digest_image(path, part.region)
        return kind(
            path=path,
            digest=digest,
            case=self._case(path, folders, digest),
            mpp=raster.mpp,
            size_px=(right - left, bottom - top),
            cells=tuple(_label_cell(m, raster.mpp, self.vocabulary) for m in part.marks),
            region=part.region,
        )

    def _case(self, path: Path, folders: list[str], digest: str) -> str:
        if self.settings.case is None:
            if original := _ROBOFLOW_COPY.fullmatch(path.stem):
                folders = [*folders, original[1]]
            return folders[0] if folders else name_own_case(path, digest)
        found = re.search(self.settings.case, path.name)
        case = found and found.group(1 if found.re.groups else 0)
        if not case:
            raise MitorayError(
                f"{path}: its name does not fit the case pattern '{self.settings.case}'."
                " Correct 'case' in dataset.yaml, or rename the file."
            )
        return case


class _ReviewReader(_Reader):
    """Reads a results folder: complete areas as fields, and other decided cells as patches."""

    def read_labelled(self) -> Iterator[Sample]:
        samples = list[Sample]()
        for review in map(ReviewLog, list_logs(self.root)):
            if review.source and review.list_standing():
                path = locate_slide(review, review.source)
                with open_raster(path, self.mpp or review.source.mpp) as raster:
                    for is_area, part in split_review(review, raster, path):
                        kind, case = Field if is_area else Patch, [review.source.case]
                        samples.append(self._make_sample(kind, path, raster, part, case))
        if not samples:
            raise MitorayError(f"{self.root}: holds no decision. Review some slides in the page.")
        if not any(isinstance(sample, Field) for sample in samples):
            log.warning(
                f"{self.root}: has no area that is marked complete, so it teaches only how to"
                " judge a cell. To train a detector, mark some, such as each hotspot."
            )
        return iter(sorted(samples, key=lambda sample: isinstance(sample, Patch)))


class _FolderReader(_Reader):
    """Reads a folder of annotated fields, of class folders of patches, or of plain tissue."""

    def __init__(self, folder: Folder, mpp: float | None, decode: bool) -> None:
        super().__init__(folder, mpp, decode)
        files = find_files(root := self.root)
        for path in files:
            if is_settings_file(path) and path.parent != root:
                raise UsageError(
                    f"{root}: holds a data set with settings of its own, {path.parent}."
                    " Name each such folder by itself."
                )
        self.folder = AnnotatedFolder(root, files, self.settings)
        if not self.folder.images:
            raise MitorayError(f"{root}: holds no image or slide. Check the path.")

    def holds_plain_tissue(self) -> bool:
        """Tells whether it has only images, none of them a patch, and no file that could mark."""
        folder = self.folder
        others = set(folder.files) - set(folder.images)
        if self.settings.format or self._holds_patches() or not all(map(is_settings_file, others)):
            return False

        def is_large(path: Path) -> bool:
            with open_raster(path, self.mpp) as raster:
                return max(raster.size_px) * raster.mpp >= LEAST_TISSUE_UM

        return all(map(is_large, folder.images))

    def read_tissue(self) -> Iterator[Sample]:
        log.info(f"{self.root}: has no annotations, so it serves as unlabelled tissue.")
        return self._read_images(Tissue, {i: Marked(i, [], [], []) for i in self.folder.images})

    def read_labelled(self) -> Iterator[Sample]:
        images = self.folder.images
        self._tell_splits()
        if self._holds_patches():
            cells = ((Mark(0, 0, list_groups(i, self.root)[0]), i.parent) for i in images)
            Labeller({}, self.settings, self.vocabulary).check_labels(cells)
            return self._read_images(Patch, dict.fromkeys(images))
        found = list(self.folder.annotations().items())
        placed = dict(map_in_threads(self._place, found))
        check_units(list(placed.values()))
        return self._read_images(Field, Labeller(placed, self.settings, self.vocabulary).settle())

    def _tell_splits(self) -> None:
        folders = {name for i in self.folder.images for name in subfolders(i, self.root)}
        if len(splits := sorted(filter(is_split, folders))) > 1:
            log.warning(
                f"{self.root}: the folders {', '.join(splits)} are no cases, and are read as one"
                " set. To keep one for the test, give each by itself. If a patient has several"
                " images, set 'case' in dataset.yaml."
            )

    def _place(self, pair: tuple[Path, Annotation]) -> tuple[Path, Annotation]:
        image, annotation = pair
        with open_raster(image, self.mpp) as raster:
            return image, place_marks(annotation, raster, image, self.settings.unit)

    def _read_images(
        self, kind: type[Sample], marks: Mapping[Path, Marked | None]
    ) -> Iterator[Sample]:
        images = list(marks)
        read = map_in_threads(lambda path: list(self._read(kind, path, marks[path])), images)
        return chain.from_iterable(show_progress("Checking images", len(images), read))

    def _holds_patches(self) -> bool:
        folders = [list_groups(image, self.root) for image in self.folder.images]
        if self.folder.has_own_files or not all(folders):
            return False
        return any(self.vocabulary.knows(parts[0]) for parts in folders)

    def _read(self, kind: type[Sample], path: Path, marked: Marked | None) -> Iterator[Sample]:
        folders = list_groups(path, self.root)
        with open_raster(path, self.mpp) as raster:
            for note in raster.pyramid.notes:
                log.warning(f"{path}: {note}")
            if marked:
                complete = kind is Tissue or bool(self.settings.complete)
                parts = split_into_fields(marked, raster, path, complete)
            else:
                check_patch_size(raster.bounds_um[1], path)
                x, y = (side / 2 for side in raster.size_px)
                parts = iter([MarkedPart([Mark(x, y, folders.pop(0))])])
            yield from (self._make_sample(kind, path, raster, part, folders) for part in parts)


def read_folders(
    data: Paths, mpp: float | None, decode: bool = True, for_training: bool = False
) -> Dataset:
    """Reads folders that have no settings but their own."""
    return read_dataset([Folder(path=path) for path in as_paths(data)], mpp, decode, for_training)
