"""The commands. Progress goes to stderr and results to stdout."""

import logging
import os
import signal
import sys
import warnings
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm import tqdm
from typer.core import TyperGroup

import mitoray
from mitoray.cli import text
from mitoray.device import keep_freed_memory
from mitoray.errors import MitorayError, UsageError
from mitoray.progress import log

if TYPE_CHECKING:
    from mitoray.api.detection import Batch


class _Commands(TyperGroup):
    """Refuses an option that is given two values, of which only the last would count."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = super().resolve_command(ctx, args)
        options = (own for own in (command.params if command else ()) if not own.multiple)
        flags = {flag for own in options if not getattr(own, "is_flag", True) for flag in own.opts}
        given: dict[str, str] = {}
        for word, following in zip(words, [*words[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            value = value if equals else following
            if flag in flags and given.setdefault(flag, value) != value:
                raise UsageError(f"{flag} is given twice: {given[flag]} and {value}. Keep one.")
        return name, command, words


app = typer.Typer(
    cls=_Commands,
    help="Finds and counts mitotic figures in H&E images, for research.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Places are strings, since a Path would fold the two slashes of a URI.
_DATA_HELP = "Folders of annotated fields, class folders of patches, or plain tissue."
Data = Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA_HELP)]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="pretrained, a bundle or a run folder.")
]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A folder that 'train' made.")]
Mpp = Annotated[float | None, typer.Option(help="Micrometres per pixel; overrules the files.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threshold = Annotated[
    float | None, typer.Option(metavar="P", help="The probability from which a cell counts.")
]
Atypical = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A model of atypical patches, as that head.")
]
_SEARCHERS = "ahba, cboa, optuna, random, ahba-paper, cboa-paper, boa-paper or none."
Searcher = Annotated[str | None, typer.Option(help=_SEARCHERS)]
_METRICS = "average_precision, auc, f1, balanced_accuracy, recall_at_precision or count_error."
Metric = Annotated[str | None, typer.Option(help=_METRICS)]
Minutes = Annotated[float | None, typer.Option(help="How long the search may take.")]
Scheduler = Annotated[str | None, typer.Option(help="asha or median, to stop poor trials.")]
Callbacks = Annotated[
    list[str] | None, typer.Option("--callback", help="tensorboard or mlflow, to log the trials.")
]
TrainingData = Annotated[list[str] | None, typer.Argument(metavar="[DATA]...", help=_DATA_HELP)]
Preset = Annotated[str | None, typer.Option(help="default, thorough, ahbatl or mnsc.")]
Base = Annotated[
    str | None,
    typer.Option("--from", metavar="MODEL", help="The model to adapt: pretrained, or none."),
]
ConfigFile = Annotated[str | None, typer.Option(help="A YAML file of settings.")]
Seed = Annotated[int | None, typer.Option(help="The seed of every random choice.")]
Classifier = Annotated[str | None, typer.Option(help="xgboost, dbn or ensemble.")]
Trials = Annotated[int | None, typer.Option(help="Trials for each classifier.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, as in resources.workers=8."),
]
Address = Annotated[
    str | None, typer.Option(metavar="RAY", help="A Ray cluster to work on: HOST:PORT, or auto.")
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="cpu|cuda", help="Where the networks run. By default, a GPU if one works."
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mitoray {mitoray.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[str, typer.Option(help="The run folder.")] = "mitoray-demo",
    device: Device = None,
) -> None:
    """Run the whole flow on a piece of real tissue."""
    mitoray.demo(out, device)


@app.command()
def download(
    name: Annotated[str, typer.Argument(metavar="SET", help="midogpp, which takes 65 GB.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where train/ and test/ go.")],
    tumour: Annotated[
        list[str] | None,
        typer.Option(metavar="WORD", help="Only tumour types with this word, such as breast."),
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Another server, with each file at URL/ID.")
    ] = None,
) -> None:
    """Fetch a public data set, ready to train on. Repeat the command to resume."""
    print(text.download(mitoray.download(name, folder, tumour=tumour or (), mirror=mirror)))


@app.command()
def inspect(
    data: Data,
    mpp: Mpp = None,
    draw: Annotated[str | None, typer.Option(help="A folder for pictures of the marks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check data, and count its images, cases and mitoses."""
    summary = mitoray.inspect(data, mpp=mpp, draw=draw)
    print(summary.model_dump_json(indent=1) if as_json else text.summary(summary))


