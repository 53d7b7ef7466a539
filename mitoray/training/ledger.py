"""Stands between Tune and the swarm: replays the journal, and writes each new trial to it."""

from collections.abc import Callable
from typing import Any

from ray.tune.search import Searcher

from mitoray.classifiers.settings import Kind, Parameters
from mitoray.search.adapter import STEP, SwarmSearch
from mitoray.search.axes import Axis
from mitoray.search.screening import Screened
from mitoray.search.settings import SWARMS, SearchSettings
from mitoray.search.space import domain_of
from mitoray.search.stopping import Standings, running_means
from mitoray.search.trials import UNTUNED
from mitoray.training.journal import Journal


class Ledger(Searcher):
    """The untuned trial comes first if the journal lacks it, and is never stopped early."""

    def __init__(
        self,
        journal: Journal,
        kind: Kind,
        untuned: Parameters,
        space: dict[str, Axis],
        search: SearchSettings,
        seed: int,
    ) -> None:
        super().__init__(metric="score", mode="max")
        self.journal, self.kind, self.untuned, self.search = journal, kind, untuned, search
        self.standings = Standings()
        self.in_flight: dict[str, tuple[str, Parameters]] = {}
        self.advance: Callable[[], object] = lambda: None
        self.fault: Exception | None = None
        first, algorithm = journal.find(kind, untuned), SWARMS[search.name]
        self.untuned_due = first is None
        # A surrogate learns from anyone's trials. The searchers for comparison see only their own.
        known = [
            trial
            for trial in journal.trials
            if trial.classifier == kind
            and (
                issubclass(algorithm, Screened) or trial is first or trial.searcher == search.label
            )
        ]
        self.swarm = SwarmSearch(
            {name: domain_of(axis) for name, axis in space.items()},
            metric="score",
            mode="max",
            # A resumed search must not draw the points that it drew before.
            seed=seed + 2**31 * sum(trial is not first for trial in known),
            points_to_evaluate=[] if first else [untuned],
            algorithm=algorithm,
            **search.options(),
        )
        for trial in known:
            means = running_means(trial.fold_scores)
            self.standings.add(trial.fold_scores)
            self.swarm.add_evaluated_point(
                trial.parameters, means[-1] if means else 0, not means, trial.score is None, means
            )

    def suggest(self, trial_id: str) -> dict[str, Any]:
        parameters = self.untuned | self.swarm.suggest(trial_id)
        label, self.untuned_due = UNTUNED if self.untuned_due else self.search.label, False
        self.in_flight[trial_id] = label, parameters
        stoppable = self.search.stop_early and label != UNTUNED
        bars = self.standings.bars() if stoppable else []
        return {"kind": self.kind, "parameters": parameters, "bars": bars}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        end = "its worker died" if error or not result else result["end"]
        if isinstance(end, Exception):
            self.fault = end
            return
        try:
            trial = self.journal.add(self.kind, *self.in_flight.pop(trial_id), end)
        except Exception as fault:  # Tune would bury it in an error of its own
            self.fault = fault
            return
        self.standings.add(trial.fold_scores)
        means = enumerate(running_means(trial.fold_scores), start=1)
        steps = [{"score": mean, STEP: step} for step, mean in means]
        for step in steps[:-1]:
            self.swarm.on_trial_result(trial_id, step)
        self.swarm.on_trial_complete(trial_id, steps[-1] if steps else None)
        self.advance()

    def save(self, checkpoint_path: str) -> None:
        """The journal is the record."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher into a snapshot that nothing reads
