"""A slide's count, hotspot and score, as they follow from a model's marks and a person's."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import shapely
from pydantic import BaseModel

from mitoray.errors import ConflictError, UsageError
from mitoray.geometry import as_points, distances
from mitoray.inference.counting import DOUBTFUL, Basis, describe_hotspot
from mitoray.inference.grading import mitotic_score
from mitoray.inference.hotspots import Window, Windows, is_inside
from mitoray.inference.results import Detections, Hotspot, Point
from mitoray.io.placing import NEAREST_CELLS_UM
from mitoray.io.regions import rasterise
from mitoray.io.review_log import (
    Area,
    AreaKind,
    Decision,
    ReviewLog,
    Ring,
    Source,
    Verdict,
    Withdrawal,
)

MOST_QUEUED = 200


class Candidate(Point, frozen=True):
    """A cell that the model counts, or is in doubt about."""

    is_counted: bool
    is_atypical: bool = False


class Decided(Decision, frozen=True):
    """A decision, with the index of its candidate unless the person added the cell."""

    cell: int | None


class Standing(BaseModel, frozen=True):
    """A slide's figures.

    The score is `confirmed` once no undecided detection could change it, and no doubtful cell in
    the hotspot either.
    """

    count: int
    mitotic_score: int | None
    score_range: tuple[int, int] | None
    confirmed: bool
    revision: int


class Tally(Standing, frozen=True):
    """A review as it stands. A candidate counts as the model says, until a person decides.

    `queue` has the indices of the next candidates to decide. The first `deciding` of them lie in
    the hotspot.
    """

    atypical_count: int
    undecided_count: int
    tissue_mm2: float
    hotspot: Hotspot | None
    decisions: list[Decided]
    areas: list[Area]
    queue: list[int]
    deciding: int
    notes: list[str]


@dataclass(frozen=True)
class _Scope:
    """The tissue that counts: all of it, or that within the tumour's `shape`, in pixels."""

    shape: Any
    tissue_mm2: float
    windows: Windows | None

    def holds(self, points_px: np.ndarray) -> np.ndarray:
        if self.shape.is_empty:
            return np.ones(len(points_px), bool)
        return np.asarray(shapely.intersects_xy(self.shape, *points_px.T))


def _list_candidates(result: Detections, basis: Basis) -> Iterator[Candidate]:
    for found in result.detections:
        place = {"x": found.x, "y": found.y, "probability": found.probability}
        yield Candidate(**place, is_counted=True, is_atypical=found.is_atypical)
    for x, y, probability in () if result.reviewed else basis.doubtful:
        yield Candidate(x=x, y=y, probability=probability, is_counted=False)


