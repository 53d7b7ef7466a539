"""The verbs on a run: `train`, `tune`, `status`, `models` and `rollback`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mitoray.cluster.placement import require_lasting
from mitoray.errors import UsageError
from mitoray.settings import validate
from mitoray.storage import Paths, reach_path
from mitoray.training.config import Config, add_folders, merge_settings, read_config_file
from mitoray.training.history import Status, StoredModel, list_models, read_status, roll_back
from mitoray.training.plan import make_plan
from mitoray.training.run import Run


def train(
    data: Paths = (),
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    test: Paths = (),
    searcher: str | None = None,
    classifier: str | None = None,
    trials: int | None = None,
    seed: int | None = None,
    mpp: float | None = None,
    address: str | None = None,
    device: str | None = None,
) -> Status:
    """Trains a model into the run folder `out`, or resumes it. `set` takes dotted keys."""
    run = Run(out)
    require_lasting(run.folder)
    run.check_writable()
    flags = _drop_unset({"preset": preset, "seed": seed, "mpp": mpp})
    values = read_config_file(reach_path(config)) if config else {}
    values = merge_settings(values, set or {}, flags, _search_flags(searcher, classifier, trials))
    plan = make_plan(add_folders(add_folders(values, "data", data), "test", test))
    from mitoray.training.flow import train_run  # after the checks: it is slow to import

    train_run(run, plan, address, device)
    return read_status(run)


def tune(
    run: str | Path,
    *,
    searcher: str | None = None,
    classifier: str | None = None,
    trials: int | None = None,
    set: Mapping[str, Any] | None = None,
    address: str | None = None,
    device: str | None = None,
) -> Status:
    """Runs `trials` more trials from the run's cache, and replaces the bundle if they beat it."""
    folder, changes = Run(run), merge_settings({}, set or {})
    require_lasting(folder.folder)
    # Resources were asked of the cluster that trained the run, which need not be this one.
    stored = folder.record().config
    values = stored.model_dump(exclude={"resources"})
    if values["search"]["name"] == "none":
        del values["search"]["name"]
    values = merge_settings(values, changes, _search_flags(searcher, classifier, trials))
    settings = validate(Config, values, "Configuration")
    if changes.keys() - {"search", "resources"} or settings.search.folds != stored.search.folds:
        raise UsageError(
            "'tune' keeps the run's features and folds, so it can --set only 'search' (but for"
            " search.folds) and 'resources'. Change other settings with 'train'."
        )
    from mitoray.training.flow import tune_run

    tune_run(folder, settings, address, device)
    return read_status(folder)


def status(run: str | Path) -> Status:
    """The stages done, the trials so far and the best of them."""
    return read_status(Run(run))


def models(run: str | Path) -> list[StoredModel]:
    """Lists every model that the run has had, the oldest first."""
    return list_models(Run(run))


def rollback(run: str | Path, model: str | None = None) -> Status:
    """Makes an earlier model the run's bundle again, with its configuration and its report.

    `model` is an id or its start. Without one, it is the model that the bundle replaced.
    """
    folder = Run(run)
    folder.record()
    with folder.locked():
        roll_back(folder, model)
    return read_status(folder)


def _search_flags(
    searcher: str | None, classifier: str | None, trials: int | None
) -> dict[str, Any]:
    return _drop_unset(
        {"search.name": searcher, "classifier.name": classifier, "search.trials": trials}
    )


def _drop_unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}
