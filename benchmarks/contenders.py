"""Our searchers and their peers, each as a function from a problem to the losses that it tried."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optuna
from problems import Config, Problem

from mitoray.search import AHBA, CBOA, PaperAHBA, PaperBOA, PaperCBOA, RandomSearch
from mitoray.search.swarm import FLIGHTS, LEGS, Axis, Screened, Swarm

Space = dict[str, Axis]
Objective = Callable[[Config], float]
optuna.logging.set_verbosity(optuna.logging.ERROR)


class ScreenedRandom(Screened):
    """The same surrogate on as many uniform points: what is left without the swarm."""

    def _fly(self, agent: int) -> np.ndarray:
        points = self._anywhere(FLIGHTS * LEGS)
        with self.surrogate.one_thread():
            acquisition = self.surrogate.acquisition()
            return self._first_new(
                points[np.argsort(-acquisition(points))] if acquisition else points
            )


def suggested(trial: optuna.Trial, space: Space) -> Config:
    def value(name: str, axis: Axis) -> Any:
        if axis.options:
            return trial.suggest_categorical(name, axis.options)
        if axis.whole:
            return trial.suggest_int(name, int(axis.low), int(axis.high), log=axis.log)
        return trial.suggest_float(name, axis.low, axis.high, step=axis.step, log=axis.log)

    return {name: value(name, axis) for name, axis in space.items()}


def _swarm(kind: type[Swarm], space: Space, objective: Objective, trials: int, seed: int) -> None:
    swarm = kind(len(space), seed, budget=trials, axes=list(space.values()))
    for _ in range(trials):
        move = swarm.ask()
        shares = zip(space.items(), move.point, strict=True)
        swarm.tell(move, objective({name: axis.decode(share) for (name, axis), share in shares}))


def _optuna(sampler: Any, space: Space, objective: Objective, trials: int, seed: int) -> None:
    study = optuna.create_study(sampler=sampler(seed=seed))
    study.optimize(lambda trial: objective(suggested(trial, space)), trials)


CONTENDERS = {
    "AHBA": partial(_swarm, AHBA),
    "CBOA": partial(_swarm, CBOA),
    "Optuna GP": partial(_optuna, optuna.samplers.GPSampler),
    "Screened random": partial(_swarm, ScreenedRandom),
    "Optuna TPE": partial(_optuna, optuna.samplers.TPESampler),
    "Optuna CMA-ES": partial(_optuna, optuna.samplers.CmaEsSampler),
    "Random": partial(_swarm, RandomSearch),
    "AHBA as printed": partial(_swarm, PaperAHBA),
    "CBOA as printed": partial(_swarm, PaperCBOA),
    "BOA as printed": partial(_swarm, PaperBOA),
}


def losses(contender: str, problem: Problem, trials: int, seed: int) -> list[float]:
    tried, rng = [], np.random.default_rng(seed)

    def objective(config: Config) -> float:
        tried.append(problem.loss(config))
        return tried[-1] + rng.normal(0, problem.noise)

    CONTENDERS[contender](problem.space, objective, trials, seed)
    return tried
