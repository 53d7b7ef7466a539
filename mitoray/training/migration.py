"""Opens runs of format 3.

The record is converted as it is read, so a run that is only read stays untouched. A command that
writes first converts the networks, the features and the trials, which only adds files.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.cluster.workers import Workers
from mitoray.data.samples import Field, Patch, View
from mitoray.evaluation.scores import Evaluation
from mitoray.geometry import as_points, distances
from mitoray.inference.bundle import MANIFEST, UNCORRECTED, open_bundle
from mitoray.numerics import Curve
from mitoray.storage import compute_key, link_or_copy, read_if_present, read_whole
from mitoray.training.config import migrate_config
from mitoray.training.features import (
    NETWORKS,
    Arrays,
    FeatureCache,
    find_logit_per_mitosis,
    load_table,
    locate_entry,
    read_arrays,
)
from mitoray.training.plan import plan_splits
from mitoray.training.run import FORMAT_VERSION, Record, Run
from mitoray.training.stages import Context, Output

OLD_FIGURES = (
    "mitoray 0.3.0 measured these figures, with an allowance for other hues that is no longer made."
    " 'mitoray evaluate' gives the present ones."
)


class _CacheGoneError(Exception):
    """The old features have been deleted. They will be computed again."""


def migrate_record(old: dict[str, Any], folder: Path) -> Record:
    """Converts a run's record, and gives it the curves and the figures of the run's bundle."""
    positive = old["positive"]
    data = {}
    for part in "training", "test":
        samples = [_convert_sample(sample, positive[0]) for sample in old[part]]
        data[part] = {"samples": samples, "positive": positive}
    keys = {name: old[f"{name}_key"] for name in NETWORKS if old[f"{name}_key"]}
    study = old["study"] or ""
    keys |= {"features": compute_key(study), "search": compute_key(study)}
    # The run keeps its networks, so its referee's settings are simply dropped.
    config = migrate_config(old["config"] | {"referee": {}})
    common = {"config": config, "predates_base": True}
    common |= {name: old[name] for name in ("synthetic", "tuning")}
    record = Record(**common, **data, stage_keys=keys, recipe="", journal=study)
    validation, record.folds = plan_splits(record.training, record.config)
    if not record.training.fields:  # a segmenter trained on every field
        record.validation = validation

    manifest = json.loads(read_if_present(folder / "bundle" / MANIFEST) or "{}")
    if manifest.get("format_version") != 3 or manifest["origin"]["study"] != study:
        return record
    record.recipe = manifest["origin"]["recipe"]
    parts = filter(None, map(manifest.get, NETWORKS))
    files = [name for part in parts for name in part["files"].values()]
    files += [member["file"] for member in manifest["members"]]
    stored = folder / "models" / compute_key(files, manifest["decision"])[:12]
    curves = json.loads(read_if_present(stored / "curves.json") or "{}")
    record.curves = {title: Curve(**curve) for title, curve in curves.items()}
    test_key = compute_key([(_compute_sample_key(s), s["case"]) for s in old["test"]])
    if content := read_if_present(stored / f"quality-{test_key}.json"):
        quality = json.loads(content)
        quality["notes"].append(OLD_FIGURES)
        record.quality = Evaluation(**quality | {"model": open_bundle(folder).manifest.model_id})
    return record


def _convert_sample(old: dict[str, Any], positive: str) -> dict[str, Any]:
    """Converts a sample, whose cells had no labels, and whose outlines belonged to no cell."""
    cells = [
        {"x_um": x, "y_um": y, "label": label, "positive": label == positive, "outlines_um": []}
        for key, label in (("mitoses_um", positive), ("lookalikes_um", f"not {positive}"))
        for x, y in old[key]
    ]
    for ring in old["outlines_um"]:
        gaps_um = distances(as_points(old["mitoses_um"]), np.mean(ring, axis=0, keepdims=True))
        cells[gaps_um.argmin()]["outlines_um"].append(ring)
    return old | {"cells": cells, "kind": "patch" if old["is_patch"] else "field"}


def _compute_sample_key(old: dict[str, Any]) -> str:
    marks = [old["mitoses_um"], old["lookalikes_um"], *old["outlines_um"]]
    return compute_key(old["digest"], old["mpp"], marks, old["is_patch"])


def migrate_folder(run: Run, workers: Workers) -> None:
    """Converts a finished run's networks, features and trials. The run must be locked."""
    bundle = run.bundle()
    if bundle is None or run.read_raw_record()["format_version"] == FORMAT_VERSION:
        return
    context = Context(run, record := run.record(), workers)
    if record.recipe == bundle.manifest.origin.recipe:
        with suppress(FileNotFoundError, _CacheGoneError):
            names = [name for name in NETWORKS if name in record.stage_keys]
            output = _convert_features(context, {n: _convert_network(context, n) for n in names})
            output.manifest["references"] = [r.model_dump() for r in bundle.manifest.references[1:]]
            output.write(context.folder("features"))
            cache = FeatureCache(context, context.read_outputs([*names, "features"]))
            table = load_table(cache, record)
            for path in run.journal_folder(record.journal).glob("trial-*"):
                link_or_copy(path, run.journal_folder(table.key) / path.name)
            record.journal = table.key
    run.commit(record)


