"""`calibrate`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mitoray.data.discovery import read_folders
from mitoray.data.samples import count_positives
from mitoray.data.splits import split
from mitoray.device import announce_device, choose_device
from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.counts import measure_errors
from mitoray.evaluation.methods import summarise_data
from mitoray.evaluation.scores import (
    Scores,
    check_comparable,
    find_seen,
)
from mitoray.inference.bundle import MANIFEST, Manifest, Refit, open_bundle, write_bundle
from mitoray.inference.candidates import Cells
from mitoray.inference.familiarity import fit_reference
from mitoray.inference.pipeline import Pipeline
from mitoray.storage import (
    Paths,
    StoredPath,
    reach_path,
)

FOLDS, FEWEST_MITOSES = 10, 5
CALIBRATED = "calibrated"


class CountRatio(BaseModel, frozen=True):
    """The count over the true one, with its 95% interval."""

    ratio: float
    interval: tuple[float, float] | None


def _describe_count(scores: Scores) -> CountRatio | None:
    if scores.count_ratio is None:
        return None
    return CountRatio(ratio=scores.count_ratio, interval=scores.intervals.get("count_ratio"))


class Calibration(BaseModel, frozen=True):
    """What `calibrate` did.

    `before`, `after` and each option in `tried` were scored on images that the refit did not see.
    """

    out: StoredPath
    model: str
    measure: str
    before: float
    after: float
    count_before: CountRatio | None = None
    count_after: CountRatio | None = None
    refitted: str
    tried: dict[str, float]
    images: int
    mitoses: int
    folds: int
    folds_by: Literal["case", "image"]


def calibrate(
    model: str | Path,
    data: Paths,
    *,
    out: str | Path,
    mpp: float | None = None,
    device: str | None = None,
) -> Calibration:
    """Refits a model to a few of another lab's images. Unless that gains, it decides as before.

    Args:
        model: "pretrained", a bundle or a run folder.
        data: Folders of annotated fields, or of class folders of patches.
        out: A new folder for the new bundle.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The data is too little, or the model has seen it, or `out` is not empty.
    """
    pipeline = Pipeline(open_bundle(model).in_memory(), choose_device(device))
    folder = reach_path(out)
    manifest = pipeline.manifest
    dataset = read_folders(data, mpp, decode=False)
    images = manifest.origin.images + [sample.digest for sample in dataset.samples]
    earlier = _earlier_result(folder, images)
    is_review = all(patch.is_lone for patch in dataset.patches)  # whose single cells all serve
    scored = dataset.with_samples(dataset.scored) if is_review else dataset
    check_comparable(scored, manifest.positive, detects=manifest.networks.segmenter is not None)
    samples, place = dataset.samples, dataset.samples[0].path.parent
    if seen := sum(find_seen(samples, manifest)):
        raise UsageError(
            f"{place}: the model has seen {seen} of these images, or their cases, so no gain could"
            " be measured. Give new cases; to add images, calibrate the first model on them all."
        )
    folds = split(samples, FOLDS, seed=0)
    if not folds.groups or count_positives(samples) < FEWEST_MITOSES:
        raise MitorayError(
            f"{place}: holds too little to measure a gain. Give {FEWEST_MITOSES} mitoses or more,"
            " in two images or more; ten fields with thirty do well."
        )
    announce_device(pipeline.device)
    from mitoray.training.calibration import (
        PENALTIES,
        cross_validate,
        embed_lab_images,
        refit,
        weigh_option,
    )

    lab = embed_lab_images(pipeline, samples)
    if sum(labels.any() for labels in lab.labels) < 2:
        raise MitorayError(
            f"{place}: the segmenter finds these mitoses in fewer than two images. Check mpp and"
            " the marks ('mitoray inspect --draw'); if they are right, train with this data added."
        )
    outcomes = {"nothing": lab.match([pipeline] * len(samples))}
    outcomes |= {name: cross_validate(pipeline, lab, folds, own) for name, own in PENALTIES.items()}
    scores = {name: lab.score(own) for name, own in outcomes.items()}
    tried = {name: getattr(own, lab.measure) or 0 for name, own in scores.items()}
    best = max(scores, key=lambda name: weigh_option(scores[name], lab.measure))  # or the first
    bundle = pipeline.bundle
    if best in PENALTIES:
        bundle = refit(pipeline, lab, range(len(samples)), PENALTIES[best])
    summary = summarise_data(dataset, folds)
    origin = {
        "cases": sorted({*manifest.origin.cases, *dataset.cases}),
        "images": images,
        "recipe": CALIBRATED,
        "calibrations": [*manifest.origin.calibrations, Refit(data=summary, refitted=best)],
    }
    changes: dict[str, object] = {"origin": manifest.origin.model_copy(update=origin)}
    if dataset.fields:  # whatever was refitted, the lab's images are now familiar and measured
        reference = fit_reference(lab.stains, Cells.join(lab.cells).features)
        changes["references"] = [*manifest.references, reference]
        changes["inference"] = bundle.manifest.inference.model_copy(update={"quality": lab.quality})
        changes["errors"] = measure_errors(
            manifest.errors, outcomes[best][: len(dataset.fields)], 0
        )
    manifest = bundle.manifest.model_copy(update=changes)
    if earlier and earlier.model_id != manifest.model_id:
        raise _not_empty(folder)
    write_bundle(folder, manifest, bundle.contents or {})
    return Calibration(
        out=folder,
        model=manifest.model_id,
        measure=lab.measure,
        before=tried["nothing"],
        after=tried[best],
        count_before=_describe_count(scores["nothing"]),
        count_after=_describe_count(scores[best]),
        refitted=best,
        tried=tried,
        images=len(samples),
        mitoses=count_positives(samples),
        folds=len(folds.groups),
        folds_by=folds.unit,
    )


def _earlier_result(folder: Path, images: list[str]) -> Manifest | None:
    """Returns the model in `folder` if this same command may have made it. Refuses any other."""
    if (folder / MANIFEST).is_file():
        earlier = open_bundle(folder).manifest
        if (earlier.origin.recipe, earlier.origin.images) == (CALIBRATED, images):
            return earlier
    if folder.is_file() or any(folder.glob("*")):
        raise _not_empty(folder)
    return None


def _not_empty(folder: Path) -> UsageError:
    return UsageError(f"{folder}: is not empty. Give --out a new folder for the new model.")
