"""A run's status, every model that it has had, and the switch from one to another."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mitoray.errors import UsageError
from mitoray.evaluation.scores import Evaluation
from mitoray.inference.bundle import MANIFEST, Bundle, copy_bundle, open_bundle
from mitoray.search.trials import Trial
from mitoray.storage import StoredPath, write_atomically
from mitoray.training.activity import read_activity
from mitoray.training.config import Values
from mitoray.training.evaluations import Evaluated, has_unseen, list_evaluations, show_in_report
from mitoray.training.plan import NO_FIGURE
from mitoray.training.run import RECORD, REPORT, Record, Run, read_record
from mitoray.training.trials import Journal


class Status(BaseModel, frozen=True):
    """How far a run has come. `quality` and `evaluations` measure its model; `best` does not.

    A run is "stopped" if it is unfinished and no command is at work on it. `seconds_left` is an
    estimate for its search.
    """

    run: StoredPath
    state: Literal["queued", "running", "stopped", "done"]
    seconds_left: int | None
    stages: dict[str, bool]
    trials: int
    trials_planned: int | None
    failed_trials: int
    stopped_trials: int
    metric: str
    best: Trial | None
    model: str | None
    quality: Evaluation | None
    evaluations: list[Evaluated]
    report: StoredPath | None
    notes: list[str]


def _find_quality(record: Record | None, model_id: str) -> Evaluation | None:
    quality = record.quality if record else None
    return quality if quality and quality.model == model_id else None


def read_trials(run: Run, record: Record) -> list[Trial]:
    """Returns the trials of the latest search, on all the variants of the stages that it tried."""
    journals: dict[str, Values] = {record.journal: {}}
    journals |= {own.journal: own.settings for own in reversed(record.variants)}
    trials = [
        trial if trial.settings else trial.model_copy(update={"settings": settings})
        for key, settings in journals.items()
        if key
        for trial in Journal(run.journal_folder(key)).trials
    ]
    return sorted(trials, key=lambda trial: trial.number)


def find_last_number(run: Run, record: Record) -> int:
    return max((trial.number for trial in read_trials(run, record)), default=0)


def _describe_activity(run: Run, is_done: bool, trials: int) -> dict[str, Any]:
    """Returns a status's `state`, `trials_planned` and `seconds_left`."""
    activity = read_activity(run)
    planned = activity and activity.trials_planned
    if not (activity and activity.is_alive):
        state, planned = ("done", trials) if is_done else ("stopped", planned)
        return {"state": state, "trials_planned": planned, "seconds_left": None}
    seconds_left = activity.ends_at and max(0, round(activity.ends_at - time.time()))
    return {"state": activity.state, "trials_planned": planned, "seconds_left": seconds_left}


def read_status(run: Run) -> Status:
    """Returns the latest training's stages and trials, and the model that the run serves."""
    own_record = run.record()
    bundle = run.bundle()
    record = run.read_pending() or own_record
    model_id = bundle.manifest.model_id if bundle else None
    is_packed = bundle is not None and bundle.manifest.origin.recipe == record.recipe
    evaluations = list_evaluations(run, model_id)
    notes = [own for own in record.list_notes() if own != NO_FIGURE or not has_unseen(evaluations)]
    if bundle and not is_packed:
        notes.append("The latest 'train' has not finished. The model is still the earlier one.")
    trials = read_trials(run, record)
    scored = [trial for trial in trials if trial.score is not None and record.folds.groups]
    stages = {name: is_packed or run.is_done(name, key) for name, key in record.stage_keys.items()}
    if record.tuning:  # `tune` is repeating the last stage
        stages[list(stages)[-1]] = False
    return Status(
        run=run.folder,
        **_describe_activity(run, is_packed and not record.tuning, len(trials)),
        metric=record.search_metric.title,
        stages=stages | {"bundle": is_packed},
        trials=len(trials),
        failed_trials=sum(trial.state == "failed" for trial in trials),
        stopped_trials=sum(trial.state == "stopped" for trial in trials),
        best=max(scored, key=lambda trial: trial.score or 0, default=None),
        model=model_id,
        quality=_find_quality(own_record, model_id) if model_id else None,
        evaluations=evaluations,
        report=run.report_path if bundle and run.report_path.exists() else None,
        notes=notes,
    )


