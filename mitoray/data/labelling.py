"""Settles what a folder's marks are: mitoses, look-alikes or regions, and each cell once."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mitoray.errors import MitorayError
from mitoray.geometry import (
    as_points,
    match_points,
    nearest_distance,
    suppress_non_maxima,
)
from mitoray.io.classing import Classer, advise
from mitoray.io.folder_settings import FolderSettings
from mitoray.io.labels import DEFAULT_POSITIVE, UNCLASSIFIED, Vocabulary, is_left_out
from mitoray.io.marks import Annotation, Mark
from mitoray.io.placing import NEAREST_CELLS_UM, SAME_CELL_UM, WIDEST_CELL_UM, is_area, split_cells
from mitoray.io.properties import Kind, tell_kind
from mitoray.progress import log


@dataclass(frozen=True)
class Marked:
    """An image's marks, in its pixels. `outlines` are the labels of areas that were passed over."""

    source: Path
    cells: list[Mark]
    regions: list[Mark]
    outlines: list[str]


class Labeller:
    """Labels the marks of one folder, which have been placed in their images' pixels."""

    def __init__(
        self, placed: Mapping[Path, Annotation], settings: FolderSettings, vocabulary: Vocabulary
    ) -> None:
        self.placed, self.settings, self.vocabulary = placed, settings, vocabulary
        cells = [
            replace(own, marks=tuple(m for m in own.marks if _is_cell_sized(m, own)))
            for own in placed.values()
        ]
        self.classer = Classer(vocabulary, cells, settings.ignore or ())

    def settle(self) -> dict[Path, Marked]:
        """Returns each image's marks, or raises `MitorayError` for any that could be misread."""
        found = {image: self._sort(own) for image, own in self.placed.items()}
        classed = {own.source for own in found.values() if any(c.label for c in own.cells)}
        for own in found.values():
            if own.source in classed:
                own.cells[:] = (replace(c, label=c.label or UNCLASSIFIED) for c in own.cells)
        self.check_labels((cell, own.source) for own in found.values() for cell in own.cells)
        for image, own in found.items():
            for cell in own.cells:
                self.classer.check(cell, own.source)
            mpp = self.placed[image].mpp or 1
            own.cells[:] = self._merge_repeats(self._choose_rater(own, mpp), own.source, mpp)
        self.classer.tell_unused()
        outlined = [own for own in found.values() if own.outlines]
        if outlined:
            labels = _quote({label for own in outlined for label in own.outlines})
            log.warning(f"{outlined[0].source}: passed over lines and outlines of {labels}.")
        return found

    def _sort(self, annotation: Annotation) -> Marked:
        vocabulary, source, mpp = self.vocabulary, annotation.source, annotation.mpp or 1
        marked, unclear = Marked(source, [], [], []), []
        for mark in map(self.classer.label, annotation.marks):
            has_area = mark.shape is not None and mark.shape.area > 0
            # Tools name any shape "ROI", so by a name alone a cell's outline is no region.
            could_be_cell = mark.label_from and mark.width_px * mpp < WIDEST_CELL_UM
            if vocabulary.is_region(mark.label) and has_area and not could_be_cell:
                marked.regions.append(mark)
            elif _is_cell_sized(mark, annotation):
                marked.cells.extend([] if is_left_out(mark.label) else split_cells(mark, mpp))
            else:
                marked.outlines.append(mark.label or "no class")
                unclear += [mark] * vocabulary.is_positive(mark.label)
        for mark in unclear:
            if mark.label or not marked.cells:
                raise _refuse_shape(mark, source, mpp)
        return marked

    def check_labels(self, cells: Iterable[tuple[Mark, Path]]) -> None:
        """Raises `MitorayError` for a label that is neither positive nor negative."""
        vocabulary = self.vocabulary
        first: dict[str, tuple[Mark, Path]] = {}
        for cell, source in cells:
            if cell.label is not None:
                first.setdefault(cell.label, (cell, source))
        unknown = [own for own in first if not vocabulary.knows(own) or vocabulary.is_region(own)]
        if not unknown:
            return
        cell, source = first[unknown[0]]
        known = first.keys() - unknown
        positive = set(filter(vocabulary.is_positive, known))
        usual = self.settings.positive or DEFAULT_POSITIVE[:1]
        lists = (
            advise("positive", [*usual, *positive, unknown[0]]),
            advise("negative", [*(self.settings.negative or ()), *(known - positive), unknown[0]]),
        )
        column = cell.label_from
        under = f" under '{column}'" if column else ""
        raise MitorayError(
            f"{source}: the label '{unknown[0]}'{under} is unknown (found: {_quote(first)}). Class"
            f" those cells as mitosis or look-alike, or write {lists[0]} or {lists[1]} in"
            " dataset.yaml."
            + (
                f" If it holds no classes, write {self.classer.advise_ignoring(column)}."
                if column
                else ""
            )
        )

    def _choose_rater(self, marked: Marked, mpp: float) -> list[Mark]:
        """Returns one rater's cells, if several have marked the image."""
        names = {name for cell in marked.cells for name in self.classer.list_properties(cell)}
        for name in sorted(own for own in names if tell_kind(own) == Kind.RATER):
            by_rater = defaultdict(list)
            for cell in marked.cells:
                by_rater[cell.properties.get(name, "")].append(cell)
            if len(by_rater) < 2:
                continue
            for rater, cells in by_rater.items():
                if rater and rater.casefold() == (self.settings.rater or "").casefold():
                    return cells
            first, *others = (self._place_positives(own, mpp) for own in by_rater.values())
            if all(_are_same_cells(first, other) for other in others):
                return next(iter(by_rater.values()))
            raise MitorayError(
                f"{marked.source}: {_quote(by_rater)} under '{name}' marked different mitoses."
                f" Keep the consensus, or choose one with `rater: {json.dumps(max(by_rater))}` in"
                " dataset.yaml. If they shared the work, write"
                f" {self.classer.advise_ignoring(name)}."
            )
        return marked.cells

    def _place_positives(self, cells: list[Mark], mpp: float) -> np.ndarray:
        return _place([cell for cell in cells if self.vocabulary.is_positive(cell.label)], mpp)

    def _merge_repeats(self, cells: list[Mark], source: Path, mpp: float) -> list[Mark]:
        """Keeps one of the marks that a cell has, its outline if it has one."""
        points_um = _place(cells, mpp)
        is_positive = np.array([self.vocabulary.is_positive(cell.label) for cell in cells], bool)
        detail = np.array([cell.is_outline + (cell.shape is not None) for cell in cells])
        kept = np.zeros(len(cells), bool)
        kept[suppress_non_maxima(points_um, detail, SAME_CELL_UM)] = True
        for index in np.flatnonzero(~kept):
            opposed = points_um[is_positive != is_positive[index]]
            if nearest_distance(points_um[[index]], opposed)[0] < SAME_CELL_UM:
                raise MitorayError(
                    f"{source}: the cell at ({cells[index].x_px:g}, {cells[index].y_px:g}) is"
                    " marked both as a mitosis and as none. Delete the wrong mark."
                )
        if not kept.all():
            log.warning(f"{source}: {np.sum(~kept)} marks repeat a cell, which counts once.")
        mitoses = np.flatnonzero(kept & is_positive)
        apart = suppress_non_maxima(points_um[mitoses], detail[mitoses], NEAREST_CELLS_UM)
        for index in np.delete(mitoses, apart)[:1]:
            log.warning(
                f"{source}: the mitosis at ({cells[index].x_px:g}, {cells[index].y_px:g}) lies"
                f" within {NEAREST_CELLS_UM} µm of another. Both count: delete one if they are one."
            )
        return [cell for cell, is_kept in zip(cells, kept, strict=True) if is_kept]


