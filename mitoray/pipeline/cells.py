"""Candidates on their way through the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mitoray.segment.candidates import Candidates


@dataclass(frozen=True)
class Cells:
    """A row for each. The classifier trades `patches` for `chances` and `offsets`."""

    points_um: np.ndarray
    logits: np.ndarray
    radii_um: np.ndarray
    patches: np.ndarray
    chances: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, found: Candidates, radii_um: np.ndarray, patches: np.ndarray) -> "Cells":
        unknown = np.full(len(found), np.nan)
        return cls(found.points_um, found.logits, radii_um, patches, unknown, unknown)

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, which: np.ndarray | slice) -> "Cells":
        return Cells(*(column[which] for column in vars(self).values()))

    @property
    def candidates(self) -> Candidates:
        return Candidates(self.points_um, self.logits)

    def judged(self, chances: np.ndarray, offsets: np.ndarray) -> "Cells":
        return replace(self, patches=np.empty((len(self), 0)), chances=chances, offsets=offsets)
