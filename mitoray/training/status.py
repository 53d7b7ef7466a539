"""How far a run has come, read without disturbing it."""

from pathlib import Path

from pydantic import BaseModel

from mitoray.common.files import key_of
from mitoray.common.storage import StoredPath
from mitoray.evaluation.scores import Evaluation
from mitoray.pipeline.manifest import Manifest
from mitoray.search.trials import Trial
from mitoray.training.journal import Journal
from mitoray.training.plan import Plan
from mitoray.training.run import Run
from mitoray.training.stored_networks import is_stored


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
    test = key_of(plan.test.identity)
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
