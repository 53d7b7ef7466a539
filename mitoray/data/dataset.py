"""Reads data folders, and finds every fault in them before any training starts."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.progress import bar, notice
from mitoray.common.storage import reachable
from mitoray.common.threads import in_threads
from mitoray.data.annotations import AnnotatedFolder
from mitoray.data.fields import Field, annotated_fields, settled_labels
from mitoray.data.folders import Folder, is_settings_file
from mitoray.data.formats.marks import Annotation, Mark
from mitoray.data.images import check_patch_size
from mitoray.data.labels import Vocabulary, meaning
from mitoray.data.listing import find_files, subfolders
from mitoray.data.reading import open_raster
from mitoray.data.records import Dataset, Sample, content_key, own_case
from mitoray.data.resolution import FolderMpp, check_mpp


def read_dataset(
    folders: Sequence[Folder], mpp: float | None = None, decode: bool = True
) -> Dataset:
    """`mpp` overrules every folder's own. Without `decode`, damaged pixels show only later."""
    if not folders:
        raise UsageError("No data was given. Name a folder, or list 'data' in the configuration.")
    check_shared_mpp(folders, mpp)
    readers = [_FolderReader(folder, mpp, decode) for folder in folders]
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
        self.settings = settings = folder.resolved()
        self.folder = AnnotatedFolder(root, files, settings.format)
        if not self.folder.images:
            raise MitorayError(f"{root}: holds no image or slide. Check the path.")
        self.mpp = folder.mpp if mpp is None else mpp
        if self.mpp is None and settings.mpp is not None:
            self.mpp = FolderMpp(settings.mpp)
        if self.mpp is not None:
            check_mpp(self.mpp, root)
        self.decode = decode
        self.vocabulary = Vocabulary(settings.positive, settings.negative)
        if self.vocabulary.contradictions:
            raise UsageError(
                f"{root}: '{self.vocabulary.contradictions[0]}' is both positive and negative."
                " Set both lists, with each label in one of them."
            )
        self.positive = meaning(self.vocabulary.positive)

    def samples(self) -> Iterator[Sample]:
        images, annotations = self.folder.images, {}
        if self._holds_patches():
            labels: dict[str | None, Path] = {subfolders(i, self.root)[0]: i.parent for i in images}
        else:
            found = self.folder.annotations().items()
            annotations = {image: settled_labels(one, self.vocabulary) for image, one in found}
            labels = {mark.label: a.source for a in annotations.values() for mark in a.marks}
            images = list(annotations)
        for label, source in labels.items():
            if not self.vocabulary.knows(label):
                listed = ", ".join(sorted(f"'{label}'" for label in labels if label is not None))
                raise MitorayError(
                    f"{source}: the label '{label}' is unknown (found: {listed}). Class those cells"
                    " as mitosis or look-alike, or list it as positive or negative in dataset.yaml."
                )
        read = in_threads(lambda path: list(self._samples(path, annotations.get(path))), images)
        yield from chain.from_iterable(bar("Checking images", len(images), read))

    def _holds_patches(self) -> bool:
        folders = [subfolders(image, self.root) for image in self.folder.images]
        if self.folder.has_own_files or not all(folders):
            return False
        return any(self.vocabulary.knows(parts[0]) for parts in folders)

    def _samples(self, path: Path, annotation: Annotation | None) -> Iterator[Sample]:
        folders = subfolders(path, self.root)
        with open_raster(path, self.mpp) as raster:
            if annotation:
                complete = bool(self.settings.complete)
                fields = annotated_fields(annotation, raster, path, self.vocabulary, complete)
            else:
                check_patch_size(raster.bounds_um[1], path)
                x, y = (side / 2 for side in raster.size_px)
                fields = iter([Field([Mark(x, y, folders.pop(0))])])
            for field in fields:
                left, top, right, bottom = field.region.box_px if field.region else raster.bounds_px
                if self.decode:
                    raster.cut((left, top, right, bottom))
                digest = content_key(path, field.region)
                yield Sample(
                    path=path,
                    digest=digest,
                    case=self._case(path, folders, digest),
                    mpp=raster.mpp,
                    size_px=(right - left, bottom - top),
                    is_patch=annotation is None,
                    region=field.region,
                    **field.places_um(raster.mpp, self.vocabulary),
                )

    def _case(self, path: Path, folders: list[str], digest: str) -> str:
        if self.settings.case is None:
            return folders[0] if folders else own_case(path, digest)
        found = re.search(self.settings.case, path.name)
        case = found and found.group(1 if found.re.groups else 0)
        if not case:
            raise MitorayError(
                f"{path}: its name does not fit the case pattern '{self.settings.case}'."
                " Correct 'case' in dataset.yaml, or rename the file."
            )
        return case
