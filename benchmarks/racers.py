"""The searches that race.py times: `racers.py RACER RUN OUT TRIALS`.

Each starts with the untuned parameters, and writes a file with the score of every trial to OUT.
"""

import json
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

from mitoray.classifiers.kinds import ClassifierSettings
from mitoray.cluster.connection import start_embedded_ray
from mitoray.cluster.workers import Workers
from mitoray.device import cpu_count, reserve_cpus
from mitoray.models.config import taken
from mitoray.storage import write_atomically
from mitoray.training.config import SearchSettings
from mitoray.training.features import Extractor, Study
from mitoray.training.run import Run
from mitoray.training.selection import read_study, search_on_ray
from mitoray.training.trials import PLAIN_ROWS, Journal, Objective, trial_space, untuned

UNTUNED = untuned(ClassifierSettings(), "xgboost")


def record(out: Path, name: object, score: float | None) -> None:
    write_atomically(out / f"trial-{name}.json", json.dumps({"score": score}))


def ours(study: Study, out: Path, trials: int) -> None:
    with Workers(None) as workers:
        search_on_ray(workers, study, Journal(out), "xgboost", UNTUNED, SearchSettings(), trials)


def cross_validated(config: dict[str, Any], study: Study, out: Path) -> dict[str, float]:
    from ray import tune
    from sklearn.model_selection import cross_val_predict
    from xgboost import XGBClassifier

    from mitoray.classifiers.trees import BINS

    parameters = UNTUNED | config
    own = {name: value for name, value in parameters.items() if name not in PLAIN_ROWS}
    trees = own.pop("trees")
    chances = cross_val_predict(
        XGBClassifier(n_estimators=trees, max_bin=BINS, n_jobs=1, random_state=study.seed, **own),
        taken(study.features, study.columns(parameters)),
        study.labels,
        cv=[(fold.fitted, fold.predicted) for fold in study.folds],
        params={"sample_weight": study.weights(slice(None), parameters)},
        method="predict_proba",
    )[:, 1]
    score = float(np.mean([study.fold_score(chances, fold) for fold in study.folds]))
    record(out, tune.get_context().get_trial_id(), score)
    return {"score": score}


def stock(study: Study, out: Path, trials: int) -> None:
    """Tune as its tutorials have it."""
    with start_embedded_ray(), tempfile.TemporaryDirectory() as storage:
        from optuna.samplers import TPESampler
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        from mitoray.search.adapter import domain_of

        space = {k: domain_of(axis) for k, axis in trial_space("xgboost", study.layout).items()}
        first = [{name: UNTUNED[name] for name in space}]
        search = OptunaSearch(sampler=TPESampler(seed=study.seed), points_to_evaluate=first)
        tune.Tuner(
            tune.with_parameters(cross_validated, study=study, out=out.absolute()),
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="score", mode="max", search_alg=search, num_samples=trials
            ),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()


def in_process(study: Study, out: Path, trials: int) -> None:
    """Optuna's default sampler and pruner on our objective, with a thread for each core."""
    import optuna
    from contenders import suggested

    space, threads, own = trial_space("xgboost", study.layout), cpu_count(), threading.local()
    reserve_cpus(1)

    def score(trial: optuna.Trial) -> float:
        objective = vars(own).setdefault("objective", Objective(study))
        for fold, progress in enumerate(
            objective.folds("xgboost", UNTUNED | suggested(trial, space))
        ):
            trial.report(mean := float(np.mean(progress.fold_scores)), fold)
            if not progress.complete and trial.should_prune():
                record(out, trial.number, None)
                raise optuna.TrialPruned
        record(out, trial.number, mean)
        return mean

    sampler = optuna.samplers.TPESampler(seed=study.seed)
    search = optuna.create_study(sampler=sampler, direction="maximize")
    search.enqueue_trial({name: UNTUNED[name] for name in space})
    search.optimize(score, trials, n_jobs=threads)


def cached_study(folder: Path) -> Study:
    return read_study(Extractor(Run(folder), Run(folder).record().plan(), Workers(None)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    racer = {"mitoray": ours, "stock": stock, "optuna": in_process}[sys.argv[1]]
    racer(cached_study(Path(sys.argv[2])), Path(sys.argv[3]), int(sys.argv[4]))
