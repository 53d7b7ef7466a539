"""The slides that the service may read. A request names one by its id, never by a path."""

import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mitoray.errors import MitorayError, NotFoundError, UsageError
from mitoray.inference.pipeline import settle_mpp
from mitoray.io.file_kinds import IMAGE_SUFFIXES
from mitoray.io.folders import find_files, list_groups, sort_images
from mitoray.io.scans import is_named_as_label
from mitoray.storage import as_path, compute_key, fingerprint_file, is_remote

UPLOADS = "uploads"
FRESH_S = 2


@dataclass(frozen=True)
class Slide:
    """A file in `root`, which is the folder of slides or that of uploads."""

    id: str
    name: str
    file: Path
    root: Path
    is_upload: bool

    @property
    def path(self) -> Path:
        """The file, once it is known to lie within its folder now."""
        if not self.file.resolve().is_relative_to(self.root):
            raise MitorayError(
                f"{self.name}: is a link to outside the folder. Put the file itself there."
            )
        if not self.file.exists():
            raise NotFoundError(f"{self.name}: is no longer there. Put it back.")
        return self.file

    @property
    def version(self) -> tuple[Path, int, int]:
        stat = self.path.stat()
        return self.file, stat.st_size, stat.st_mtime_ns

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.version)

    def settle_mpp(self, given: float | None) -> float | None:
        """Returns the resolution that `detect` would take. No dataset.yaml describes an upload."""
        return given if self.is_upload else settle_mpp(self.path, given)

    @property
    def case(self) -> str:
        """Its subfolder, as in any data folder, or else the slide itself."""
        return next(iter(list_groups(self.file, self.root)), self.file.stem)


@lru_cache(4096)
def _fingerprint(version: tuple[Path, int, int]) -> str:
    return fingerprint_file(version[0])


class Library:
    def __init__(self, slides: Path, out: Path) -> None:
        self.slides, self.out, self.uploads = slides, out, out / UPLOADS
        self._known: dict[str, Slide] = {}
        self._listed_at = -float(FRESH_S)

    def list_slides(self, afresh: bool = False) -> list[Slide]:
        if afresh or time.monotonic() - self._listed_at > FRESH_S:
            found = self._list_folder(self.slides, "")
            found += self._list_folder(self.uploads, f"{UPLOADS}/") if self.uploads.exists() else []
            self._known, self._listed_at = {own.id: own for own in found}, time.monotonic()
        return list(self._known.values())

    def recall(self, slide_id: str) -> Slide | None:
        """Returns a slide of the last list, without a look at the disk."""
        return self._known.get(slide_id)

    def identify(self, path: Path) -> str | None:
        """Returns the id of a new file, unless it is a further level of a slide that has one."""
        return next((own.id for own in self.list_slides(afresh=True) if own.file == path), None)

    def find(self, slide_id: str) -> Slide:
        if slide_id not in self._known:
            self.list_slides(afresh=True)
        if slide := self._known.get(slide_id):
            return slide
        raise NotFoundError("There is no slide with this id. Take one from /v1/slides.")

    def _list_folder(self, root: Path, prefix: str) -> list[Slide]:
        files = find_files(root, within=True)
        if root == self.slides:
            files = [path for path in files if not path.is_relative_to(self.out)]
        slides = []
        for path in sort_images(files, root)[0]:
            if not (path.suffix.lower() in IMAGE_SUFFIXES and is_named_as_label(path.stem)):
                below = path.relative_to(root).as_posix()
                name = (prefix + below).encode(errors="replace").decode()
                slides.append(
                    Slide(compute_key(prefix, below), name, path, root, root == self.uploads)
                )
        return slides


def check_folders(slides: str | Path | None, out: str | Path | None) -> tuple[Path, Path] | None:
    """Returns the folders of slides and of results, or None if the service is to have neither."""
    if slides is None and out is None:
        return None
    if slides is None or out is None:
        raise UsageError("--slides and --out go together. Give both folders.")
    folder, results = as_path(slides), as_path(out)
    if is_remote(folder) or is_remote(results):
        raise UsageError("--slides and --out must be on a disk. Mount that storage, or copy it.")
    if not folder.is_dir():
        raise UsageError(f"{slides}: is not a folder. Give --slides the one that holds the slides.")
    if results.is_file() or folder.resolve().is_relative_to(results.resolve()):
        raise UsageError(f"{out}: is a file, or holds the slides. Give --out a folder of its own.")
    return folder.resolve(), results.resolve()