def _convert_network(context: Context, name: str) -> list[Any]:
    """Stores a network as a stage's output. Returns its identity in the old cache's keys."""
    folder = context.folder(name)
    old = json.loads(read_whole(folder / "network.json"))
    stored = {"config": old["shape"], "channels": old["channels"], **old["files"]}
    title = "Fine-tuning" if name == "backbone" else name.capitalize()
    Output(
        manifest={"networks": {name: stored}},
        files={file: read_whole(folder / file) for file in old["files"].values()},
        curves={title: old["curve"]} if old["curve"] else {},
    ).write(folder)
    return [old["files"]["safetensors"], old["shape"]]


def _convert_features(context: Context, networks: dict[str, list[Any]]) -> Output:
    """Copies each training view's features into the present cache, row for row."""
    record = context.record
    output = Output()

    def read(kind: str, view: View, *parts: object) -> Arrays:
        sample, variation = view.sample, (view.copy, view.seed) if view.copy else None
        identity = sample.digest, sample.mpp, isinstance(sample, Patch), variation
        path = locate_entry(context.run.folder / "features", compute_key(kind, identity, *parts))
        if (arrays := read_arrays(path)) is None:
            raise _CacheGoneError
        return arrays

    threshold = -np.inf
    if fields := record.training.fields:
        peaks = [read("peaks", View(field), networks["segmenter"])["logits"] for field in fields]
        threshold = find_logit_per_mitosis(peaks, record)
        output.manifest["inference"] = {"candidate_logit": threshold, "quality": UNCORRECTED}
    cache = FeatureCache(context, Output.merge([context.read_outputs(networks), output]))
    embedders = [networks[name] for name in ("backbone", "referee") if name in networks]
    for view in record.list_views():
        arrays = {}
        if fields:
            found = read("peaks", view, networks["segmenter"])
            kept = (found["logits"] > threshold) | (not isinstance(view.sample, Field))
            points_um, arrays["segmenter"] = found["points_um"][kept], found["logits"][kept]
        else:
            points_um = np.array([view.sample.size_px]) * view.sample.mpp / 2 * view.zoom
            points_um = points_um[:, ::-1] if view.copy % 2 else points_um
        old = read("features", view, *embedders, points_um.tolist())
        arrays |= {"points_um": view.to_sample(points_um), "features": old["features"]}
        if "verdicts" in old:
            arrays["referee"] = old["verdicts"]
        if old["look"].any():
            arrays["stain"] = old["look"]
        cache.store(arrays, view)
    return output
