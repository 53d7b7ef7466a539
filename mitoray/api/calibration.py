"""`calibrate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from mitoray.api.inspection import read_data
from mitoray.data.samples import Sample
from mitoray.data.splits import split
from mitoray.device import announce_device, map_in_threads
from mitoray.errors import MitorayError, UsageError
from mitoray.evaluation.scores import check_comparable, seen_in_training
from mitoray.inference.bundle import (
    FORMAT_VERSION,
    MANIFEST,
    Decision,
    Manifest,
    Member,
    file_name,
    open_bundle,
    write_bundle,
)
from mitoray.inference.candidates import LOWEST_LOGIT, Cells
from mitoray.inference.familiarity import Home
from mitoray.inference.pipeline import Pipeline, load
from mitoray.io.images import Raster
from mitoray.numerics import sigmoid
from mitoray.progress import show_progress
from mitoray.storage import Paths, StoredPath, reach_path
from mitoray.training.calibration import PENALTIES, Refit, Rows, cross_validated, refit

FOLDS, FEWEST_MITOSES, CANDIDATES_PER_MITOSIS = 10, 5, 5
CALIBRATED = "calibrated"

Looks = Sequence[np.ndarray | None]


class Calibration(BaseModel, frozen=True):
    """`before` and `after` are on images that the refit did not see. `tried` has each option's."""

    out: StoredPath
    model: str
    measure: str
    before: float
    after: float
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
    """Writes a bundle for another lab into `out`. Unless a refit gains, it equals `model`."""
    pipeline, folder = load(model, device), reach_path(out)
    manifest, dataset = pipeline.manifest, read_data(data, mpp, decode=False)
    images = manifest.origin.images + [sample.digest for sample in dataset.samples]
    earlier = _earlier_result(folder, images)
    check_comparable(dataset, manifest.positive, detects=manifest.segmenter is not None)
    samples, place = dataset.samples, dataset.samples[0].path.parent
    if seen := seen_in_training(samples, manifest):
        raise UsageError(
            f"{place}: the model has seen {seen} of these images, or their cases, so no gain could"
            " be measured. Give new cases; to add images, calibrate the first model on them all."
        )
    folds = split(samples, FOLDS, seed=0)
    if not folds.groups or dataset.mitoses < FEWEST_MITOSES:
        raise MitorayError(
            f"{place}: holds too little to measure a gain. Give {FEWEST_MITOSES} mitoses or more,"
            " in two images or more; ten fields with thirty do well."
        )
    announce_device(pipeline.device)
    rows, looks, cut = _rows(pipeline, samples)
    if len(np.unique(rows.images[rows.labels])) < 2:
        raise MitorayError(
            f"{place}: the segmenter finds these mitoses in fewer than two images. Check mpp and"
            " the marks ('mitoray inspect --draw'); if they are right, train with this data added."
        )
    tried = {"nothing": rows.score(_margins_now(pipeline, rows, looks))}
    tried |= {name: cross_validated(rows, folds, penalty) for name, penalty in PENALTIES.items()}
    best = max(tried, key=tried.__getitem__)  # of equals, the least change
    contents = dict(pipeline.bundle.in_memory().contents or {})
    if best in PENALTIES:
        fit = refit(rows, np.ones(len(samples), bool), PENALTIES[best])
        manifest = _refitted(manifest, fit, cut, contents)
        if manifest.homes:
            home = Home.of([look for look in looks if look is not None], rows.features)
            manifest = manifest.model_copy(update={"homes": [*manifest.homes, home]})
    origin = {
        "cases": sorted({*manifest.origin.cases, *dataset.cases}),
        "images": images,
        "recipe": CALIBRATED,
    }
    changes = {
        "origin": manifest.origin.model_copy(update=origin),
        "format_version": FORMAT_VERSION,
    }
    manifest = manifest.model_copy(update=changes)
    if earlier and earlier.model_id != manifest.model_id:
        raise _not_empty(folder)
    write_bundle(folder, manifest, contents)
    return Calibration(
        out=folder,
        model=manifest.model_id,
        measure=rows.measure,
        before=tried["nothing"],
        after=tried[best],
        refitted=best,
        tried=tried,
        images=len(samples),
        mitoses=dataset.mitoses,
        folds=len(folds.groups),
        folds_by=folds.unit,
    )