class Review:
    """A slide's result with its log. The result itself is never changed."""

    def __init__(self, result: Detections, basis: Basis, log: ReviewLog, source: Source) -> None:
        self.result, self.basis, self.log, self.source = result, basis, log, source
        self.cells = list(_list_candidates(result, basis))
        self.points_px = as_points([(cell.x, cell.y) for cell in self.cells])
        self._probabilities = np.array([cell.probability for cell in self.cells])
        self._is_counted = np.array([cell.is_counted for cell in self.cells], bool)
        self._is_atypical = np.array([cell.is_atypical for cell in self.cells], bool)
        self._find_cell = lru_cache(None)(lambda x, y: self._find_near(x, y, self.points_px))
        self._find_scope = lru_cache(1)(self._measure_scope)
        self._lock = threading.Lock()
        self._tally: Tally | None = None

    def decide(
        self, reviewer: str, x: float, y: float, verdict: Verdict, replaces: int | None
    ) -> None:
        """Records a verdict on the cell nearest to a place, or on a new one there.

        Raises `ConflictError` for one that would overrule another person's, unless that is the
        decision that it `replaces`.
        """
        if not is_inside(np.array([x, y]) * self.result.mpp, *self.basis.thumbnail.bounds_um):
            raise UsageError(f"({x:g}, {y:g}) lies outside the slide. Give a place in its pixels.")
        with self.log.hold():
            decisions = self._list_decided()
            places_px = np.r_[as_points([(own.x, own.y) for own in decisions]), self.points_px]
            earlier = None
            if (near := self._find_near(x, y, places_px)) is not None:
                same_cell = (own for own in decisions if own.cell == near - len(decisions))
                earlier = decisions[near] if near < len(decisions) else next(same_cell, None)
                x, y = (earlier.x, earlier.y) if earlier else places_px[near].tolist()
            is_foreign = earlier and earlier.reviewer != reviewer and earlier.number != replaces
            if earlier and is_foreign and earlier.verdict != verdict:
                raise ConflictError(
                    f"{earlier.reviewer} has just decided this cell: {earlier.verdict}. Decide it"
                    " again to overrule that."
                )
            self._append(Decision, reviewer, x=round(x, 1), y=round(y, 1), verdict=verdict)

    def outline(self, reviewer: str, kind: AreaKind, outlines: list[Ring]) -> None:
        """Records an area. It cannot be complete while it holds an undecided detection."""
        shape = Area(number=0, reviewer=reviewer, kind=kind, outlines=outlines).shape
        slide = shapely.box(*self.basis.thumbnail.bounds_um.ravel() / self.result.mpp)
        if not (shape & slide).area:
            raise UsageError("That outline covers no part of the slide. Draw it around tissue.")
        with self.log.hold():
            is_open = self._is_counted & self._find_undecided(self._list_decided())
            undecided = shapely.intersects_xy(shape, *self.points_px[is_open].T).sum()
            if kind == "complete" and undecided:
                raise ConflictError(
                    f"That area has {undecided} of the model's marks undecided. Decide those first."
                )
            self._append(Area, reviewer, kind=kind, outlines=outlines)

    def withdraw(self, reviewer: str, area: int | None = None) -> None:
        """Takes back the area of this number, or else the reviewer's own last step."""
        with self.log.hold():
            if area is None:
                steps = [own for own in self.log.list_standing() if own.reviewer == reviewer]
            else:
                steps = [own for own in self.log.list_areas() if own.number == area]
            if not steps:
                raise ConflictError(f"There is nothing {'to undo' if area is None else 'there'}.")
            self._append(Withdrawal, reviewer, of=steps[-1].number)

    def _append(
        self, event: type[Decision | Area | Withdrawal], reviewer: str, **values: Any
    ) -> None:
        self.log.append(
            event(number=self.log.revision + 1, reviewer=reviewer, **values), self.source
        )

    def _find_near(self, x: float, y: float, points_px: np.ndarray) -> int | None:
        gaps_um = distances(np.array([[x, y]]), points_px)[0] * self.result.mpp
        return int(gaps_um.argmin()) if (gaps_um < NEAREST_CELLS_UM).any() else None

    def _list_decided(self) -> list[Decided]:
        decisions = self.log.list_decisions()
        return [Decided(**vars(own), cell=self._find_cell(own.x, own.y)) for own in decisions]

    def _find_undecided(self, decisions: list[Decided]) -> np.ndarray:
        """Tells which candidates are open. In a complete area, what nobody accepted is none."""
        is_open = ~shapely.intersects_xy(self.log.join_areas("complete"), *self.points_px.T)
        is_open[[own.cell for own in decisions if own.cell is not None]] = False
        return np.asarray(is_open)

    def _measure_scope(self, shape: Any) -> _Scope:
        thumbnail, tissue_mm2 = self.basis.thumbnail, self.result.tissue_mm2
        if not shape.is_empty:
            shape_um = shapely.transform(shape, lambda points: points * self.result.mpp)
            grid = thumbnail.bounds_um[0], thumbnail.pixel_um, thumbnail.tissue.shape
            tissue = thumbnail.tissue * rasterise(shape_um, *grid)
            tissue_mm2 *= float(tissue.sum() / max(thumbnail.tissue.sum(), 1e-9))
            thumbnail = replace(thumbnail, tissue=tissue)
        shapely.prepare(shape)
        window_mm2 = self.basis.window_mm2
        windows = Windows(thumbnail, window_mm2) if tissue_mm2 >= window_mm2 else None
        return _Scope(shape, tissue_mm2, windows)

    def tally(self) -> Tally:
        with self._lock:
            self.log.refresh()
            if self._tally is None or self._tally.revision != self.log.revision:
                self._tally = self._count()
            return self._tally

    def list_open(self) -> list[Candidate]:
        """Returns the model's marks that count, and that nobody has decided."""
        is_open = self._is_counted & self._find_undecided(self._list_decided())
        is_open &= self._find_scope(self.log.join_areas("tumour")).holds(self.points_px)
        return [self.cells[index] for index in np.flatnonzero(is_open)]

    def _count(self) -> Tally:
        revision, decisions, mpp = self.log.revision, self._list_decided(), self.result.mpp
        scope = self._find_scope(self.log.join_areas("tumour"))
        is_open = self._find_undecided(decisions) & scope.holds(self.points_px)
        is_standing = is_open & self._is_counted
        accepted = [own for own in decisions if own.verdict != "rejected"]
        accepted_px = as_points([(own.x, own.y) for own in accepted])
        is_within = scope.holds(accepted_px)
        is_atypical = np.array([own.verdict == "atypical" for own in accepted], bool)
        sure_um = accepted_px[is_within] * mpp
        counted_um = np.r_[sure_um, self.points_px[is_standing] * mpp]

        notes = self.basis.notes + self.basis.doubts
        hotspot, score, score_range = None, None, None
        is_deciding = np.zeros(len(self.cells), bool)
        if scope.windows:
            window = scope.windows.find_fullest(counted_um)
            hotspot = describe_hotspot(window, mpp, self.basis.window_mm2)
            is_deciding = is_open & is_inside(self.points_px * mpp, *window.box_um)
            if not self.basis.doubts:
                score = mitotic_score(window.count, self.basis.window_mm2)
                most = window.count + int(np.sum(is_deciding & ~self._is_counted))
                lowest = self._find_lowest_score(sure_um, scope.windows, window)
                score_range = min(lowest, score), mitotic_score(most, self.basis.window_mm2)
        else:
            notes.append(f"There is no score: it needs {self.basis.window_mm2:g} mm² of tissue.")
        if not (decisions or self.log.list_areas()):  # the model's own score allows for its errors
            score, score_range = self.result.mitotic_score, self.result.score_range
        is_checked = bool(decisions or self.log.list_areas("complete"))
        atypical = np.sum(is_atypical & is_within) + np.sum(self._is_atypical & is_standing)
        return Tally(
            count=len(counted_um),
            mitotic_score=score,
            score_range=score_range,
            confirmed=is_checked and score_range is not None and len(set(score_range)) == 1,
            revision=revision,
            atypical_count=atypical,
            undecided_count=is_standing.sum(),
            tissue_mm2=round(scope.tissue_mm2, 5),
            hotspot=hotspot,
            decisions=decisions,
            areas=self.log.list_areas(),
            queue=self._rank(is_open, is_deciding)[:MOST_QUEUED].tolist(),
            deciding=is_deciding.sum(),
            notes=notes,
        )

    def _find_lowest_score(self, sure_um: np.ndarray, windows: Windows, hotspot: Window) -> int:
        """Returns the score of the accepted cells alone. Their own hotspot is sought if need be."""
        score = partial(mitotic_score, window_mm2=self.basis.window_mm2)
        held = int(is_inside(sure_um, *hotspot.box_um).sum())
        if score(held) == score(min(len(sure_um), hotspot.count)):
            return score(held)
        return score(windows.count_fullest(sure_um))

    def _rank(self, is_open: np.ndarray, is_deciding: np.ndarray) -> np.ndarray:
        """Orders open candidates: the hotspot's first, and the doubtful before the sure."""
        gaps = np.abs(self._probabilities - self.result.threshold)
        keys: list[np.ndarray] = [gaps, self._probabilities >= DOUBTFUL[1], ~is_deciding]
        order = np.lexsort(keys)
        return np.asarray(order[is_open[order]])
