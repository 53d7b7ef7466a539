"""Overlapping tiles, whose cores cover an image exactly once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """A tile along one axis: it reads `start:stop`, and answers for `core_start:core_stop`."""

    start: int
    stop: int
    core_start: int
    core_stop: int

    @property
    def read(self) -> slice:
        return slice(self.start, self.stop)

    def core(self, stride: int) -> slice:
        """The core, in cells of `stride` pixels from the start of the image."""
        return slice(self.core_start // stride, self.core_stop // stride)

    def core_in_tile(self, stride: int) -> slice:
        return slice(
            (self.core_start - self.start) // stride, (self.core_stop - self.start) // stride
        )


def spans(length: int, core: int, margin: int) -> list[Span]:
    if length <= core + 2 * margin:
        return [Span(0, length, 0, length)]
    return [
        Span(max(0, at - margin), min(length, at + core + margin), at, min(length, at + core))
        for at in range(0, length, core)
    ]
