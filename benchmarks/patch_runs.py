"""Runs on the atypical patches, which share one extraction of their features."""

import shutil
from pathlib import Path
from typing import Any

from harness import Row, atypical_patches, fresh, remembered

import mitoray
from mitoray.cluster.workers import Workers
from mitoray.data.discovery import read_folders
from mitoray.evaluation.objectives import Metric
from mitoray.inference.bundle import PRETRAINED, open_bundle, write_bundle
from mitoray.training.base import predict_cached
from mitoray.training.history import Status
from mitoray.training.run import Run
from mitoray.training.stages import Context


def write_headless(work: Path) -> Path:
    """Writes `pretrained` without its head for atypical mitoses, and returns its folder.

    That head has learnt these very patches, so a run would hand it back in place of its own.
    """
    if not (folder := work / "headless").exists():
        bundle = open_bundle(PRETRAINED).in_memory()
        write_bundle(folder, bundle.manifest.model_copy(update={"heads": {}}), bundle.contents)
    return folder


def train_untuned(data: Path, work: Path, run: Path, **given: Any) -> Status:
    """Trains a new run on the open sets without a search, and scores TUPAC16's patches."""
    training, test = atypical_patches(data, work)
    options = {"test": test, "base": write_headless(work), "searcher": "none"}

    def fill_cache() -> Row:
        mitoray.train(training, out=work / "patches", **options)
        return {"balanced_accuracy": score_on_test(data, work, work / "patches")}

    remembered(work / "patches.json", fill_cache)
    shutil.copytree(work / "patches", fresh(run))
    return mitoray.train(training, out=run, **options | given)


def score_on_test(data: Path, work: Path, run: Path) -> float:
    """Returns the balanced accuracy of a run's model on TUPAC16's patches, through its cache."""
    samples = read_folders(atypical_patches(data, work)[1], None, decode=False).samples
    context = Context(Run(run), Run(run).record(), Workers(None))
    bundle = open_bundle(run).in_memory()
    outcomes = predict_cached(context, bundle, samples)
    return Metric("balanced_accuracy").decide(outcomes, bundle.manifest.threshold)
