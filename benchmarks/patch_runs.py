"""Runs on the atypical patches, which share one extraction of their features."""

import shutil
from pathlib import Path
from typing import Any

from harness import atypical_patches

import mitoray
from mitoray.inference.bundle import PRETRAINED, open_bundle, write_bundle
from mitoray.training.history import Status


def write_headless(work: Path) -> Path:
    """Writes `pretrained` without its head for atypical mitoses, and returns its folder.

    That head has learnt these very patches, so a run would hand it back in place of its own.
    """
    if not (folder := work / "headless").exists():
        bundle = open_bundle(PRETRAINED).in_memory()
        write_bundle(folder, bundle.manifest.model_copy(update={"heads": {}}), bundle.contents)
    return folder


def train_untuned(data: Path, work: Path, run: Path, **given: Any) -> Status:
    """Trains on the open sets without a search, and scores TUPAC16's patches."""
    training, test = atypical_patches(data, work)
    options = {"test": test, "base": write_headless(work), "searcher": "none"}
    if not (first := work / "patches" / "report.html").exists():
        mitoray.train(training, out=first.parent, **options)
    if not run.exists():
        shutil.copytree(first.parent, run)
    return mitoray.train(training, out=run, **options | given)
