"""Makes an ensemble of cross-validated classifiers: blends, calibrates and fits them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mitoray.classifiers.kinds import SUFFIXES, TITLES, MemberKind, Parameters
from mitoray.cluster.workers import Workers
from mitoray.inference.bundle import Member, name_file
from mitoray.numerics import History, summarise_curve
from mitoray.training.config import PLAIN_ROWS
from mitoray.training.features import FeatureTable
from mitoray.training.stages import Output
from mitoray.training.trials import Objective

LINEAR: Parameters = {"penalty": 300.0, **PLAIN_ROWS}
LINEAR_SHARES = (0.0, 0.25, 0.5, 0.75)
LEAST_GAIN = 0.002
"""A few folds can agree on a smaller gain by chance."""

FEWEST_TO_RANK = 20
"""With fewer held-out cells of either class, the best model is merely the luckiest."""


@dataclass(frozen=True)
class ScoredMember:
    """A classifier that may become a member, with its logits for rows that it did not fit."""

    kind: MemberKind
    parameters: Parameters
    logits: np.ndarray
    weight: float = 1.0


@dataclass(frozen=True)
class Blend:
    """A weighted sum of classifiers."""

    table: FeatureTable
    members: Sequence[ScoredMember]

    @cached_property
    def scores(self) -> np.ndarray:
        """Each row's out-of-fold score."""
        return np.sum([m.weight * m.logits.astype(np.float64) for m in self.members], axis=0)

    @cached_property
    def fold_scores(self) -> np.ndarray:
        return np.array([self.table.score_fold(self.scores, fold) for fold in self.table.folds])

    @property
    def score(self) -> float:
        return float(self.fold_scores.mean())

    def beats(self, other: "Blend") -> bool:
        return is_clear_gain(self.fold_scores - other.fold_scores)

    def fit(self, workers: Workers) -> tuple[list[Member], Output]:
        """Fits the members to every row. Returns them, and their files and curves."""
        job = partial(_fit_member, Objective(self.table, workers.device))
        fits = workers.map("Fitting the classifiers", job, self.members, worth=1)
        members = []
        output = Output()
        for own, (model, history) in zip(self.members, fits, strict=True):
            name = name_file(own.kind, model, SUFFIXES[own.kind])
            output.files[name] = model
            if history:
                output.curves.setdefault(TITLES[own.kind], summarise_curve("Accuracy", history))
            columns = self.table.layout.columns(own.parameters["layer"], own.parameters["pool_um"])
            described = {"parameters": own.parameters, "columns": columns, "weight": own.weight}
            members.append(Member(kind=own.kind, file=name, **described))
        return members, output


def _fit_member(objective: Objective, member: ScoredMember) -> tuple[bytes, History]:
    history: History = []
    return objective.fit(member.kind, member.parameters, history=history), history


def choose_blend(
    table: FeatureTable, groups: Sequence[Sequence[ScoredMember]], linear: np.ndarray | None = None
) -> Blend:
    """Averages groups of members equally, with the best share of a linear model's logits."""

    def blend(linear_share: float) -> Blend:
        members = [
            replace(member, weight=(1 - linear_share) / len(groups) / len(group))
            for group in groups
            for member in group
        ]
        if linear is not None and linear_share:
            members.append(ScoredMember("linear", LINEAR, linear, linear_share))
        return Blend(table, members)

    shares = LINEAR_SHARES[:1] if linear is None else LINEAR_SHARES
    return max(map(blend, shares), key=lambda option: option.score)


def is_clear_gain(gains: np.ndarray) -> bool:
    """Tells whether the folds' mean gain exceeds its standard error, and is worth a change."""
    error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0
    return bool(gains.mean() > max(error, LEAST_GAIN))


def fit_calibration(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns Platt scaling's slope and intercept, kept rising so that no scores change order."""
    from sklearn.linear_model import LogisticRegression

    if labels.all() or not labels.any():
        return 1.0, 0.0
    fit = LogisticRegression().fit(scores[:, None], labels)
    return max(float(fit.coef_[0, 0]), 0.01), float(fit.intercept_[0])
