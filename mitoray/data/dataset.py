"""Reads data folders, and finds every fault in them before any training starts."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mitoray.common.device import cpu_count
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.files import digest_of
from mitoray.common.progress import bar, notice
from mitoray.common.storage import reachable
from mitoray.data.annotations import find_annotations, identity, is_annotation, subfolders
from mitoray.data.folders import Folder, is_settings_file
from mitoray.data.images import (
    check_mpp,
    check_patch_size,
    find_files,
    is_image,
    is_rotated,
    read_image,
)
from mitoray.data.labels import Vocabulary, meaning
from mitoray.data.records import Annotation, Dataset, Mark, Sample, own_case
from mitoray.geometry.points import as_points

SIZE_SLACK_PX = 2  # converters state sizes that are a pixel off


def read_dataset(folders: Sequence[Folder], mpp: float | None = None) -> Dataset:
    """`mpp` overrules every folder's own."""
    if not folders:
        raise UsageError("No data was given. Name a folder, or list 'data' in the configuration.")
    check_shared_mpp(folders, mpp)
    readers = [_FolderReader(folder, mpp) for folder in folders]
    # A folder whose positive labels the caller lists is settled; the others must agree.
    unsettled = [r for f, r in zip(folders, readers, strict=True) if f.positive is None]
    first = (unsettled or readers)[0]
    for reader in unsettled:
        if reader.positive != first.positive:
            raise UsageError(
                f"{reader.root}: its positive labels ({', '.join(reader.positive)}) differ from"
                f" those of {first.root} ({', '.join(first.positive)}). List the folders under"
                " 'data' in a --config file, with 'positive' and 'negative' where they differ."
            )
    samples = _without_copies([sample for reader in readers for sample in reader.samples()])
    return Dataset(tuple(samples), first.positive)


def check_shared_mpp(folders: Sequence[Folder], mpp: float | None) -> None:
    """One --mpp cannot correct folders that state different resolutions, or only some of them."""
    stated = {f.path: f.resolved().mpp for f in folders if reachable(f.path).is_dir()}
    for path, own in stated.items():
        if mpp and own not in (None, mpp) and len(set(stated.values())) > 1:
            raise UsageError(
                f"{path}: states {own} µm per pixel, but --mpp {mpp} would apply to every folder."
                " Leave --mpp out, and write 'mpp' in each folder's dataset.yaml."
            )


def _without_copies(samples: list[Sample]) -> list[Sample]:
    """A copy of an image would otherwise count twice, or sit on both sides of a split."""
    unique: dict[str, Sample] = {}
    for sample in samples:
        first = unique.setdefault(sample.digest, sample)
        if first.key != sample.key:
            raise MitorayError(
                f"{sample.path}: is a copy of {first.path} with other labels. Remove one of them."
            )
    if len(unique) < len(samples):
        notice(f"Left out {len(samples) - len(unique)} exact copies of other images.")
    return list(unique.values())


class _FolderReader:
    def __init__(self, folder: Folder, mpp: float | None) -> None:
        self.root = root = folder.path
        if not root.is_dir():
            raise UsageError(f"{root}: is not a folder. Name the folder that holds the images.")
        self.files = find_files(root)
        for path in self.files:
            if is_settings_file(path) and path.parent != root:
                raise UsageError(
                    f"{root}: holds a data set with settings of its own, {path.parent}."
                    " Name each such folder by itself."
                )
        self.images = list(filter(is_image, self.files))
        if not self.images:
            raise MitorayError(f"{root}: holds no PNG, JPEG, BMP or TIFF image. Check the path.")
        settings = folder.resolved()
        self.mpp = check_mpp(settings.mpp if mpp is None else mpp, root)
        self.case_pattern = settings.case
        self.vocabulary = Vocabulary(settings.positive, settings.negative)
        if self.vocabulary.contradictions:
            raise UsageError(
                f"{root}: '{self.vocabulary.contradictions[0]}' is both positive and negative."
                " Set both lists, with each label in one of them."
            )
        self.positive = meaning(self.vocabulary.positive)

    def samples(self) -> Iterator[Sample]:
        annotations = {} if self._holds_patches() else find_annotations(self.root, self.files)
        if annotations:
            labels = {mark.label: a.source for a in annotations.values() for mark in a.marks}
        else:
            labels = {subfolders(image, self.root)[0]: image.parent for image in self.images}
        for label, source in labels.items():
            if not self.vocabulary.knows(label):
                found = ", ".join(sorted(f"'{label}'" for label in labels if label is not None))
                raise MitorayError(
                    f"{source}: the label '{label}' is unknown (found: {found})."
                    " List it under positive or negative in dataset.yaml."
                )
        pool = ThreadPoolExecutor(cpu_count())
        try:
            read = pool.map(lambda path: self._sample(path, annotations.get(path)), self.images)
            yield from bar("Checking images", len(self.images), read)
        finally:
            pool.shutdown(cancel_futures=True)

    def _holds_patches(self) -> bool:
        annotated = {identity(path, self.root) for path in filter(is_annotation, self.files)}
        if any(identity(image, self.root) in annotated for image in self.images):
            return False
        folders = [subfolders(image, self.root) for image in self.images]
        return all(folders) and any(self.vocabulary.knows(parts[0]) for parts in folders)

    def _sample(self, path: Path, annotation: Annotation | None) -> Sample:
        image = read_image(path, self.mpp)
        height, width = image.pixels.shape[:2]
        folders = subfolders(path, self.root)
        if annotation:
            _check_fit(annotation, path, (width, height))
            marks = tuple(dict.fromkeys(annotation.marks))
        else:
            check_patch_size(image.size_um, path)
            marks = (Mark(width / 2, height / 2, folders.pop(0)),)
        points_um = as_points([(mark.x_px, mark.y_px) for mark in marks]) * self.mpp
        positive = np.array([self.vocabulary.is_positive(mark.label) for mark in marks], bool)
        digest = digest_of(path)
        return Sample(
            path=path,
            digest=digest,
            case=self._case(path, folders, digest),
            mpp=self.mpp,
            size_px=(width, height),
            mitoses_um=points_um[positive],
            lookalikes_um=points_um[~positive],
            is_patch=annotation is None,
        )

    def _case(self, path: Path, folders: list[str], digest: str) -> str:
        if self.case_pattern is None:
            return folders[0] if folders else own_case(path, digest)
        found = re.search(self.case_pattern, path.name)
        case = found and found.group(1 if found.re.groups else 0)
        if not case:
            raise MitorayError(
                f"{path}: its name does not fit the case pattern '{self.case_pattern}'."
                " Correct 'case' in dataset.yaml, or rename the file."
            )
        return case


def _check_fit(annotation: Annotation, image: Path, size_px: tuple[int, int]) -> None:
    width, height = size_px
    if annotation.marks and is_rotated(image):
        raise MitorayError(
            f"{image}: has an EXIF rotation, which some annotation tools apply and others ignore."
            " Save it without one, the way round that it was annotated."
        )
    if np.abs(np.subtract(annotation.size_px or size_px, size_px)).max() > SIZE_SLACK_PX:
        raise MitorayError(
            f"{annotation.source}: was drawn on an image of {annotation.size_px} px, but"
            f" {image.name} has {size_px}. Use the image that was annotated."
        )
    for mark in annotation.marks:
        if not (0 <= mark.x_px <= width and 0 <= mark.y_px <= height):
            raise MitorayError(
                f"{annotation.source}: the point ({mark.x_px:g}, {mark.y_px:g}) lies outside"
                f" {image.name} ({width} x {height} px). Give x and y in that image's pixels."
            )