def _is_cell_sized(mark: Mark, annotation: Annotation) -> bool:
    return not mark.is_line and not is_area(mark, annotation.mpp or 1)


def _place(cells: list[Mark], mpp: float) -> np.ndarray:
    return as_points([(cell.x_px, cell.y_px) for cell in cells]) * mpp


def _are_same_cells(first_um: np.ndarray, second_um: np.ndarray) -> bool:
    if len(first_um) != len(second_um):
        return False
    return bool((match_points(first_um, np.ones(len(first_um)), second_um) >= 0).all())


def _quote(labels: Iterable[str]) -> str:
    quoted = sorted(f"'{label}'" for label in labels)
    return ", ".join(quoted[:12]) + f" and {len(quoted) - 12} more" * (len(quoted) > 12)


def _refuse_shape(mark: Mark, source: Path, mpp: float) -> MitorayError:
    place = f"({mark.x_px:g}, {mark.y_px:g})"
    if mark.is_line:
        return MitorayError(
            f"{source}: the line or arrow at {place} does not show where its cell is. Mark each"
            " mitosis with a point or an outline; delete any other line."
        )
    return MitorayError(
        f"{source}: the shape at {place} is {mark.width_px * mpp:.0f} µm wide, so is not one cell."
        " If all the mitoses in it are marked, class it as 'region'; else delete it."
    )