ENTRY = "entry.json"
Command = Literal["train", "tune"]


class Entry(BaseModel, frozen=True):
    """How a model came to be the run's. `command` is unknown for one that mitoray 0.3.0 left."""

    made: datetime
    command: Command | None
    replaced: str | None


class StoredModel(Entry, frozen=True):
    """One of a run's models. `folder` is a bundle, and works wherever a MODEL does."""

    model: str
    current: bool
    folder: StoredPath
    classifiers: list[str]
    search_score: float | None
    quality: Evaluation | None


def list_models(run: Run) -> list[StoredModel]:
    """Returns the run's models, the oldest first."""
    record = run.record()
    current = run.bundle()
    entries = {
        path.parent.name: _read_entry(path.parent) for path in run.folder.glob(f"models/*/{ENTRY}")
    }
    folders = {model: run.model_folder(model) for model in entries}
    current_id = current and current.manifest.model_id
    if current and current_id and current_id not in entries:
        entries[current_id] = _infer_entry(current)
        folders[current_id] = current.folder
    models = []
    for model, entry in entries.items():
        manifest, own = open_bundle(folders[model]).manifest, folders[model] / RECORD
        models.append(
            StoredModel(
                **dict(entry),
                model=model,
                current=model == current_id,
                folder=folders[model],
                classifiers=manifest.classifier_kinds,
                search_score=manifest.origin.search_score,
                quality=_find_quality(read_record(own) if own.exists() else record, model),
            )
        )
    return sorted(models, key=lambda stored: stored.made)


def keep_current(run: Run) -> None:
    """Adds the run's bundle to its models, if it was copied there or made before they were kept."""
    bundle = run.bundle()
    if bundle is None or ((folder := run.model_folder(bundle.manifest.model_id)) / ENTRY).exists():
        return
    copy_bundle(bundle, folder)
    if (record := run.record()).recipe == bundle.manifest.origin.recipe:
        write_atomically(folder / RECORD, record.model_dump_json())
        if run.report_path.exists():
            write_atomically(folder / REPORT, run.report_path.read_bytes())
    write_atomically(folder / ENTRY, _infer_entry(bundle).model_dump_json())


def install(run: Run, model: str, record: Record, report: str, command: Command) -> None:
    """Makes a model that lies among the run's models its bundle, and notes which it replaces."""
    folder = run.model_folder(model)
    before = run.bundle()
    write_atomically(folder / RECORD, record.model_dump_json())
    write_atomically(folder / REPORT, report)
    replaced = before and before.manifest.model_id
    if replaced != model:
        entry = Entry(made=datetime.now(UTC), command=command, replaced=replaced)
        write_atomically(folder / ENTRY, entry.model_dump_json())
    _switch(run, folder)


def roll_back(run: Run, model: str | None) -> None:
    """Returns the run to `model`, or to the one that its bundle replaced."""
    keep_current(run)
    models = list_models(run)
    wanted = model or next((stored.replaced for stored in models if stored.current), None)
    matches = [stored for stored in models if wanted and stored.model.startswith(wanted)]
    if len(matches) != 1:
        cause = f"has {len(matches)} models named {model}" if model else "has no earlier model"
        raise UsageError(f"{run.folder}: {cause}. Give an id that 'mitoray models' lists.")
    open_bundle(matches[0].folder).in_memory()  # a damaged one must not replace a whole one
    _switch(run, matches[0].folder)
    run.forget_pending()


def _switch(run: Run, folder: Path) -> None:
    """Makes a stored model the run's own. The bundle comes last, so a kill here does no harm."""
    if (folder / RECORD).exists():
        run.commit(read_record(folder / RECORD))
    if (folder / REPORT).exists():
        write_atomically(run.report_path, (folder / REPORT).read_bytes())
    else:
        run.report_path.unlink(missing_ok=True)
    show_in_report(run, (bundle := open_bundle(folder)).manifest.model_id)
    copy_bundle(bundle, run.bundle_folder)


def _read_entry(folder: Path) -> Entry:
    return Entry.model_validate_json((folder / ENTRY).read_bytes())


def _infer_entry(bundle: Bundle) -> Entry:
    made = datetime.fromtimestamp((bundle.folder / MANIFEST).stat().st_mtime, UTC)
    return Entry(made=made, command=None, replaced=None)
