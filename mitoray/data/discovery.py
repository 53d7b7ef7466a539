"""Reads data folders into samples, and finds every fault in them before any training starts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import shapely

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
from mitoray.geometry import as_points
from mitoray.io.annotations import AnnotatedFolder
from mitoray.io.folders import Folder, find_files, is_settings_file, subfolders
from mitoray.io.images import MAX_PATCH_UM, FolderMpp, Raster, check_mpp, check_patch_size
from mitoray.io.marks import (
    DEFAULT_POSITIVE,
    Annotation,
    Mark,
    Vocabulary,
    canonicalise_labels,
    is_left_out,
)
from mitoray.io.reading import FIELD, open_raster
from mitoray.io.regions import Region, cut_regions, list_polygons
from mitoray.progress import log, show_progress
from mitoray.storage import Paths, as_paths, reach_path

SIZE_SLACK_PX = 2  # converters state sizes that are a pixel off
UNCLASSIFIED = "unclassified"
LEAST_TISSUE_UM = 100
"""A smaller image without marks is more likely a patch whose class was not understood."""


@dataclass(frozen=True)
class _MarkedPart:
    """An image, or a region of it, with its marks in its own pixels."""

    marks: list[Mark]
    region: Region | None = None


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


def settle_labels(annotation: Annotation, vocabulary: Vocabulary) -> Annotation:
    """Labels unlabelled marks as unclassified if other cells have labels. Else they are mitoses."""
    labels = {mark.label for mark in annotation.marks if not vocabulary.is_region(mark.label)}
    if None not in labels or len(labels) == 1:
        return annotation
    marks = (replace(mark, label=mark.label or UNCLASSIFIED) for mark in annotation.marks)
    return replace(annotation, marks=tuple(marks))


def split_into_fields(
    annotation: Annotation, raster: Raster, image: Path, vocabulary: Vocabulary, complete: bool
) -> Iterator[_MarkedPart]:
    """Yields the whole image, or each of its annotated regions."""
    annotation = annotation.in_pixels(raster.size_px, raster.bounds_px[:2])
    marks = list(dict.fromkeys(annotation.marks))
    drawn = [mark for mark in marks if vocabulary.is_region(mark.label)]
    areas = [mark.shape for mark in drawn if not is_left_out(mark.label)]
    holes = shapely.union_all([mark.shape for mark in drawn if is_left_out(mark.label)])
    cells = [
        _clamp_to_image(mark, raster) for mark in marks if not vocabulary.is_region(mark.label)
    ]
    _check_fit(annotation, cells, image, raster)
    is_field = FIELD.admits(raster) and not raster.pyramid.scanned_px
    if is_field and not drawn:
        yield _MarkedPart(cells)
        return
    if not (areas or complete or is_field):
        raise MitorayError(
            f"{annotation.source}: does not say which part of the slide {image.name} was annotated."
            " Outline each such part, with the class 'region'; or, if every mitosis on the slide"
            " is marked, write 'complete: true' in dataset.yaml."
        )
    whole = shapely.union_all(areas) if areas else shapely.box(*raster.bounds_px)
    regions = list(cut_regions(whole - holes if holes.area else whole, raster))
    if not regions:
        raise MitorayError(
            f"{annotation.source}: its regions cover no part of {image.name}."
            " Draw them on that image, as rectangles or polygons."
        )
    xs, ys = as_points([(cell.x_px, cell.y_px) for cell in cells]).T
    free = np.ones(len(cells), bool)
    for region in regions:
        inside = free & shapely.intersects_xy(region.shape, xs, ys)
        free &= ~inside
        offset = np.negative(region.box_px[:2])
        yield _MarkedPart(
            [cells[index].move(1, offset) for index in np.flatnonzero(inside)], region
        )
    if free.any():
        log.warning(f"{annotation.source}: left out {free.sum()} marks that lie in no region.")


def _clamp_to_image(mark: Mark, raster: Raster) -> Mark:
    """Moves the centre of a box that overhangs the edge, as two of MIDOG++'s do, into the image."""
    width, height = raster.size_px
    x, y = min(max(mark.x_px, 0), width), min(max(mark.y_px, 0), height)
    outside = (x, y) != (mark.x_px, mark.y_px)
    return (
        replace(mark, x_px=x, y_px=y)
        if outside and shapely.intersects_xy(mark.shape, x, y)
        else mark
    )


