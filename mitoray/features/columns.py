"""Which columns of the features come from which layer and pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ALL = "all"
Columns = tuple[tuple[int, int, int], ...]
"""Ranges, as start, stop and step. None at all stands for every column."""


def taken(features: np.ndarray, columns: Columns) -> np.ndarray:
    if not columns:
        return features
    return np.concatenate([features[:, slice(*part)] for part in columns], axis=1)


@dataclass(frozen=True)
class Layout:
    """Layer after layer, each channel with its pools side by side; then the neck's, if any."""

    layers: Sequence[int] = ()
    channels: Sequence[int] = ()
    pools_um: Sequence[float] = ()
    width: int = 0

    def columns(self, layer: object, pool_um: object) -> Columns:
        """Of one layer or `ALL`, and of one pool or `ALL`. The neck's are always among them."""
        if layer == pool_um == ALL:
            return ()
        count = len(self.pools_um)
        first, step = (0, 1) if pool_um == ALL else (self.pools_um.index(pool_um), count)
        edges = (count * np.cumsum([0, *self.channels])).tolist()
        parts = [
            (start + first, stop, step)
            for own, start, stop in zip(self.layers, edges, edges[1:], strict=False)
            if layer in (ALL, own)
        ]
        return (*parts, (edges[-1], self.width, 1)) if edges[-1] < self.width else tuple(parts)
