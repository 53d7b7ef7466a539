"""Which images score a trial, and which may fine-tune the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mitoray.data.records import Dataset, Sample
from mitoray.data.splits import balanced_folds
from mitoray.training.config import Config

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


def plan_folds(data: Dataset, config: Config) -> Folds:
    """With fine-tuning, the folds cover only a share of the data, which it then never sees."""
    samples, count, seed = data.scored, config.search.folds, config.seed
    if not config.finetune.epochs:
        return split(samples, count, seed)
    shares = split(samples, round(1 / config.finetune.scoring_share), seed)
    last = shares.groups[-1:]
    spared = [sample for sample in samples if last and _group(sample, shares.unit) in last[0]]
    return Folds(shares.unit, _deal(spared, shares.unit, count, seed) or last)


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
        folds = balanced_folds(groups, mitoses, count, seed)
        if len(folds) > 1 and all(fold & with_negatives for fold in folds):
            return folds
    return []
