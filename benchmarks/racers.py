"""The searches that race.py times: `racers.py OUT RACER SOURCE TRIALS SEED`.

SOURCE is a run, or for a pipeline's search a folder of patches. Each search writes a file with the
score of every trial below OUT. Those on a table start with the untuned parameters.
"""

import json
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

import mitoray
from mitoray.classifiers.kinds import ClassifierSettings, Parameters
from mitoray.cluster.connection import start_embedded_ray
from mitoray.cluster.workers import Workers
from mitoray.device import cpu_count, reserve_cpus
from mitoray.domains import Domain, list_extremes, make_tune_space
from mitoray.inference.bundle import open_bundle
from mitoray.storage import write_atomically
from mitoray.training.config import DEFAULT_SPACE, PLAIN_ROWS, Config, SearchSettings
from mitoray.training.features import FeatureTable
from mitoray.training.run import Run
from mitoray.training.selection import ModelSelection, SearchStage
from mitoray.training.stages import Context
from mitoray.training.trials import Journal, Objective, make_space

UNTUNED = ClassifierSettings().untuned("xgboost") | PLAIN_ROWS
FROM_IMAGENET = {"from": "none", "classifier.name": "xgboost", "backbone.orientations": 1}
PIPELINE_SPACE = {
    "backbone.name": {"choice": ["resnet18.a1_in1k", "resnet50.a1_in1k"]},
    "backbone.mpp": {"choice": [0.25, 0.35, 0.5]},
} | {key: domain for key, domain in DEFAULT_SPACE.items() if ".xgboost." in key}


def record(out: Path, name: object, score: float | None, parameters: Parameters) -> None:
    trial = {"score": score, "parameters": parameters}
    write_atomically(out / f"trial-{name}.json", json.dumps(trial))


def open_selection(folder: Path, workers: Workers) -> ModelSelection:
    context = Context(Run(folder), Run(folder).record(), workers)
    inputs = context.read_outputs(SearchStage.inputs)
    return ModelSelection(inputs, context, Config())


def ours(selection: ModelSelection, out: Path, trials: int) -> None:
    selection.journal = Journal(out)
    selection.run_trials({"xgboost": trials - 1})


def cross_validated(config: dict[str, Any], table: FeatureTable, out: Path) -> dict[str, float]:
    from ray import tune
    from sklearn.model_selection import cross_val_predict
    from xgboost import XGBClassifier

    from mitoray.classifiers.trees import BINS

    parameters = UNTUNED | config
    own = {name: value for name, value in parameters.items() if name not in PLAIN_ROWS}
    trees = own.pop("trees")
    chances = cross_val_predict(
        XGBClassifier(n_estimators=trees, max_bin=BINS, n_jobs=1, random_state=table.seed, **own),
        table.select(slice(None), parameters).astype(np.float32),
        table.labels,
        cv=[(fold.fitted, fold.predicted) for fold in table.folds],
        params={"sample_weight": table.weigh(slice(None), parameters)},
        method="predict_proba",
    )[:, 1]
    score = float(np.mean([table.score_fold(chances, fold) for fold in table.folds]))
    record(out, tune.get_context().get_trial_id(), score, parameters)
    return {"score": score}


def stock(table: FeatureTable, out: Path, trials: int) -> None:
    """Tune as its tutorials have it."""
    with start_embedded_ray(), tempfile.TemporaryDirectory() as storage:
        from optuna.samplers import TPESampler
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        space = make_tune_space(make_space("xgboost", table.layout, SearchSettings()))
        first = [{name: UNTUNED[name] for name in space}]
        search = OptunaSearch(sampler=TPESampler(seed=table.seed), points_to_evaluate=first)
        tune.Tuner(
            tune.with_parameters(cross_validated, table=table, out=out.absolute()),
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="score", mode="max", search_alg=search, num_samples=trials
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()


def suggest(trial: Any, name: str, domain: Domain) -> Any:
    """Draws from a domain with Optuna alone, which must not pay for importing Ray."""
    (word,), extremes = domain, list_extremes(domain)
    if word == "choice":
        return trial.suggest_categorical(name, extremes)
    draw = trial.suggest_int if word.endswith("int") else trial.suggest_float
    return draw(name, *extremes, log="log" in word)


def in_process(table: FeatureTable, out: Path, trials: int) -> None:
    """Optuna's default sampler and pruner on our objective, with a thread for each core."""
    import optuna

    space = make_space("xgboost", table.layout, SearchSettings())
    threads, own = cpu_count(), threading.local()
    reserve_cpus(1)

    def score(trial: optuna.Trial) -> float:
        objective = vars(own).setdefault("objective", Objective(table))
        parameters = UNTUNED | {name: suggest(trial, name, space[name]) for name in space}
        scores = []
        logits = np.zeros(len(table.labels), np.float32)
        for fold in range(len(table.folds)):
            scores.append(objective.score_fold("xgboost", parameters, fold, logits))
            trial.report(mean := float(np.mean(scores)), fold)
            if fold + 1 < len(table.folds) and trial.should_prune():
                record(out, trial.number, None, parameters)
                raise optuna.TrialPruned
        record(out, trial.number, mean, parameters)
        return mean

    sampler = optuna.samplers.TPESampler(seed=table.seed)
    search = optuna.create_study(sampler=sampler, direction="maximize")
    search.enqueue_trial({name: UNTUNED[name] for name in space})
    search.optimize(score, trials, n_jobs=threads)


def search_table(racer: str, run: Path, out: Path, trials: int) -> None:
    with Workers(None) as workers:
        if racer == "table":
            workers.launch()  # as `tune` does
            ours(open_selection(run, workers), out, trials)
        else:
            table = open_selection(run, workers).table
            {"stock": stock, "optuna": in_process}[racer](table, out, trials)


def wrap_training(data: Path, out: Path, trials: int, seed: int) -> None:
    """Optuna around `train`. All trials use one run folder, and so share its cache."""
    import optuna

    def score(trial: optuna.Trial) -> float | None:
        drawn = {key: suggest(trial, key, domain) for key, domain in PIPELINE_SPACE.items()}
        mitoray.train(data, out=out, set=FROM_IMAGENET | drawn, searcher="none", seed=seed)
        return open_bundle(out).manifest.origin.search_score

    sampler = optuna.samplers.TPESampler(seed=seed)
    optuna.create_study(sampler=sampler, direction="maximize").optimize(score, trials)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    out, racer, source = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    trials, seed = map(int, sys.argv[4:])
    if racer == "pipeline":
        settings = FROM_IMAGENET | {"search.space": PIPELINE_SPACE}
        mitoray.train(source, out=out, set=settings, trials=trials, seed=seed)
    elif racer == "wrapped":
        wrap_training(source, out, trials, seed)
    else:
        search_table(racer, source, out / "search" / racer, trials)


if __name__ == "__main__":
    main()
