"""`train`, `tune` and `status`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mitoray.api.inspection import Paths
from mitoray.common.settings import validate
from mitoray.training.config import Config, merged, read_config_file, with_folders
from mitoray.training.plan import make_plan
from mitoray.training.run import Run
from mitoray.training.status import Status, read_status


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
) -> Status:
    """Trains a model into the run folder `out`, or resumes it. `set` takes dotted keys."""
    run = Run(out)
    run.check_writable()
    flags = _given({"preset": preset, "seed": seed, "mpp": mpp})
    values = read_config_file(Path(config)) if config else {}
    values = merged(values, set or {}, flags, _search_flags(searcher, classifier, trials))
    plan = make_plan(with_folders(with_folders(values, "data", data), "test", test))
    from mitoray.training.flow import train_run  # after the checks: it is slow to import

    train_run(run, plan)
    return read_status(run)


def tune(
    run: str | Path,
    *,
    searcher: str | None = None,
    classifier: str | None = None,
    trials: int | None = None,
) -> Status:
    """Runs `trials` more trials from the run's cache, and keeps the better bundle."""
    folder = Run(run)
    values = folder.record().config.model_dump()
    if values["search"]["name"] == "none":
        del values["search"]["name"]
    values = merged(values, _search_flags(searcher, classifier, trials))
    settings = validate(Config, values, "Configuration")
    from mitoray.training.flow import tune_run

    tune_run(folder, settings.classifier, settings.search)
    return read_status(folder)


def status(run: str | Path) -> Status:
    """The stages done, the trials so far and the best of them."""
    return read_status(Run(run))


def _search_flags(
    searcher: str | None, classifier: str | None, trials: int | None
) -> dict[str, Any]:
    return _given({"search.name": searcher, "classifier.name": classifier, "search.trials": trials})


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}
