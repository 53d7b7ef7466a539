"""The searcher that Tune sees: it stands between Tune and any other, and keeps the journal."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.tune.search import Searcher

from mitoray.classifiers.kinds import Kind, Parameters
from mitoray.cluster.pool import ATTEMPTS
from mitoray.domains import Space, assemble, list_axes, locate
from mitoray.progress import log
from mitoray.search.adapter import STEP
from mitoray.search.swarm import Screened
from mitoray.search.trials import UNTUNED, Pruner, Trial, running_means
from mitoray.training.config import SWARMS, SearchSettings
from mitoray.training.plugins import MODE, SCORE, Plugins
from mitoray.training.trials import Journal, TrialResult, lies_in


@dataclass(frozen=True)
class Request:
    """So many trials of one classifier, unless the search `is_over` sooner."""

    kind: Kind
    untuned: Parameters
    space: Space
    count: int
    search: SearchSettings
    seed: int = 0
    plugins: Plugins = field(default_factory=Plugins)
    is_over: Callable[[], bool] = lambda: False


@dataclass
class _Proposal:
    """A trial that is not yet in the journal. `name` is what its searcher knows it by."""

    name: str
    label: str
    parameters: Parameters
    deaths: int = 0


class JournalledSearcher(Searcher):
    """Tells a request's searcher of the journal's trials, and writes each new one there.

    The untuned trial comes first if the journal lacks it, and is never stopped. A trial whose
    worker dies is proposed again: Tune's own retries miss one that dies as it takes a trial over.
    """

    def __init__(self, journal: Journal, request: Request) -> None:
        super().__init__(metric=SCORE, mode=MODE)
        self.journal, self.request, self.due = journal, request, request.count
        self.pruner = Pruner()
        self.in_flight: dict[str, _Proposal] = {}
        self.orphans: list[_Proposal] = []
        self.listeners: list[Callable[[], object]] = []
        self.fault: Exception | None = None
        kind, search = request.kind, request.search
        self.best = max((own.score or 0 for own in journal.list_finished(kind)), default=0)
        first = journal.find(kind, request.untuned)
        self.untuned_due = first is None
        # A surrogate learns from anyone's trials. The searchers for comparison see only their own.
        sees_all = issubclass(SWARMS.get(search.name, Screened), Screened)
        known = [
            trial
            for trial in journal.trials
            if trial.classifier == kind
            and (sees_all or trial is first or trial.searcher == search.label)
        ]
        # A resumed search must not draw the points that it drew before.
        seed = (request.seed + 1_000_003 * sum(trial is not first for trial in known)) % 2**32
        axes = list_axes(request.space)  # some searchers refuse options of mixed types
        self.inner: Any = request.plugins.make_searcher(search, axes, seed) if axes else None
        for trial in known:
            self.pruner.add(trial.fold_scores)
            self._tell_unasked(trial)

    def _tell_unasked(self, trial: Trial) -> None:
        """Tells the searcher of a trial that it did not propose, if it can take one."""
        space = self.request.space
        if not space or not lies_in(trial, space, self.request.untuned):
            return
        means = running_means(trial.fold_scores)
        point = locate(space, trial.parameters)
        with suppress(NotImplementedError, ValueError):  # the second for a value between its steps
            self.inner.add_evaluated_point(
                point, means[-1] if means else 0, not means, trial.score is None, means
            )

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        proposal = self.orphans.pop(0) if self.orphans else self._propose(trial_id)
        if proposal is None:
            return None if self.in_flight else Searcher.FINISHED
        self.in_flight[trial_id] = proposal
        is_stoppable = proposal.label != UNTUNED
        is_pruned = is_stoppable and self.request.search.stop_early
        return {
            "kind": self.request.kind,
            "settings": self.journal.settings,
            "parameters": proposal.parameters,
            "is_stoppable": is_stoppable,
            "prune_below": self.pruner.prune_below() if is_pruned else [],
        }

    def _propose(self, name: str) -> _Proposal | None:
        request = self.request
        if self.untuned_due:
            self.untuned_due, self.due = False, self.due - 1
            return _Proposal(name, UNTUNED, request.untuned)
        if self.due <= 0 or request.is_over():
            self.due = 0
            return None
        if not isinstance(drawn := self.inner.suggest(name), dict):
            return None
        self.due -= 1
        parameters = request.untuned | assemble(request.space, drawn)
        return _Proposal(name, request.search.label, parameters)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        proposal = self.in_flight.pop(trial_id)
        try:
            if result and not error:
                self._record(proposal, result["end"])
            else:
                self._count_death(proposal)
        except Exception as fault:  # Tune would bury it in an error of its own
            self.fault = fault

    def _count_death(self, proposal: _Proposal) -> None:
        proposal.deaths += 1
        if proposal.deaths < ATTEMPTS:
            log.warning("A worker died. Its trial runs again.")
            self.orphans.append(proposal)
        else:
            self._record(proposal, "its worker died")

    def _record(self, proposal: _Proposal, end: TrialResult | str | Exception) -> None:
        if isinstance(end, Exception):
            raise end
        trial = self.journal.add(self.request.kind, proposal.label, proposal.parameters, end)
        if trial.score is not None and trial.score > self.best:
            self.best = trial.score
            log.info(
                f"Trial {trial.number} is the best {trial.classifier} so far: {self.best:.4f}."
            )
        self.pruner.add(trial.fold_scores)
        if proposal.label == UNTUNED:
            self._tell_unasked(trial)
        else:
            self._answer(proposal.name, trial)
        for listener in self.listeners:
            listener()

    def _answer(self, name: str, trial: Trial) -> None:
        means = enumerate(running_means(trial.fold_scores), start=1)
        steps = [{SCORE: mean, STEP: step} for step, mean in means]
        for step in steps[:-1]:
            self.inner.on_trial_result(name, step)
        self.inner.on_trial_complete(name, steps[-1] if steps else None, error=not steps)

    def save(self, checkpoint_path: str) -> None:
        """Does nothing: the journal is the record."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher into a snapshot that nothing reads