@app.command()
def train(
    out: Annotated[str, typer.Option(help="The run folder: new, empty, or a run to resume.")],
    data: TrainingData = None,
    preset: Preset = None,
    base: Base = None,
    config: ConfigFile = None,
    settings: Settings = None,
    test: Annotated[list[str] | None, typer.Option(help="Other cases, to score the model.")] = None,
    searcher: Searcher = None,
    classifier: Classifier = None,
    trials: Trials = None,
    metric: Metric = None,
    minutes: Minutes = None,
    scheduler: Scheduler = None,
    callbacks: Callbacks = None,
    seed: Seed = None,
    mpp: Mpp = None,
    address: Address = None,
    device: Device = None,
) -> None:
    """Train and tune a model. Repeat the command to resume."""
    result = mitoray.train(
        data or (),
        out=out,
        preset=preset,
        base=base,
        config=config,
        set=_parse_settings(settings or []),
        test=test or (),
        searcher=searcher,
        classifier=classifier,
        trials=trials,
        metric=metric,
        minutes=minutes,
        scheduler=scheduler,
        callbacks=callbacks or (),
        seed=seed,
        mpp=mpp,
        address=address,
        device=device,
    )
    print(text.status(result))


@app.command()
def tune(
    run: RunFolder,
    config: ConfigFile = None,
    searcher: Searcher = None,
    classifier: Classifier = None,
    trials: Trials = None,
    metric: Metric = None,
    minutes: Minutes = None,
    scheduler: Scheduler = None,
    callbacks: Callbacks = None,
    settings: Settings = None,
    address: Address = None,
    device: Device = None,
) -> None:
    """Search on from a run's cache, and replace the bundle if that beats it."""
    changes = _parse_settings(settings or [])
    result = mitoray.tune(
        run,
        config=config,
        searcher=searcher,
        classifier=classifier,
        trials=trials,
        metric=metric,
        minutes=minutes,
        scheduler=scheduler,
        callbacks=callbacks or (),
        set=changes,
        address=address,
        device=device,
    )
    print(text.status(result))


@app.command()
def stop(run: RunFolder) -> None:
    """End the search that is at work on a run, and have it pack the best model so far."""
    mitoray.stop(run)
    log.info("It will finish the trials in hand, and then pack the best model so far.")


@app.command()
def crossval(
    out: Annotated[str, typer.Option(help="The folder for the report and the folds' runs.")],
    data: TrainingData = None,
    folds: Annotated[int | None, typer.Option(help="Folds of cases; by default, 5.")] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Leave out each value of this column of cases.csv."),
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="70:30", help="One split, with both parts scored.")
    ] = None,
    preset: Preset = None,
    base: Base = None,
    config: ConfigFile = None,
    settings: Settings = None,
    searcher: Searcher = None,
    classifier: Classifier = None,
    trials: Trials = None,
    metric: Metric = None,
    minutes: Minutes = None,
    seed: Seed = None,
    mpp: Mpp = None,
    address: Address = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train every stage without each fold in turn, and score all folds together."""
    result = mitoray.crossval(
        data or (),
        out=out,
        folds=folds,
        by=by,
        split=split,
        preset=preset,
        base=base,
        config=config,
        set=_parse_settings(settings or []),
        searcher=searcher,
        classifier=classifier,
        trials=trials,
        metric=metric,
        minutes=minutes,
        seed=seed,
        mpp=mpp,
        address=address,
        device=device,
    )
    print(result.model_dump_json(indent=1) if as_json else text.cross_validation(result))


@app.command()
def evaluate(
    model: Model,
    data: Data,
    mpp: Mpp = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Also score each value of this column of cases.csv."),
    ] = None,
    threshold: Threshold = None,
    report: Annotated[str | None, typer.Option(help="Where to write the HTML report.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on annotated data, and write a report."""
    result = mitoray.evaluate(
        model, data, mpp=mpp, by=by, threshold=threshold, report=report, device=device
    )
    if as_json:
        print(*text.notes(result.notes), sep="\n", file=sys.stderr)
    print(result.model_dump_json(indent=1) if as_json else text.evaluation(result))


@app.command()
def compare(
    first: Model,
    second: Model,
    data: Data,
    mpp: Mpp = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score two models on the same data, and show where they differ."""
    result = mitoray.compare(first, second, data, mpp=mpp, device=device)
    print(result.model_dump_json(indent=1) if as_json else text.comparison(result))


@app.command()
def calibrate(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(help="A new folder for the calibrated bundle.")],
    mpp: Mpp = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Refit a model to a few annotated fields of another lab."""
    result = mitoray.calibrate(model, data, out=out, mpp=mpp, device=device)
    print(result.model_dump_json(indent=1) if as_json else text.calibration(result))


@app.command()
def review(
    model: Model,
    out: Annotated[str, typer.Option(help="A new folder for the GeoJSON files.")],
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="[IMAGE_OR_FOLDER]...", help="Without any, the run's own fields."),
    ] = None,
    annotated: Annotated[
        bool, typer.Option("--annotated", help="They have marks: look for missing ones.")
    ] = False,
    count: Annotated[int, typer.Option(help="How many cells to ask about.")] = 100,
    mpp: Mpp = None,
    device: Device = None,
) -> None:
    """Export doubtful cells, or likely missing labels, to correct in QuPath."""
    batch = mitoray.review(
        model, data or (), out=out, annotated=annotated, count=count, mpp=mpp, device=device
    )
    _finish(batch, text.sheets(batch))


