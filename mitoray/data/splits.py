"""Splits that never divide a case."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mitoray.data.records import Sample


def balanced_folds(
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
    return balanced_folds(cases, mitoses, count, seed)


def spare_cases(samples: Sequence[Sample], share: float, seed: int) -> set[str]:
    """Cases with about `share` of the mitoses; none if that would leave no mitosis behind."""
    folds = case_folds(samples, max(2, round(1 / share)), seed)
    return folds[-1] if len(folds) > 1 else set()
