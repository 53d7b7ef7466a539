"""`crossval`: a whole training for each fold, and one report of what each made of its own fold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mitoray.api.runs import gather_settings
from mitoray.cluster.placement import Resources, require_lasting
from mitoray.cluster.workers import Workers
from mitoray.data.samples import Dataset
from mitoray.data.splits import Folds
from mitoray.data.splits import split as split_samples
from mitoray.errors import UsageError
from mitoray.evaluation.groups import add_group_scores, assign_groups
from mitoray.evaluation.metrics import papers_table
from mitoray.evaluation.pooling import pool_assessments
from mitoray.evaluation.scores import Assessment, Evaluation, check_comparable
from mitoray.inference.bundle import open_bundle
from mitoray.progress import log
from mitoray.storage import Paths, reach_path, write_atomically
from mitoray.training.config import Config, add_folders, resolve
from mitoray.training.flow import train_run
from mitoray.training.packing import assess_samples
from mitoray.training.plan import Plan, check_apart, plan_for, read_training
from mitoray.training.plugins import Plugins
from mitoray.training.run import REPORT, Run
from mitoray.training.stages import Context

TRAINING_REPORT, FEATURES = "training-report.html", "features"
SPLIT_PARTS = 10


class FoldRun(BaseModel, frozen=True):
    """A fold's name, its run folder, and the model that never saw it."""

    fold: str
    run: str
    model: str
    threshold: float


class CrossValidation(Evaluation, frozen=True):
    """The pooled scores of all held-out images, with each fold's in `groups`.

    `papers` has the papers' table for "test" and, with a single split, for "training".
    """

    folds: list[FoldRun]
    papers: dict[str, dict[str, dict[str, float]]]


@dataclass(frozen=True)
class _Fold:
    name: str
    run: Run
    plan: Plan

    def assess(self, part: Dataset, device: str | None, address: str | None) -> Assessment:
        with Workers(address, self.plan.config.resources, device) as workers:
            context = Context(self.run, self.run.record(), workers)
            return assess_samples(context, open_bundle(self.run.folder), part.scored)


def crossval(
    data: Paths = (),
    *,
    out: str | Path,
    folds: int | None = None,
    by: str | None = None,
    split: str | None = None,
    preset: str | None = None,
    base: str | Path | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    searcher: Any = None,
    classifier: str | None = None,
    trials: int | None = None,
    metric: str | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    mpp: float | None = None,
    address: str | None = None,
    device: str | None = None,
) -> CrossValidation:
    """Trains every stage without each fold in turn, and scores all folds together.

    Repeating it resumes. The other arguments are those of `train`.

    Args:
        data: Folders of annotated fields, class folders of patches, or plain tissue.
        out: The folder for the report, and for a run of each fold.
        folds: Into how many the cases are dealt. By default, 5.
        by: A column of cases.csv, such as the lab. Each of its values is left out in turn.
        split: One split instead, such as "70:30", of which both parts are scored.

    Raises:
        MitorayError: The data cannot be divided so, or a training fails.
    """
    if sum(option is not None for option in (folds, by, split)) > 1:
        raise UsageError("--folds, --by and --split each divide the data. Give one of them.")
    folder = require_lasting(reach_path(out))
    _check_folder(folder)
    flags = {"preset": preset, "from": base and str(base), "seed": seed, "mpp": mpp}
    search = {"name": searcher, "trials": trials, "metric": metric, "minutes": minutes}
    values, plugins = gather_settings(config, set, flags | {"classifier.name": classifier}, search)
    values = add_folders(values, "data", data)
    settings = resolve(values)
    whole = _read_data(settings)
    held_out = _divide(whole, settings, folds, by, split)
    values["resources"], at_once = _share_cluster(settings, len(held_out), address, device)
    parts = []
    for number, (name, held) in enumerate(held_out.items(), start=1):
        test = whole.with_samples([sample for sample in whole.scored if sample in held])
        training = whole.with_samples([sample for sample in whole.samples if sample not in held])
        if held.unit == "case":
            check_apart(training, test)
        run = Run(folder / f"fold-{number}", folder / FEATURES)
        run.check_writable()
        parts.append(_Fold(name, run, plan_for(values, training, test)))
    _train_folds(parts, at_once, address, device, plugins)

    notes = _list_notes(held_out, folds, split)
    tested = [part.assess(part.plan.test, device, address) for part in parts]
    trained = parts[0].assess(parts[0].plan.training, device, address) if split else None
    return _report(folder, parts, tested, trained, by or "fold", notes)


def _check_folder(folder: Path) -> None:
    own = rf"fold-\d+|{FEATURES}|{REPORT}|{TRAINING_REPORT}|\..*"
    if folder.is_file() or not all(re.fullmatch(own, path.name) for path in folder.glob("*")):
        raise UsageError(f"{folder}: holds something else. Give --out a new or empty folder.")


def _read_data(config: Config) -> Dataset:
    if config.test:
        raise UsageError("'crossval' tests on its own folds. Take 'test' out of the settings.")
    data = read_training(config)
    if not data.has_truth:
        raise UsageError(
            "Nothing here can be scored. Give annotated fields, or both kinds of patch."
        )
    check_comparable(data.with_samples(data.scored), data.positive, detects=data.trains_detector)
    return data