def _margins_now(pipeline: Pipeline, rows: Rows, looks: Looks) -> np.ndarray:
    """By how much each candidate passes the threshold of the model as it is."""
    manifest, margins = pipeline.manifest, []
    for index, (found, look) in enumerate(zip(rows.found, looks, strict=True)):
        chances = pipeline.allowing(sigmoid(rows.logits[rows.images == index]), look)
        if not rows.samples[0].is_patch:
            chances[found.logits <= pipeline.cut(look)] = 0
        margins.append(chances - manifest.decision.threshold)
    return np.concatenate(margins)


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


def _rows(pipeline: Pipeline, samples: Sequence[Sample]) -> tuple[Rows, Looks, float | None]:
    """With each field's look, and the candidates' cut, which is lowered if this lab scores low."""
    surveyor = (
        None if samples[0].is_patch else replace(pipeline.surveyor, cut=lambda _: LOWEST_LOGIT)
    )

    def propose(sample: Sample) -> tuple[Cells, np.ndarray | None]:
        if surveyor is None:
            return pipeline.centres([sample.read()]), None
        survey = surveyor.survey(Raster.of(sample.read()))
        most = 50 + 10 * CANDIDATES_PER_MITOSIS * len(sample.mitoses_um)
        ranks = np.argsort(np.argsort(-survey.cells.logits))
        return survey.cells[
            (ranks < most) | (survey.cells.logits > pipeline.cut(survey.look))
        ], survey.look

    groups, looks = zip(
        *show_progress(
            "Finding candidates", len(samples), map_in_threads(propose, samples, pipeline.device)
        ),
        strict=True,
    )
    cut = None
    if surveyor:
        logits = np.sort(np.concatenate([cells.logits for cells in groups]))[::-1]
        wanted = CANDIDATES_PER_MITOSIS * sum(len(sample.mitoses_um) for sample in samples)
        cut = min(*map(pipeline.cut, looks), float(logits[wanted:].max(initial=LOWEST_LOGIT)))
        groups = tuple(cells[cells.logits > cut] for cells in groups)
    cells = Cells.joined(groups)
    features, decision = pipeline.embedder.embed(cells.patches), pipeline.manifest.decision
    scores = pipeline.fused(features, cells.logits, pipeline.verdicts(cells))
    found = [own.candidates for own in groups]
    rows = Rows(samples, found, features, decision.slope * scores + decision.intercept)
    return rows, looks, cut


def _refitted(
    manifest: Manifest, fit: Refit, cut: float | None, contents: dict[str, bytes]
) -> Manifest:
    slope, members = fit.slope * manifest.decision.slope, list(manifest.members)
    intercept, dilution = fit.slope * manifest.decision.intercept + fit.intercept, 1
    if fit.linear:
        # It joins the members' mean with half of the shares, so the rest count half as much.
        arrays = fit.linear | {"weights": fit.linear["weights"] / slope}
        content = safetensors.numpy.save({k: v.astype(np.float32) for k, v in arrays.items()})
        contents[name := file_name("linear", content, ".safetensors")] = content
        share, dilution = sum(member.share for member in members), 2
        members.append(Member(kind="linear", file=name, parameters={}, share=share))
    segmenter = manifest.segmenter
    if segmenter:
        cut = segmenter.candidate_logit if cut is None else cut
        changes = {"weight": segmenter.weight / dilution, "candidate_logit": cut}
        segmenter = segmenter.model_copy(update=changes)
    referee = manifest.referee
    if referee:
        referee = referee.model_copy(update={"weight": referee.weight / dilution})
    decision = Decision(slope=slope * dilution, intercept=intercept, threshold=fit.threshold)
    return manifest.model_copy(
        update={
            "members": members,
            "segmenter": segmenter,
            "referee": referee,
            "decision": decision,
        }
    )
