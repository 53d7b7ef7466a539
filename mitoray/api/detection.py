"""`detect`, over files and folders. It resumes, and one bad file does not stop the rest."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mitoray.api.batches import LARGE_BYTES, Batch, list_inputs
from mitoray.cluster.jobs import lasting
from mitoray.cluster.workers import Workers
from mitoray.common.errors import MitorayError, UsageError
from mitoray.common.files import digest_of, fingerprint_of, key_of
from mitoray.common.progress import notice
from mitoray.common.storage import Paths, reachable
from mitoray.data.listing import SLIDE_SUFFIXES, find_files
from mitoray.data.reading import open_raster
from mitoray.pipeline.bundle import open_bundle
from mitoray.pipeline.hotspot import WINDOW_MM2
from mitoray.pipeline.outputs import Results
from mitoray.pipeline.overview import draw_overview
from mitoray.pipeline.pipeline import Pipeline, check_window
from mitoray.pipeline.results import Detections


@dataclass(frozen=True)
class _Task:
    path: Path
    mpp: float | None
    roi: Path | None


@dataclass
class _Job:
    """A fault in a file is returned, not raised."""

    pipeline: Pipeline
    hotspot_mm2: float

    def __call__(self, task: _Task) -> tuple[Detections, bytes | None] | MitorayError:
        try:
            with open_raster(task.path, task.mpp) as raster:
                survey = self.pipeline.search(raster, task.roi, task.path.name)
                result = self.pipeline.detections(survey, self.hotspot_mm2)
                if not (raster.pyramid.is_slide or result.hotspot):
                    return result, None
                return result, draw_overview(raster, survey.chart, result, task.path.name)
        except MitorayError as error:
            return error


def detect(
    model: str | Path,
    images: Paths,
    *,
    out: str | Path,
    mpp: float | None = None,
    roi: str | Path | None = None,
    hotspot_mm2: float = WINDOW_MM2,
    address: str | None = None,
) -> Batch[Detections]:
    """Writes each image's files into `out`, and a row of summary.csv."""
    results = Results(lasting(reachable(out)))
    if results.folder.is_file():
        raise UsageError(f"{out}: is a file. Give --out a folder.")
    check_window(hotspot_mm2)
    inputs = list_inputs(images, mpp)
    rois = _regions(roi, list(inputs))
    pipeline = Pipeline(open_bundle(model))
    pipeline.require_segmenter()
    batch, keys, groups = Batch[Detections](), {}, defaultdict(list)

    def fail(path: Path, error: MitorayError) -> None:
        batch.fail(path, error)
        results.fail(path, str(error))

    for path, own_mpp in inputs.items():
        task = _Task(path, own_mpp, rois.get(path))
        try:
            stat = path.stat()
            content = fingerprint_of(path), stat.st_mtime if stat.st_size > 2**23 else None
        except OSError as error:
            fail(path, MitorayError(f"{path}: cannot be read ({error}). Check its permissions."))
            continue
        asked = task.mpp, task.roi and digest_of(task.roi), hotspot_mm2
        keys[path] = key_of(content, asked, pipeline.model_id)
        if done := results.finished(path, keys[path]):
            batch.results[path] = done
        else:
            groups[stat.st_size > LARGE_BYTES or path.suffix.lower() in SLIDE_SUFFIXES].append(task)
    if batch.results:
        notice(f"Kept the finished results of {len(batch.results)} of {len(inputs)} images.")
    try:
        with Workers(address, all_gpus=len(groups[True]) > 1) as workers:
            if tasks := groups[False] + groups[True]:
                workers.check([task.path for task in tasks] + list(rois.values()))
                bundle = pipeline.bundle
                pipeline = Pipeline(bundle.in_memory()) if workers.on_ray else pipeline.opened()
            for large, group in sorted(groups.items()):
                sent = list(map(_absolute, group)) if workers.on_ray else group
                job, worth = _Job(pipeline, hotspot_mm2), 1 if large else 16
                answers = workers.map("Detecting", job, sent, worth)
                for task, answer in zip(group, answers, strict=True):
                    if isinstance(answer, MitorayError):
                        fail(task.path, answer)
                    else:
                        results.write(task.path, keys[task.path], *answer)
                        batch.results[task.path] = answer[0]
    except BaseException:
        with suppress(MitorayError):  # the first fault is the one to tell
            results.summarise()
        raise
    results.summarise()
    batch.results = {path: batch.results[path] for path in inputs if path in batch.results}
    _tell_notes(batch)
    return batch


def _absolute(task: _Task) -> _Task:
    return replace(task, path=task.path.absolute(), roi=task.roi and task.roi.absolute())


def _regions(roi: str | Path | None, images: list[Path]) -> dict[Path, Path]:
    """One file for one image, or a folder with a file of each image's name."""
    if roi is None:
        return {}
    from mitoray.data.roi import ROI_SUFFIXES

    place = reachable(roi)
    if place.is_file() and len(images) == 1:
        return {images[0]: place}
    if not place.is_dir():
        cause = f"is one region, for {len(images)} images" if place.exists() else "is not there"
        raise UsageError(f"{roi}: {cause}. Give a file for one image, or a folder of NAME.geojson.")
    named, stems = defaultdict(list), Counter(image.stem.casefold() for image in images)
    for file in find_files(place):
        if file.suffix.lower() in ROI_SUFFIXES:
            named[file.stem.casefold()].append(file)
    regions = {}
    for image in images:
        own = named[image.stem.casefold()] + named[image.name.casefold()]
        if stems[image.stem.casefold()] > 1:
            own = [file for file in own if file.parent.name == image.parent.name]
        if len(own) != 1:
            raise UsageError(
                f"{roi}: holds {len(own)} regions for {image}. Give it one, {image.stem}.geojson;"
                " for images of one name, in subfolders named as theirs."
            )
        regions[image] = own[0]
    return regions


def _tell_notes(batch: Batch[Detections]) -> None:
    noted = defaultdict(list)
    for path, result in batch.results.items():
        for note in result.notes:
            noted[note].append(path)
    for note, (first, *others) in noted.items():
        notice(f"Note: {first}{f' and {len(others)} more' if others else ''}: {note}")
