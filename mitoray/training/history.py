"""A run's status, every model that it has had, and the switch from one to another."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mitoray.errors import UsageError
from mitoray.evaluation.scores import Evaluation
from mitoray.inference.bundle import MANIFEST, Bundle, Manifest, copy_bundle, open_bundle
from mitoray.search.trials import Trial
from mitoray.storage import StoredPath, compute_key, write_atomically
from mitoray.training.features import is_stored
from mitoray.training.plan import Plan
from mitoray.training.run import RECORD, REPORT, Record, Run, read_record
from mitoray.training.trials import Journal


class Status(BaseModel, frozen=True):
    """`best` holds a search score, which steers the search. Only `quality` measures the model."""

    run: StoredPath
    stages: dict[str, bool]
    trials: int
    failed_trials: int
    stopped_trials: int
    best: Trial | None
    model: str | None
    quality: Evaluation | None
    report: StoredPath | None
    notes: list[str]


def quality_path(run: Run, manifest: Manifest, plan: Plan) -> Path:
    test = compute_key(plan.test.identity)
    return run.stage("models", manifest.model_id) / f"quality-{test}.json"


def read_quality(run: Run, manifest: Manifest, plan: Plan) -> Evaluation | None:
    """Returns the model's figures on the plan's held-out images, if it has been scored on them."""
    path = quality_path(run, manifest, plan)
    return Evaluation.model_validate_json(path.read_bytes()) if path.exists() else None


def read_status(run: Run) -> Status:
    """The stages and trials are the latest training's. The model is the one that the run serves."""
    finished_record, pending, bundle = run.record(), run.pending(), run.bundle()
    record = pending or finished_record
    plan, manifest = record.plan(), bundle.manifest if bundle else None
    packed = manifest is not None and manifest.origin.recipe == plan.recipe
    notes = plan.notes()
    if manifest and not packed:
        notes.append("The latest 'train' has not finished. The model is still the earlier one.")
    trials = Journal(run.stage("search", record.study)).trials if record.study else []
    finished = [trial for trial in trials if trial.score is not None and plan.folds.groups]
    keys = {
        "segmenter": plan.segmenter_key,
        "referee": plan.referee_key,
        "backbone": plan.backbone_key,
    }
    stages = {name: is_stored(run.stage(name, key)) for name, key in keys.items() if key}
    stages["features"] = record.study is not None
    stages["search"] = packed and record.tuning is None
    stages["bundle"] = packed
    return Status(
        run=run.folder,
        stages=stages,
        trials=len(trials),
        failed_trials=sum(trial.error is not None for trial in trials),
        stopped_trials=sum(trial.score is None and not trial.error for trial in trials),
        best=max(finished, key=lambda trial: trial.score or 0, default=None),
        model=manifest.model_id if manifest else None,
        quality=read_quality(run, manifest, finished_record.plan()) if manifest else None,
        report=run.report_path if manifest and run.report_path.exists() else None,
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
    record, current = run.record(), run.bundle()
    entries = {
        path.parent.name: _read_entry(path.parent) for path in run.folder.glob(f"models/*/{ENTRY}")
    }
    folders = {model: run.stage("models", model) for model in entries}
    current_id = current and current.manifest.model_id
    if current and current_id and current_id not in entries:
        entries[current_id], folders[current_id] = _entry_of_unlisted(current), current.folder
    models = []
    for model, entry in entries.items():
        manifest, own_record = open_bundle(folders[model]).manifest, folders[model] / RECORD
        plan = (read_record(own_record) if own_record.exists() else record).plan()
        models.append(
            StoredModel(
                **dict(entry),
                model=model,
                current=model == current_id,
                folder=folders[model],
                classifiers=list(dict.fromkeys(member.kind for member in manifest.members)),
                search_score=manifest.origin.search_score,
                quality=read_quality(run, manifest, plan),
            )
        )
    return sorted(models, key=lambda stored: stored.made)


def keep_current(run: Run) -> None:
    """Adds the run's bundle to its models, if it was copied there or made before they were kept."""
    bundle = run.bundle()
    if (
        bundle is None
        or ((folder := run.stage("models", bundle.manifest.model_id)) / ENTRY).exists()
    ):
        return
    copy_bundle(bundle, folder)
    if (record := run.record()).plan().recipe == bundle.manifest.origin.recipe:
        write_atomically(folder / RECORD, record.model_dump_json())
        if run.report_path.exists():
            write_atomically(folder / REPORT, run.report_path.read_bytes())
    write_atomically(folder / ENTRY, _entry_of_unlisted(bundle).model_dump_json())


def install(run: Run, model: str, record: Record, report: str, command: Command) -> None:
    """Makes a model that lies among the run's models its bundle, and notes which it replaces."""
    folder, before = run.stage("models", model), run.bundle()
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
    """The bundle comes last, so a command that is killed here does the same when it is repeated."""
    if (folder / RECORD).exists():
        run.commit(read_record(folder / RECORD))
    if (folder / REPORT).exists():
        write_atomically(run.report_path, (folder / REPORT).read_bytes())
    else:
        run.report_path.unlink(missing_ok=True)
    copy_bundle(open_bundle(folder), run.bundle_folder)


def _read_entry(folder: Path) -> Entry:
    return Entry.model_validate_json((folder / ENTRY).read_bytes())


def _entry_of_unlisted(bundle: Bundle) -> Entry:
    made = datetime.fromtimestamp((bundle.folder / MANIFEST).stat().st_mtime, UTC)
    return Entry(made=made, command=None, replaced=None)