def _check_fit(annotation: Annotation, cells: list[Mark], image: Path, raster: Raster) -> None:
    width, height = size_px = raster.size_px
    if annotation.marks and raster.pyramid.rotated:
        raise MitorayError(
            f"{image}: has an EXIF rotation, which some annotation tools apply and others ignore."
            " Save it without one, the way round that it was annotated."
        )
    if np.abs(np.subtract(annotation.size_px or size_px, size_px)).max() > SIZE_SLACK_PX:
        raise MitorayError(
            f"{annotation.source}: was drawn on an image of {annotation.size_px} px, but"
            f" {image.name} has {size_px}. Use the image that was annotated."
        )
    for mark in cells:
        place = f"({mark.x_px:g}, {mark.y_px:g})"
        if not (0 <= mark.x_px <= width and 0 <= mark.y_px <= height):
            raise MitorayError(
                f"{annotation.source}: the point {place} lies outside {image.name}"
                f" ({width} x {height} px). Give x and y in that image's pixels."
            )
        left, top, right, bottom = mark.shape.bounds if mark.shape else (0, 0, 0, 0)
        if (side_um := max(right - left, bottom - top) * raster.mpp) > MAX_PATCH_UM:
            raise MitorayError(
                f"{annotation.source}: the shape at {place} is {side_um:.0f} µm wide, so is not one"
                " cell. If all the mitoses in it are marked, class it as 'region'; else delete it."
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
    readers = [_FolderReader(folder, mpp, decode) for folder in folders]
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
    """Drops copies of an image, which would count twice or sit on both sides of a split."""
    unique: dict[str, Sample] = {}
    for sample in samples:
        first = unique.setdefault(sample.digest, sample)
        if first.key != sample.key:
            raise MitorayError(
                f"{sample.path}: is a copy of {first.path} with other labels. Remove one of them."
            )
    if len(unique) < len(samples):
        log.warning(f"Left out {len(samples) - len(unique)} exact copies of other images.")
    return list(unique.values())


class _FolderReader:
    def __init__(self, folder: Folder, mpp: float | None, decode: bool) -> None:
        self.root = root = folder.path
        if not root.is_dir():
            raise UsageError(f"{root}: is not a folder. Name the folder that holds the images.")
        files = find_files(root)
        for path in files:
            if is_settings_file(path) and path.parent != root:
                raise UsageError(
                    f"{root}: holds a data set with settings of its own, {path.parent}."
                    " Name each such folder by itself."
                )
        self.settings = settings = folder.resolve_settings()
        self.folder = AnnotatedFolder(root, files, settings.format)
        if not self.folder.images:
            raise MitorayError(f"{root}: holds no image or slide. Check the path.")
        self.mpp = folder.mpp if mpp is None else mpp
        if self.mpp is None and settings.mpp is not None:
            self.mpp = FolderMpp(settings.mpp)
        if self.mpp is not None:
            check_mpp(self.mpp, root)
        self.decode = decode
        self.is_settled = folder.positive is not None
        self.vocabulary = Vocabulary(settings.positive, settings.negative)
        if self.vocabulary.contradictions:
            raise UsageError(
                f"{root}: '{self.vocabulary.contradictions[0]}' is both positive and negative."
                " Set both lists, with each label in one of them."
            )
        self.positive = canonicalise_labels(self.vocabulary.positive)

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
        return self._read_images(Tissue, {i: Annotation(i, ()) for i in self.folder.images})

    def read_labelled(self) -> Iterator[Sample]:
        images = self.folder.images
        annotations: Mapping[Path, Annotation | None] = dict.fromkeys(images)
        if holds_patches := self._holds_patches():
            labels: dict[str | None, Path] = {subfolders(i, self.root)[0]: i.parent for i in images}
        else:
            found = self.folder.annotations().items()
            annotations = own = {image: settle_labels(one, self.vocabulary) for image, one in found}
            labels = {mark.label: a.source for a in own.values() for mark in a.marks}
        for label, source in labels.items():
            if not self.vocabulary.knows(label):
                listed = ", ".join(sorted(f"'{label}'" for label in labels if label is not None))
                raise MitorayError(
                    f"{source}: the label '{label}' is unknown (found: {listed}). Class those cells"
                    " as mitosis or look-alike, or list it as positive or negative in dataset.yaml."
                )
        return self._read_images(Patch if holds_patches else Field, annotations)

    def _read_images(
        self, kind: type[Sample], annotations: Mapping[Path, Annotation | None]
    ) -> Iterator[Sample]:
        images = list(annotations)
        read = map_in_threads(lambda path: list(self._read(kind, path, annotations[path])), images)
        return chain.from_iterable(show_progress("Checking images", len(images), read))

    def _holds_patches(self) -> bool:
        folders = [subfolders(image, self.root) for image in self.folder.images]
        if self.folder.has_own_files or not all(folders):
            return False
        return any(self.vocabulary.knows(parts[0]) for parts in folders)

    def _read(
        self, kind: type[Sample], path: Path, annotation: Annotation | None
    ) -> Iterator[Sample]:
        folders = subfolders(path, self.root)
        with open_raster(path, self.mpp) as raster:
            if annotation:
                complete = kind is Tissue or bool(self.settings.complete)
                parts = split_into_fields(annotation, raster, path, self.vocabulary, complete)
            else:
                check_patch_size(raster.bounds_um[1], path)
                x, y = (side / 2 for side in raster.size_px)
                parts = iter([_MarkedPart([Mark(x, y, folders.pop(0))])])
            for part in parts:
                left, top, right, bottom = part.region.box_px if part.region else raster.bounds_px
                if self.decode:
                    raster.cut((left, top, right, bottom))
                digest = digest_image(path, part.region)
                yield kind(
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
            return folders[0] if folders else name_own_case(path, digest)
        found = re.search(self.settings.case, path.name)
        case = found and found.group(1 if found.re.groups else 0)
        if not case:
            raise MitorayError(
                f"{path}: its name does not fit the case pattern '{self.settings.case}'."
                " Correct 'case' in dataset.yaml, or rename the file."
            )
        return case


def read_folders(
    data: Paths, mpp: float | None, decode: bool = True, for_training: bool = False
) -> Dataset:
    """Reads folders that have no settings but their own."""
    return read_dataset([Folder(path=path) for path in as_paths(data)], mpp, decode, for_training)
