"""`detect` and `classify` over files and folders. One bad file does not stop the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from mitoray.api.inspection import Paths, as_paths
from mitoray.cluster.jobs import lasting
from mitoray.cluster.workers import Workers
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.progress import notice
from mitoray.common.storage import reachable
from mitoray.data.folders import nearest_mpp
from mitoray.data.images import check_mpp, find_files, is_image
from mitoray.pipeline.bundle import open_bundle
from mitoray.pipeline.outputs import write_detections
from mitoray.pipeline.pipeline import Pipeline, load
from mitoray.pipeline.results import Classification, Detections

Result = TypeVar("Result")


@dataclass
class Batch(Generic[Result]):
    """A result for each input that worked, and the error of each that did not."""

    results: dict[Path, Result] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)


@dataclass
class _Job:
    """One of the pipeline's verbs on one file. A fault in the file is returned, not raised."""

    pipeline: Pipeline
    verb: Callable[[Pipeline, Path, float | None], Any]

    def __call__(self, task: tuple[Path, float | None]) -> Any:
        try:
            return self.verb(self.pipeline, *task)
        except MitorayError as error:
            return error


def detect(
    model: str | Path,
    images: Paths,
    *,
    out: str | Path,
    mpp: float | None = None,
    address: str | None = None,
) -> Batch[Detections]:
    """Writes NAME.csv, NAME.geojson and NAME.json into `out` for each image."""
    folder = lasting(reachable(out))
    if folder.is_file():
        raise UsageError(f"{out}: is a file. Give --out a folder.")
    inputs = _inputs(images, mpp)
    pipeline = Pipeline(open_bundle(model).in_memory()) if address else load(model)
    pipeline.require_segmenter()
    write = partial(write_detections, out=folder)
    return _each("Detecting", _Job(pipeline, Pipeline.detect), inputs, address, write)


def classify(
    model: str | Path, patches: Paths, *, mpp: float | None = None
) -> Batch[Classification]:
    """Judges the cell in the middle of each patch."""
    inputs = _inputs(patches, mpp)
    return _each("Classifying", _Job(load(model), Pipeline.classify), inputs)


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
    label: str,
    job: _Job,
    inputs: dict[Path, float | None],
    address: str | None = None,
    write: Callable[[Any, Path], None] | None = None,
) -> Batch[Any]:
    batch: Batch[Any] = Batch()
    tasks = [(path.absolute() if address else path, mpp) for path, mpp in inputs.items()]
    with Workers(address, all_gpus=False) as workers:
        workers.check(list(inputs))
        for path, result in zip(inputs, workers.map(label, job, tasks), strict=True):
            if isinstance(result, MitorayError):
                batch.failures[path] = str(result)
                notice(f"Error: {result}")
                continue
            if write:
                write(result, path)
            batch.results[path] = result
    return batch
