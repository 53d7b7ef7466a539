"""Splits that never divide a case."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mitoray.data.samples import Patch, Sample

Unit = Literal["case", "image"]


@dataclass(frozen=True)
class Folds:
    """Sets of cases; of images when the cases are too few; or none, when those are too."""

    unit: Unit
    groups: Sequence[Sequence[str]] = ()

    def find(self, sample: Sample) -> int | None:
        """Returns the fold that holds a sample, if any does."""
        name = _name_group(sample, self.unit)
        return next((index for index, group in enumerate(self.groups) if name in group), None)

    def __contains__(self, sample: Sample) -> bool:
        return self.find(sample) is not None


def split(samples: Sequence[Sample], most: int, seed: int, unit: Unit | None = None) -> Folds:
    """Makes as many folds as can each be scored, up to `most`, if that is at least two.

    Without a `unit`, it splits by case if it can, and else by image.
    """
    if unit is None:
        by_case = split(samples, most, seed, "case")
        return by_case if by_case.groups else split(samples, most, seed, "image")
    names = [_name_group(sample, unit) for sample in samples]
    positives = [len(sample.positives_um) for sample in samples]
    with_negatives = {
        name
        for name, sample in zip(names, samples, strict=True)
        if not isinstance(sample, Patch) or len(sample.negatives_um)
    }
    for count in range(most, 1, -1):
        groups = deal_folds(names, positives, count, seed)
        if len(groups) > 1 and not any(map(with_negatives.isdisjoint, groups)):
            return Folds(unit, groups)
    return Folds(unit)


def set_aside(
    samples: Sequence[Sample], share: float, seed: int, unit: Unit | None = None
) -> Folds:
    """Returns one fold with about `share` of the positives, or none if none would be left."""
    folds = split(samples, max(2, round(1 / share)) if share else 0, seed, unit)
    return Folds(folds.unit, folds.groups[-1:])


def deal_folds(
    names: Sequence[str], positives: Sequence[int], count: int, seed: int
) -> list[list[str]]:
    """Deals groups into at most `count` folds with similar numbers of positives, none without.

    `names` and `positives` have an entry for each image. The fold with the most comes first.
    """
    weight: Counter[str] = Counter()
    for name, number in zip(names, positives, strict=True):
        weight[name] += number
    size = Counter(names)
    count = max(1, min(count, sum(number > 0 for number in weight.values())))
    # The heaviest go first, blurred so that another seed gives another split.
    factors = np.random.default_rng(seed).uniform(0.6, 1.4, len(size))
    blur = dict(zip(sorted(size), factors, strict=True))
    held, filled = np.zeros(count), np.zeros(count)
    folds: list[set[str]] = [set() for _ in range(count)]
    for name in sorted(size, key=lambda name: (-weight[name] * blur[name], blur[name])):
        fold = np.lexsort((filled, held))[0] if weight[name] else filled.argmin()
        folds[fold].add(name)
        held[fold] += weight[name]
        filled[fold] += size[name]
    return [sorted(folds[fold]) for fold in np.argsort(-held, kind="stable")]


def _name_group(sample: Sample, unit: Unit) -> str:
    return sample.case if unit == "case" else sample.digest