@app.command()
def detect(
    model: Model,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE_OR_FOLDER...")],
    out: Annotated[str, typer.Option(help="The folder for the results.")],
    mpp: Mpp = None,
    roi: Annotated[
        str | None, typer.Option(help="A file of outlines to keep to, or a folder of them.")
    ] = None,
    roi_class: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="A class of those that counts.")
    ] = None,
    hotspot_mm2: Annotated[float, typer.Option(help="The hotspot's area.")] = 2.0,
    threshold: Threshold = None,
    atypical: Atypical = None,
    address: Address = None,
    device: Device = None,
) -> None:
    """Find and count mitoses in images and slides. Repeat the command to resume."""
    batch = mitoray.detect(
        model,
        images,
        out=out,
        mpp=mpp,
        roi=roi,
        roi_classes=roi_class or (),
        hotspot_mm2=hotspot_mm2,
        threshold=threshold,
        atypical=atypical,
        address=address,
        device=device,
    )
    _finish(batch, text.counts(batch))


@app.command()
def recount(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder that 'detect' wrote.")],
) -> None:
    """Count again from marks that you have corrected in QuPath."""
    batch = mitoray.recount(folder)
    _finish(batch, text.counts(batch))


@app.command()
def classify(
    model: Model,
    patches: Annotated[list[str], typer.Argument(metavar="PATCH_OR_FOLDER...")],
    mpp: Mpp = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Judge the cell in the middle of each patch."""
    batch = mitoray.classify(model, patches, mpp=mpp, device=device)
    _finish(batch, text.classes_as_json(batch) if as_json else text.classes(batch))


@app.command()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Beyond loopback, set MITORAY_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    slides: Annotated[str | None, typer.Option(help="A folder of slides to review.")] = None,
    out: Annotated[str | None, typer.Option(help="The folder for their results.")] = None,
    atypical: Atypical = None,
    address: Address = None,
    device: Device = None,
) -> None:
    """Serve a model over HTTP, with a page in which to count and review slides."""
    mitoray.serve(model, host, port, address, device, atypical=atypical, slides=slides, out=out)


@app.command()
def status(run: RunFolder, as_json: AsJson = False) -> None:
    """Show a run's state, its stages, its trials so far and the best of them."""
    result = mitoray.status(run)
    print(result.model_dump_json(indent=1) if as_json else text.status(result))


@app.command()
def trials(run: RunFolder) -> None:
    """Print a run's trials as CSV."""
    print(mitoray.trials(run).to_csv(index=False, lineterminator="\n"), end="")


@app.command()
def models(run: RunFolder, as_json: AsJson = False) -> None:
    """List every model that a run has had."""
    stored = mitoray.models(run)
    print(text.models_as_json(stored) if as_json else text.models(stored))


@app.command()
def rollback(
    run: RunFolder,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL_ID]", help="Without one, the model that was last replaced."),
    ] = None,
) -> None:
    """Return a run to an earlier model."""
    print(text.status(mitoray.rollback(run, model)))


def _parse_settings(assignments: list[str]) -> dict[str, Any]:
    from mitoray.settings import parse_yaml

    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, written = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set {assignment}: has no value. Write --set KEY=VALUE.")
        value = parse_yaml(written, f"--set {assignment}")
        if values.setdefault(key.strip(), value) != value:
            raise UsageError(f"--set {key.strip()}: is given two values. Keep one.")
    return values


def _finish(batch: "Batch[Any]", output: str) -> None:
    if output:
        print(output)
    raise typer.Exit(1 if batch.failures else 0)


class _StderrHandler(logging.Handler):
    """Prints messages above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def _configure_process() -> None:
    """Makes the changes that only a process of mitoray's own may make."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so clean-up runs
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # These two remark on harmless oddities of a file. A real fault is raised.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")
    keep_freed_memory()
    if sys.platform == "darwin":  # see `openmp_threads`
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if set(sys.argv[1:2]) & {"detect", "classify", "evaluate", "compare", "calibrate", "review"}:
        # XGBoost imports scikit-learn where it can, which takes a second and serves only training.
        sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]


def main() -> None:
    _configure_process()
    try:
        app(prog_name="mitoray")
    except MitorayError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(
            f"Error: {error}. Check the path, its permissions and the free space.", file=sys.stderr
        )
        sys.exit(1)
