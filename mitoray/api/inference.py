"""`detect` and `classify` over files and folders. One bad file does not stop the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from mitoray.api.inspection import Paths, as_paths
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.progress import bar, notice
from mitoray.data.folders import nearest_mpp
from mitoray.data.images import check_mpp, find_files, is_image
from mitoray.pipeline.outputs import write_detections
from mitoray.pipeline.pipeline import load
from mitoray.pipeline.results import Classification, Detections

Result = TypeVar("Result")


@dataclass
class Batch(Generic[Result]):
    """A result for each input that worked, and the error of each that did not."""

    results: dict[Path, Result] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)


def detect(
    model: str | Path, images: Paths, *, out: str | Path, mpp: float | None = None
) -> Batch[Detections]:
    """Writes NAME.csv, NAME.geojson and NAME.json into `out` for each image."""
    if Path(out).is_file():
        raise UsageError(f"{out}: is a file. Give --out a folder.")
    inputs, pipeline = _inputs(images, mpp), load(model)
    pipeline.require_segmenter()

    def run(path: Path, resolution: float | None) -> Detections:
        result = pipeline.detect(path, resolution)
        write_detections(result, path, Path(out))
        return result

    return _each(inputs, run, "Detecting")


def classify(
    model: str | Path, patches: Paths, *, mpp: float | None = None
) -> Batch[Classification]:
    """Judges the cell in the middle of each patch."""
    inputs = _inputs(patches, mpp)
    return _each(inputs, load(model).classify, "Classifying")


def _inputs(given: Paths, mpp: float | None) -> dict[Path, float | None]:
    """Each image with its resolution: `mpp`, or that of the data folder it lies in."""
    stated = cache(nearest_mpp)
    inputs: dict[Path, float | None] = {}
    for path in as_paths(given):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
        files = list(filter(is_image, find_files(path))) if path.is_dir() else [path]
        if not files:
            raise UsageError(f"{path}: holds no PNG, JPEG, BMP or TIFF image. Check the path.")
        inputs |= {file: stated(file.parent) if mpp is None else mpp for file in files}
    if len(set(inputs.values())) == 1:  # one wrong flag is one error, not one for each image
        check_mpp(next(iter(inputs.values())), next(iter(inputs)))
    return inputs


def _each(
    inputs: dict[Path, float | None], run: Callable[[Path, float | None], Result], label: str
) -> Batch[Result]:
    batch: Batch[Result] = Batch()
    for path, mpp in bar(label, items=inputs.items()):
        try:
            batch.results[path] = run(path, mpp)
        except MitorayError as error:
            batch.failures[path] = str(error)
            notice(f"Error: {error}")
    return batch
