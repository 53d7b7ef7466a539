"""What a report says of a search: what it gained, what the bundle holds, and what mattered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mitoray.evaluation.charts import plot_search
from mitoray.inference.bundle import Manifest, Member
from mitoray.search.trials import UNTUNED, Trial

FEWEST_TO_EXPLAIN = 10


@dataclass(frozen=True)
class Stage:
    """A model on the way to the bundle, with its cross-validated scores."""

    title: str
    mean: float | None
    fold_scores: Sequence[float]

    @property
    def deviation(self) -> float | None:
        return float(np.std(self.fold_scores, ddof=1)) if len(self.fold_scores) > 1 else None


@dataclass(frozen=True)
class SearchSummary:
    """One classifier's search. `members` are the bundle's, each with the number of its trial."""

    kind: str
    trials: list[Trial]
    stopped: int
    chart: str
    untuned: Trial | None
    best: Trial
    members: list[tuple[int | None, Member]]
    importance: dict[str, float]

    @property
    def names(self) -> list[str]:
        """The parameters to show, those that mattered most first."""
        names = [name for _, member in self.members for name in member.parameters]
        return list(dict.fromkeys([*self.importance, *names]))


def summarise_searches(
    trials: Sequence[Trial], manifest: Manifest, metric: str
) -> list[SearchSummary]:
    searches = []
    for kind in dict.fromkeys(trial.classifier for trial in trials):
        own = [trial for trial in trials if trial.classifier == kind]
        scored = [trial for trial in own if trial.score is not None]
        if not scored:
            continue
        untuned = [trial for trial in scored if trial.searcher == UNTUNED]
        plain = next(
            (t for t in reversed(untuned) if not t.settings), untuned[0] if untuned else None
        )
        members = [member for member in manifest.ensemble.members if member.kind == kind]
        searches.append(
            SearchSummary(
                kind=kind,
                trials=scored,
                stopped=sum(trial.state == "stopped" for trial in own),
                chart=plot_search(scored, plain, metric[0].upper() + metric[1:]),
                untuned=plain,
                best=max(scored, key=lambda trial: trial.score or 0),
                members=[(_find_number(member, scored), member) for member in members],
                importance=measure_importance(scored),
            )
        )
    return searches


def _find_number(member: Member, trials: Sequence[Trial]) -> int | None:
    """Returns the trial that a member is, unless several variants have tried its parameters."""
    numbers = [trial.number for trial in trials if trial.parameters == member.parameters]
    return numbers[0] if len(numbers) == 1 else None


def list_stages(
    searches: Sequence[SearchSummary], manifest: Manifest, titles: dict[str, str]
) -> list[Stage]:
    """Returns each classifier's untuned and best trial, and then the model in the bundle."""
    stages = []
    for search in searches:
        for name, trial in ("Untuned", search.untuned), ("Best", search.best):
            if trial:
                title = f"{name} {titles[search.kind]}: trial {trial.number}"
                stages.append(Stage(title, trial.score, trial.fold_scores))
    origin = manifest.origin
    return [*stages, Stage("Delivered model", origin.search_score, origin.fold_scores)]


def measure_importance(trials: Sequence[Trial]) -> dict[str, float]:
    """Returns each varied setting's share of the differences between trials, by a random forest."""
    from sklearn.ensemble import RandomForestRegressor

    rows = [trial.settings | trial.parameters for trial in trials]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _rank([row.get(name) for row in rows]) for name in names}
    varied = {name: column for name, column in columns.items() if column.any()}
    if len(trials) < FEWEST_TO_EXPLAIN or not varied:
        return {}
    forest = RandomForestRegressor(100, min_samples_leaf=2, max_features=0.5, random_state=0)
    forest.fit(np.transpose(list(varied.values())), _rank([trial.score for trial in trials]))
    shares = zip(varied, forest.feature_importances_.tolist(), strict=True)
    return dict(sorted(shares, key=lambda pair: -pair[1]))


def _rank(values: list[Any]) -> np.ndarray:
    are_numbers = all(isinstance(value, int | float) for value in values)
    return np.unique(values if are_numbers else list(map(str, values)), return_inverse=True)[1]
