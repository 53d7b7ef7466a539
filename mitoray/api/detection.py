"""`detect` and `classify`, over files and folders. One bad file does not stop the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from mitoray.cluster.placement import require_lasting
from mitoray.cluster.workers import Workers
from mitoray.device import (
    announce_device,
    check_device_name,
    map_in_threads,
    split_chunks,
)
from mitoray.errors import MitorayError, ResolutionError, UsageError
from mitoray.inference.head_models import open_model
from mitoray.inference.pipeline import PATCHES_AT_ONCE, Pipeline, load, read_patch
from mitoray.inference.results import (
    WINDOW_MM2,
    Classification,
    Detections,
    check_threshold,
    check_window,
)
from mitoray.inference.results_folder import Receipt, Results
from mitoray.inference.searching import Search, Task, blame_for_deaths
from mitoray.io.file_kinds import SLIDE_SUFFIXES, is_zarr
from mitoray.io.folder_settings import find_nearest_mpp
from mitoray.io.folders import find_files, list_strangers, sort_images
from mitoray.io.images import check_mpp
from mitoray.io.reading import open_raster
from mitoray.progress import log, show_progress
from mitoray.storage import (
    Paths,
    as_paths,
    fingerprint_file,
    is_remote,
    reach_path,
    write_atomically,
)

LARGE_BYTES = 2**24
"""A larger file is taken for a slide: it is worth a worker, and all of that worker's cores."""


@dataclass
class Batch[Result]:
    """A result for each input that worked, and the error of each that did not."""

    results: dict[Path, Result] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)

    def fail(self, path: Path, error: MitorayError) -> None:
        self.failures[path] = str(error)
        log.error(f"Error: {error}")


def list_inputs(given: Paths, mpp: float | None) -> dict[Path, float | None]:
    """Returns each image with its resolution: `mpp`, its data folder's, or None for its own."""
    stated = cache(find_nearest_mpp)
    inputs: dict[Path, float | None] = {}
    for path in as_paths(given):
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
        files = _list_images(path) if path.is_dir() and not is_zarr(path) else [path]
        if not files:
            raise UsageError(f"{path}: holds no image or slide. Check the path.")
        inputs |= {file: stated(file.parent) if mpp is None else mpp for file in files}
    _check_resolution(inputs)
    return inputs


def _list_images(folder: Path) -> list[Path]:
    files = find_files(folder)
    images, masks = sort_images(files, folder)
    for kind, passed in ("that are no images", list_strangers(files)), ("as masks", list(masks)):
        if passed:
            names = ", ".join(path.name for path in passed[:5]) + ", ..." * (len(passed) > 5)
            log.warning(f"{folder}: passed over {len(passed)} files {kind}: {names}")
    return images


def _check_resolution(inputs: dict[Path, float | None]) -> None:
    """Refuses a wrong or missing --mpp once, and not once for each image."""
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
        except ResolutionError as error:
            unknown.append(error)
        except MitorayError:
            continue
    if unknown:
        raise unknown[0]


@dataclass(frozen=True)
class _Work:
    """An image that has no finished result. `key` covers all that its result will depend on."""

    task: Task
    receipt: Receipt
    key: str
    is_large: bool


def detect(
    model: str | Path,
    images: Paths,
    *,
    out: str | Path,
    mpp: float | None = None,
    roi: str | Path | None = None,
    roi_classes: Sequence[str] = (),
    hotspot_mm2: float = WINDOW_MM2,
    threshold: float | None = None,
    atypical: str | Path | None = None,
    address: str | None = None,
    device: str | None = None,
) -> Batch[Detections]:
    """Finds and counts mitoses in images and slides. Repeating it resumes.

    Args:
        model: "pretrained", a bundle or a run folder.
        images: Files, or folders of them.
        out: The folder for each image's files, and for summary.csv.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        roi: Outlines to keep to: a file for one image, or a folder with a file of each one's name.
        roi_classes: The classes of those outlines that count, if there are several.
        hotspot_mm2: The area of the hotspot.
        threshold: The probability from which a cell counts. By default, the model's own.
        atypical: A model of atypical patches, to take the place of that head.
        address: A Ray cluster to work on, as HOST:PORT or "auto".
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: No image can be searched as asked. One that fails alone is in `failures`.
    """
    folder = require_lasting(reach_path(out))
    if folder.is_file():
        raise UsageError(f"{out}: is a file. Give --out a folder.")
    check_window(hotspot_mm2)
    check_threshold(threshold)
    check_device_name(device)
    inputs = list_inputs(images, mpp)
    rois = _pair_regions(roi, list(inputs))
    pipeline = Pipeline(open_model(model, atypical))
    search = Search(pipeline, hotspot_mm2, threshold, roi_classes)
    pipeline.extractor.require_segmenter()
    results = Results(folder)
    batch = Batch[Detections]()
    tasks = [Task(path, own_mpp, rois.get(path)) for path, own_mpp in inputs.items()]
    try:
        if work := _find_unfinished(tasks, search, results, batch):
            several_slides = sum(item.is_large for item in work) > 1
            with Workers(address, device=device, all_gpus=several_slides) as workers:
                workers.check([item.task.path for item in work] + list(rois.values()))
                workers.take_turn()
                workers.announce_device()
                bundle = pipeline.bundle.in_memory() if workers.on_ray else pipeline.bundle
                job = replace(search, pipeline=Pipeline(bundle, workers.device))
                _search_all(workers, job, work, results, batch)
    except BaseException:
        with suppress(MitorayError):  # the first fault is the one to tell
            results.summarise()
        raise
    results.summarise()
    batch.results = {path: batch.results[path] for path in inputs if path in batch.results}
    _tell_notes(batch)
    return batch


