"""The verbs on a run: `train`, `tune`, `status`, `trials`, `models` and `rollback`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mitoray.cluster.placement import require_lasting
from mitoray.cluster.workers import Workers
from mitoray.errors import UsageError
from mitoray.settings import validate
from mitoray.storage import Paths, reach_path
from mitoray.training.config import Config, add_folders, merge_settings, read_config_file
from mitoray.training.flow import train_run, tune_run
from mitoray.training.history import (
    Status,
    StoredModel,
    list_models,
    read_status,
    read_trials,
    roll_back,
)
from mitoray.training.migration import migrate_folder
from mitoray.training.plan import make_plan
from mitoray.training.run import Run
from mitoray.training.trials import tabulate_trials

if TYPE_CHECKING:
    from pandas import DataFrame


def train(
    data: Paths = (),
    *,
    out: str | Path,
    preset: str | None = None,
    base: str | Path | None = None,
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
    """Trains and tunes a model in a run folder, or resumes that.

    Args:
        data: Folders of annotated fields, class folders of patches, or plain tissue.
        out: The run folder: new, empty, or a run.
        preset: "default", "thorough", "ahbatl" or "mnsc".
        base: The model to adapt, as `--from`: "pretrained" by default, or "none".
        config: A YAML file of settings.
        set: Settings by dotted key, which overrule the file's.
        test: Folders of other cases, on which the model is scored.
        searcher: "ahba", "cboa", "ahba-paper", "cboa-paper", "boa-paper", "random" or "none".
        classifier: "xgboost", "dbn" or "ensemble".
        trials: The number of trials for each classifier.
        seed: The seed of every random choice.
        mpp: Micrometres per pixel. By default, from dataset.yaml or from each file.
        address: A Ray cluster to work on, as HOST:PORT or "auto".
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The data, the settings, the disk or the cluster will not do.
    """
    run = Run(out)
    require_lasting(run.folder)
    run.check_writable()
    flags = _drop_unset({"preset": preset, "from": base and str(base), "seed": seed, "mpp": mpp})
    values = read_config_file(reach_path(config)) if config else {}
    values = merge_settings(values, set or {}, flags, _search_flags(searcher, classifier, trials))
    if run.predates_base:
        values = {"from": "none"} | values
    plan = make_plan(add_folders(add_folders(values, "data", data), "test", test))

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
    """Runs more trials from a run's cache, and replaces its bundle if they clearly beat it.

    Args:
        run: A folder that `train` made.
        searcher: "ahba", "cboa", "ahba-paper", "cboa-paper", "boa-paper", "random" or "none".
        classifier: "xgboost", "dbn" or "ensemble".
        trials: The number of further trials for each classifier.
        set: Settings of `search` and `resources`, by dotted key.
        address: A Ray cluster to work on, as HOST:PORT or "auto".
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The run is unfinished, in use, or too small to score a trial.
    """
    folder = Run(run)
    changes = merge_settings({}, set or {})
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

    tune_run(folder, settings, address, device)
    return read_status(folder)


def status(run: str | Path) -> Status:
    """Returns a run's stages, its trials so far and its model's quality, without disturbing it."""
    return read_status(Run(run))


def trials(run: str | Path) -> "DataFrame":
    """Returns the trials of a run's latest search, with their settings, scores, time and state."""
    folder = Run(run)
    record = folder.read_pending() or folder.record()
    return tabulate_trials(read_trials(folder, record) if record.folds.groups else [])


def models(run: str | Path) -> list[StoredModel]:
    """Lists every model that the run has had, the oldest first."""
    return list_models(Run(run))


def rollback(run: str | Path, model: str | None = None) -> Status:
    """Makes an earlier model the run's bundle again, with its configuration and its report.

    Args:
        run: A folder that `train` made.
        model: An id or its start. By default, the model that the bundle replaced.

    Raises:
        MitorayError: The run has no such model, or it is damaged.
    """
    folder = Run(run)
    folder.record()
    with folder.lock():
        migrate_folder(folder, Workers(None))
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
