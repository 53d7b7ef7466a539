"""Splits that never divide a case."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mitoray.data.samples import Sample


def deal_folds(
    groups: Sequence[str], positives: Sequence[int], count: int, seed: int
) -> list[set[str]]:
    """Deals groups into at most `count` folds with similar numbers of positives, none without.

    `groups` and `positives` have an entry for each image. The fold with the most comes first.
    """
    weight: Counter[str] = Counter()
    for group, number in zip(groups, positives, strict=True):
        weight[group] += number
    size = Counter(groups)
    count = max(1, min(count, sum(number > 0 for number in weight.values())))
    # The heaviest go first, blurred so that another seed gives another split.
    blur = dict(
        zip(sorted(size), np.random.default_rng(seed).uniform(0.6, 1.4, len(size)), strict=True)
    )
    held, filled = np.zeros(count), np.zeros(count)
    folds: list[set[str]] = [set() for _ in range(count)]
    for group in sorted(size, key=lambda g: (-weight[g] * blur[g], blur[g])):
        fold = np.lexsort((filled, held))[0] if weight[group] else filled.argmin()
        folds[fold].add(group)
        held[fold] += weight[group]
        filled[fold] += size[group]
    return [folds[fold] for fold in np.argsort(-held, kind="stable")]


def case_folds(samples: Sequence[Sample], count: int, seed: int) -> list[set[str]]:
    cases, mitoses = [s.case for s in samples], [len(s.mitoses_um) for s in samples]
    return deal_folds(cases, mitoses, count, seed)


def choose_spare_cases(samples: Sequence[Sample], share: float, seed: int) -> set[str]:
    """Cases with about `share` of the mitoses; none if that would leave no mitosis behind."""
    folds = case_folds(samples, max(2, round(1 / share)), seed)
    return folds[-1] if len(folds) > 1 else set()


Unit = Literal["case", "image"]


def _group(sample: Sample, unit: Unit) -> str:
    return sample.case if unit == "case" else sample.digest


@dataclass(frozen=True)
class Folds:
    """Sets of cases; of images when the cases are too few; or none, when those are too."""

    unit: Unit
    groups: list[set[str]]

    def holds(self, fold: int, sample: Sample) -> bool:
        return _group(sample, self.unit) in self.groups[fold]

    def scores(self, sample: Sample) -> bool:
        return any(self.holds(fold, sample) for fold in range(len(self.groups)))


def split(samples: Sequence[Sample], most: int, seed: int) -> Folds:
    units: tuple[Unit, ...] = ("case", "image")
    for unit in units:
        if groups := _deal(samples, unit, most, seed):
            return Folds(unit, groups)
    return Folds("image", [])


def _deal(samples: Sequence[Sample], unit: Unit, most: int, seed: int) -> list[set[str]]:
    """As many folds as can each be scored, if that is at least two."""
    groups = [_group(sample, unit) for sample in samples]
    mitoses = [len(sample.mitoses_um) for sample in samples]
    with_negatives = {
        _group(sample, unit)
        for sample in samples
        if not sample.is_patch or len(sample.lookalikes_um)
    }
    for count in range(most, 1, -1):
        folds = deal_folds(groups, mitoses, count, seed)
        if len(folds) > 1 and all(fold & with_negatives for fold in folds):
            return folds
    return []