def _find_unfinished(
    tasks: list[Task], search: Search, results: Results, batch: Batch[Detections]
) -> list[_Work]:
    """Returns the work to do. Finished results and unreadable files go straight into `batch`."""
    work = []
    for task in tasks:
        path = task.path
        try:
            stat = path.stat()
            fingerprint = fingerprint_file(path)
        except OSError as cause:
            error = MitorayError(f"{path}: cannot be read ({cause}). Check its permissions.")
            batch.fail(path, error)
            results.fail(results.receipts.find(path, None), str(error))
            continue
        key = search.compute_key(task, fingerprint)
        receipt = results.receipts.find(path, fingerprint)
        if done := results.find_finished(receipt, key):
            batch.results[path] = done
        else:
            is_large = stat.st_size > LARGE_BYTES or path.suffix.lower() in SLIDE_SUFFIXES
            work.append(_Work(task, receipt, key, is_large))
    if batch.results:
        log.info(f"Kept the finished results of {len(batch.results)} of {len(tasks)} images.")
    return work


def _search_all(
    workers: Workers, job: Search, work: list[_Work], results: Results, batch: Batch[Detections]
) -> None:
    """Searches small images many to a worker, and then slides one by one."""
    for is_large in False, True:
        group = [item for item in work if item.is_large == is_large]
        in_turn: Iterable[_Work] = group
        if is_large and not workers.on_ray:
            group.sort(key=lambda item: results.receipts.attempt_marker(item.receipt).exists())
            in_turn = _mark_attempts(group, results)
        tasks = [_absolute(item.task) if workers.on_ray else item.task for item in group]
        answers = workers.map("Detecting", job, tasks, 1 if is_large else 16, blame_for_deaths)
        for item, answer in zip(in_turn, answers, strict=True):
            if isinstance(answer, MitorayError):
                batch.fail(item.task.path, answer)
                results.fail(item.receipt, str(answer))
            else:
                results.write(item.receipt, item.key, answer)
                batch.results[item.task.path] = answer.result


def _mark_attempts(slides: list[_Work], results: Results) -> Iterator[_Work]:
    """Marks each slide while it is in hand, so that one that kills us comes last next time."""
    for slide in slides:
        marker = results.receipts.attempt_marker(slide.receipt)
        write_atomically(marker, "")
        yield slide
        marker.unlink(missing_ok=True)


def _absolute(task: Task) -> Task:
    return replace(task, path=task.path.absolute(), roi=task.roi and task.roi.absolute())


def _pair_regions(roi: str | Path | None, images: list[Path]) -> dict[Path, Path]:
    """Gives each image its region: the one file, or that of its name in a folder."""
    if roi is None:
        return {}
    from mitoray.io.formats.registry import find_reader, strip_gzip

    place = reach_path(roi)
    if place.is_file() and len(images) == 1:
        return {images[0]: place}
    if not place.is_dir():
        cause = f"is one region, for {len(images)} images" if place.exists() else "is not there"
        raise UsageError(f"{roi}: {cause}. Give a file for one image, or a folder of NAME.geojson.")
    named = defaultdict(list)
    stems = Counter(image.stem.casefold() for image in images)
    for file in find_files(place):
        if find_reader(file) and file.suffix.lower() not in (".csv", ".txt"):
            named[strip_gzip(file).stem.casefold()].append(file)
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
        log.warning(f"Note: {first}{f' and {len(others)} more' if others else ''}: {note}")


def classify(
    model: str | Path, patches: Paths, *, mpp: float | None = None, device: str | None = None
) -> Batch[Classification]:
    """Classifies the cell in the middle of each patch.

    Args:
        model: "pretrained", a bundle or a run folder.
        patches: Files, or folders of them.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: No patch can be read as asked. One that fails alone is in `failures`.
    """
    inputs = list_inputs(patches, mpp)
    batch = Batch[Classification]()
    pipeline = load(model, device)
    announce_device(pipeline.device)
    groups = split_chunks(list(inputs.items()), PATCHES_AT_ONCE)
    with show_progress("Classifying", len(inputs)) as progress:
        for results, errors in map_in_threads(
            partial(_classify_group, pipeline), groups, pipeline.device
        ):
            batch.results |= results
            for path, error in errors.items():
                batch.fail(path, error)
            progress.update(len(results) + len(errors))
    return batch


def _classify_group(
    pipeline: Pipeline, group: list[tuple[Path, float | None]]
) -> tuple[dict[Path, Classification], dict[Path, MitorayError]]:
    images, errors = {}, {}
    for path, mpp in group:
        try:
            images[path] = read_patch(path, mpp)
        except MitorayError as error:
            errors[path] = error
    if not images:
        return {}, errors
    cells = pipeline.judge(pipeline.extractor.propose_centres(list(images.values())))
    return dict(zip(images, pipeline.list_classes(cells), strict=True)), errors
