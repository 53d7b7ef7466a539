"""What `detect` and `classify` share: their inputs, and going on past a bad one."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.progress import notice
from mitoray.common.storage import Paths, as_paths, is_remote
from mitoray.data.folders import nearest_mpp
from mitoray.data.listing import find_files, sort_images
from mitoray.data.reading import open_raster
from mitoray.data.resolution import check_mpp

Result = TypeVar("Result")
LARGE_BYTES = 2**24
"""A larger file is taken for a slide: it is worth a worker, and all of that worker's cores."""


@dataclass
class Batch(Generic[Result]):
    """A result for each input that worked, and the error of each that did not."""

    results: dict[Path, Result] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)

    def fail(self, path: Path, error: MitorayError) -> None:
        self.failures[path] = str(error)
        notice(f"Error: {error}")


def list_inputs(given: Paths, mpp: float | None) -> dict[Path, float | None]:
    """Each image with its resolution: `mpp`, that of its data folder, or None for its own."""
    stated = cache(nearest_mpp)
    inputs: dict[Path, float | None] = {}
    for path in as_paths(given):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
        files = sort_images(find_files(path), path)[0] if path.is_dir() else [path]
        if not files:
            raise UsageError(f"{path}: holds no image or slide. Check the path.")
        inputs |= {file: stated(file.parent) if mpp is None else mpp for file in files}
    _check_resolution(inputs)
    return inputs


def _check_resolution(inputs: dict[Path, float | None]) -> None:
    """One wrong or missing flag is one error, not one for each image."""
    first, mpp = next(iter(inputs.items()))
    if len(set(inputs.values())) > 1:
        return
    if mpp is not None:
        check_mpp(mpp, first)
        return
    unknown = []
    for path in inputs:
        if is_remote(path) and path.stat().st_size > LARGE_BYTES:  # it would be fetched twice
            return
        try:
            with open_raster(path, None):
                return
        except UsageError as error:
            unknown.append(error)
        except MitorayError:
            continue
    if unknown:
        raise unknown[0]