def _divide(
    data: Dataset, config: Config, folds: int | None, by: str | None, split: str | None
) -> dict[str, Folds]:
    """Returns what each fold holds out, by its name."""
    if by:
        values = assign_groups(data.scored, [folder.path for folder in config.data], by)
        names = sorted({*values.values()}, key=str.casefold)
        cases = {name: [s.case for s, own in values.items() if own == name] for name in names}
        if len(cases) < 2:
            raise UsageError(f"The column '{by}' has one value, so nothing would be left to train.")
        return {name: Folds("case", [own]) for name, own in cases.items()}
    if split:
        return {"test": _split_once(data, split, config.seed)}
    if folds is not None and folds < 2:
        raise UsageError(f"There cannot be {folds} folds. Give 2 or more.")
    dealt = _require_groups(split_samples(data.scored, folds or 5, config.seed, "case"))
    return {str(n): Folds("case", [group]) for n, group in enumerate(dealt.groups, start=1)}


def _split_once(data: Dataset, split: str, seed: int) -> Folds:
    found = re.fullmatch(r"([1-9])0:([1-9])0", split)
    if not found or int(found[1]) + int(found[2]) != SPLIT_PARTS:
        raise UsageError(f"A split cannot be '{split}'. Give whole tens, as in 60:40 or 70:30.")
    dealt = _require_groups(split_samples(data.scored, SPLIT_PARTS, seed))
    count = len(dealt.groups)
    tested = min(count - 1, max(1, round(count * int(found[2]) / SPLIT_PARTS)))
    return Folds(dealt.unit, [[name for group in dealt.groups[-tested:] for name in group]])


def _require_groups(folds: Folds) -> Folds:
    if not folds.groups:
        raise UsageError(
            f"Fewer than two {folds.unit}s hold what a fold needs. Add more, or check that"
            " 'mitoray inspect' finds your cases."
        )
    return folds


def _list_notes(held_out: Mapping[str, Folds], folds: int | None, split: str | None) -> list[str]:
    notes = []
    if folds and len(held_out) < folds:
        notes.append(f"The cases with mitoses fill only {len(held_out)} of the {folds} folds.")
    if any(held.unit == "image" for held in held_out.values()):
        notes.append(
            "There are too few cases, so the images were split, as in the papers. The figures say"
            " nothing of other patients."
        )
    if not split:
        notes.append(
            "Each fold has a model and a threshold of its own. The curves align those thresholds,"
            " and the report's last section describes the first fold's model."
        )
    return notes


def _share_cluster(
    config: Config, folds: int, address: str | None, device: str | None
) -> tuple[dict[str, Any], int]:
    """Returns each fold's resources, and how many folds run at once."""
    wanted = config.resources
    if not address:
        return wanted.model_dump(), 1
    with Workers(address, Resources(cpus=wanted.cpus, gpus=wanted.gpus), device) as workers:
        placed = workers.place(folds, folds)
        room = workers.capacity().room(placed.cpus, placed.gpus)
    each = wanted.workers or max(1, room // placed.workers)
    own = {"workers": each, "cpus": placed.cpus, "gpus": placed.gpus}
    return own | {"train_workers": wanted.train_workers or 1}, max(1, min(folds, room // each))


def _train_folds(
    folds: Sequence[_Fold], at_once: int, address: str | None, device: str | None, plugins: Plugins
) -> None:
    """Trains the folds. Those that run at once have a process each, as Tune needs."""
    from joblib import Parallel, delayed

    jobs = (delayed(train_run)(own.run, own.plan, address, device, plugins) for own in folds)
    finished = Parallel(at_once, return_as="generator", idle_worker_timeout=5)(jobs)
    for number, _ in enumerate(finished, start=1):
        log.info(f"Trained {number} of {len(folds)} folds.")


def _report(
    folder: Path,
    folds: Sequence[_Fold],
    tested: Sequence[Assessment],
    trained: Assessment | None,
    by: str,
    notes: list[str],
) -> CrossValidation:
    from mitoray.evaluation.report import render_report

    pairs = list(zip(folds, tested, strict=True))
    groups = {outcome.sample: fold.name for fold, own in pairs for outcome in own.outcomes}
    parts = {"test": add_group_scores(pool_assessments(tested, notes), by, groups)}
    parts |= {"training": trained} if trained else {}
    manifest = open_bundle(folds[0].run.folder).manifest
    for (part, assessment), name in zip(parts.items(), (REPORT, TRAINING_REPORT), strict=False):
        title = f"{folder.resolve().name}: {f'the {part} part' if trained else 'cross-validation'}"
        write_atomically(folder / name, render_report(title, manifest, assessment))
    rows = [
        FoldRun(
            fold=fold.name,
            run=str(fold.run.folder),
            model=own.evaluation.model,
            threshold=own.evaluation.threshold,
        )
        for fold, own in pairs
    ]
    tables = {part: papers_table(*assessment.counts) for part, assessment in parts.items()}
    values = dict(parts["test"].evaluation) | {"report": str(folder / REPORT)}
    return CrossValidation(**values, folds=rows, papers=tables)
