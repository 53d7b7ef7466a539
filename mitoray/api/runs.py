"""The verbs on a run: `train`, `tune`, `stop`, `status`, `trials`, `models` and `rollback`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mitoray.cluster.placement import require_lasting
from mitoray.cluster.workers import Workers
from mitoray.errors import UsageError
from mitoray.storage import Paths, reach_path
from mitoray.training.activity import request_stop
from mitoray.training.config import (
    CUSTOM,
    NO_SEARCH,
    Config,
    Values,
    add_folders,
    check_config,
    merge_settings,
    read_config_file,
    unfold_settings,
)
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
from mitoray.training.plugins import Plugins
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
    searcher: Any = None,
    classifier: str | None = None,
    trials: int | None = None,
    metric: str | None = None,
    minutes: float | None = None,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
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
        searcher: Its name, such as "ahba", "cboa", "optuna" or "none"; or one of Tune's searchers.
        classifier: "xgboost", "dbn" or "ensemble".
        trials: The number of trials for each classifier.
        metric: What the search raises, such as "f1". By default, average precision or AUC.
        minutes: How long the search may take.
        scheduler: "asha" or "median"; or one of Tune's schedulers, for which a fold is a step.
        callbacks: "tensorboard" or "mlflow"; or Tune's callbacks.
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
    flags = {"preset": preset, "from": base and str(base), "seed": seed, "mpp": mpp}
    flags["classifier.name"] = classifier
    search = {"name": searcher, "trials": trials, "metric": metric, "minutes": minutes}
    values, plugins = gather_settings(config, set, flags, search, scheduler, callbacks)
    if run.predates_base:
        values = {"from": "none"} | values
    plan = make_plan(add_folders(add_folders(values, "data", data), "test", test))

    train_run(run, plan, address, device, plugins)
    return read_status(run)


def tune(
    run: str | Path,
    *,
    config: str | Path | None = None,
    searcher: Any = None,
    classifier: str | None = None,
    trials: int | None = None,
    metric: str | None = None,
    minutes: float | None = None,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
    set: Mapping[str, Any] | None = None,
    address: str | None = None,
    device: str | None = None,
) -> Status:
    """Runs more trials from a run's cache, and replaces its bundle if they clearly beat it.

    Args:
        run: A folder that `train` made.
        config: A YAML file of settings of `search` and `resources`.
        searcher: Its name, such as "ahba", "cboa", "optuna" or "none"; or one of Tune's searchers.
        classifier: "xgboost", "dbn" or "ensemble".
        trials: The number of further trials for each classifier.
        metric: What the search raises, such as "f1". By default, average precision or AUC.
        minutes: How long the search may take.
        scheduler: "asha" or "median"; or one of Tune's schedulers, for which a fold is a step.
        callbacks: "tensorboard" or "mlflow"; or Tune's callbacks.
        set: Such settings by dotted key, which overrule the file's.
        address: A Ray cluster to work on, as HOST:PORT or "auto".
        device: "cpu" or "cuda". By default, a GPU if one works.

    Raises:
        MitorayError: The run is unfinished, in use, or too small to score a trial.
    """
    folder = Run(run)
    require_lasting(folder.folder)
    search = {"name": searcher, "trials": trials, "metric": metric, "minutes": minutes}
    changes, plugins = gather_settings(config, set, {}, search, scheduler, callbacks)
    settings = _change_search(folder.record().config, changes, classifier)
    tune_run(folder, settings, address, device, plugins)
    return read_status(folder)


def _change_search(stored: Config, changes: Values, classifier: str | None) -> Config:
    """Returns a run's configuration with another search. Any other setting must stay as it is."""
    # Resources were asked of the cluster that trained the run, which need not be this one.
    values = stored.model_dump(exclude={"resources"})
    asked = changes.get("search", {})
    outdated = {"space"} & asked.keys()
    if {"trials", "minutes"} & asked.keys():
        outdated |= {"trials", "minutes"}
    if stored.search.name == NO_SEARCH:
        outdated.add("name")
    values["search"] = {key: own for key, own in values["search"].items() if key not in outdated}
    settings = check_config(merge_settings(values, changes))
    free = {"search", "resources"}
    is_same = settings.model_dump(exclude=free) == stored.model_dump(exclude=free)
    if not is_same or settings.search.folds != stored.search.folds:
        raise UsageError(
            "'tune' keeps the run's data and folds, so it can set only 'search' (but for"
            " search.folds) and 'resources'. Name other settings in search.space, or use 'train'."
        )
    return check_config(
        merge_settings(values, changes, _drop_unset({"classifier.name": classifier}))
    )


def stop(run: str | Path) -> Status:
    """Asks the command at work on a run to end its search, and to pack the best model so far.

    Raises:
        MitorayError: No command is at work on the run.
    """
    folder = Run(run)
    current = read_status(folder)
    if current.state in ("stopped", "done"):
        raise UsageError(
            f"{run}: no command is at work on it. To pack its best trials, use"
            " 'mitoray tune --searcher none', or repeat an unfinished 'train' with fewer --trials."
        )
    request_stop(folder)
    return current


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


def gather_settings(
    file: str | Path | None,
    assigned: Mapping[str, Any] | None,
    flags: Values,
    search: Values,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
) -> tuple[Values, Plugins]:
    """Merges a file's settings, assigned ones and flags, and sets Tune's own objects apart.

    `search` holds the flags of that section. A flag of None is not given.
    """
    searcher = None if isinstance(search["name"], str) else search["name"]
    own_scheduler = None if isinstance(scheduler, str) else scheduler
    named = [own for own in callbacks if isinstance(own, str)]
    search = search | {
        "name": search["name"] if searcher is None else CUSTOM,
        "scheduler": scheduler if own_scheduler is None else None,
        "callbacks": named or None,
    }
    flags = flags | {f"search.{name}": value for name, value in search.items()}
    values = read_config_file(reach_path(file)) if file else {}
    plugins = Plugins(searcher, own_scheduler, [own for own in callbacks if own not in named])
    return merge_settings(
        values, unfold_settings("--set", assigned or {}), _drop_unset(flags)
    ), plugins


def _drop_unset(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}
