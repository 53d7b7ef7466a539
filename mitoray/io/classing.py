"""Gives each mark the class that its file states, in whichever column or property that is."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mitoray.errors import MitorayError
from mitoray.io.labels import DEFAULT_POSITIVE, UNCLASSIFIED, Vocabulary, normalise_label
from mitoray.io.marks import Annotation, Mark
from mitoray.io.properties import Kind, parse_flag, parse_number, tell_kind
from mitoray.io.tables import normalise_heading
from mitoray.progress import log

_SHAPES = re.compile(r"(?i)(multi)?points?|polygon|rectangle|ellipse|circle|box|pin|dot")
_SERIAL = re.compile(
    rf"{_SHAPES.pattern}|(annotation|points?|cell|layer|type|marker|mark|object|polygon|roi|region"
    r"|unnamed|path\w+object)?[\d\W_]*|[\da-f-]{32,36}"
)
"""Names that tools give by themselves."""

_NUMBERED = re.compile(r"(.*[^\W\d_])[\s_#(-]*\d+\)?")
_AGAINST = re.compile(
    r"(?i)\b(not?n?[\s_-]*(a )?mito|apopto|necro|py[ck]no|karyorr|lympho|art[ei]fact|debris"
    r"|look-?alike|impost|false|reject|delet|discard|exclu)"
)
"""Words that speak against a mitosis."""

LARGEST_CLASS_NUMBER = 20
BY_FLAG, BY_FORMAT, BY_CLASS, BY_NAME, BY_NUMBER, BY_SORTING = range(6)
"""The ranks of the ways in which a file can state a class, the surest first."""


@dataclass(frozen=True, order=True)
class _Claim:
    """What one property says that a mark is. The least one holds."""

    rank: int
    is_unknown: bool
    label: str
    name: str


class Classer:
    """Labels marks. Which properties sort them is judged from `cells`: each image's cell marks."""

    def __init__(
        self, vocabulary: Vocabulary, cells: Sequence[Annotation], ignore: Collection[str] = ()
    ) -> None:
        self.vocabulary = vocabulary
        self.ignored = set(map(normalise_heading, ignore))
        values = defaultdict[str, defaultdict[int, list[str]]](lambda: defaultdict(list))
        self.sources: dict[str, Path] = {}
        for index, annotation in enumerate(cells):
            unlabelled = [mark for mark in annotation.marks if not self._list_stated(mark)]
            names = {name for mark in unlabelled for name in self.list_properties(mark)}
            for name in names:
                self.sources.setdefault(name, annotation.source)
                values[name][index] = [mark.properties.get(name, "") for mark in unlabelled]
        self.sorting = {name for name, own in values.items() if self._sorts(name, [*own.values()])}

    def tell_unused(self) -> None:
        """Names the properties that nobody understood, of marks that are taken for mitoses."""
        for name in sorted(self.sources.keys() - self.sorting):
            if tell_kind(name) in (Kind.UNKNOWN, Kind.SCORE):
                log.warning(f"{self.sources[name]}: '{name}' was taken to hold no classes.")

    def list_properties(self, mark: Mark) -> dict[str, str]:
        return {
            n: v for n, v in mark.properties.items() if normalise_heading(n) not in self.ignored
        }

    def _sorts(self, name: str, by_image: list[list[str]]) -> bool:
        """Tells whether a property of marks without a class could stand for one."""
        kind, values = tell_kind(name), {value for own in by_image for value in own}
        if kind not in (Kind.GROUP, Kind.COLOUR, Kind.UNKNOWN, Kind.NAME, Kind.REMARK):
            return False
        if any(map(self.vocabulary.knows, values)):
            return True
        if kind == Kind.REMARK:
            return False
        varies = any(len(set(own)) > 1 for own in by_image)
        repeats = any(1 < len(set(own)) < len(own) for own in by_image)
        numbers = [parse_number(value) for value in values - {""}]
        are_small = all(
            n is not None and n.is_integer() and n <= LARGEST_CLASS_NUMBER for n in numbers
        )
        if kind == Kind.NAME:
            return repeats and are_small
        if kind != Kind.UNKNOWN:
            return varies or (kind == Kind.GROUP and len(values) > 1)
        if all(parse_flag(value) is not None for value in values - {""}):
            return len(values) > 1
        is_serial = not repeats and all(re.search(r"\d", value) for value in values)
        if None not in numbers:
            return varies and are_small and (repeats or max(map(len, by_image)) < 3)
        return varies and not is_serial

    def _list_stated(self, mark: Mark) -> list[_Claim]:
        """Returns the claims of the mark's own label, and of properties named as classes."""
        claims = [self._claim(BY_FORMAT, mark.label, "")] if mark.label is not None else []
        for name, value in self.list_properties(mark).items():
            kind = tell_kind(name)
            if kind in (Kind.FLAG, Kind.DENIAL):
                claims.append(self._claim_by_flag(mark, name, value))
            elif kind == Kind.CLASS and parse_number(value) is not None:
                claims.append(self._claim(BY_NUMBER, value, name))
            elif kind in (Kind.CLASS, Kind.NAME) and not self._is_automatic(value, kind):
                claims.append(self._claim(BY_CLASS if kind == Kind.CLASS else BY_NAME, value, name))
        return claims

    def _claim_by_flag(self, mark: Mark, name: str, value: str) -> _Claim:
        """Reads a yes or no. A yes does not make a mitosis of a mark that is classed as none."""
        flag = parse_flag(value)
        is_mitosis = flag != (tell_kind(name) == Kind.DENIAL)
        label = "not " * (not is_mitosis) + DEFAULT_POSITIVE[0]
        if flag is None or not self.vocabulary.knows(label):
            return self._claim(BY_CLASS, value, name)
        yields = is_mitosis and mark.label is not None and self.vocabulary.knows(mark.label)
        return self._claim(BY_CLASS if yields else BY_FLAG, label, name)

    def _is_automatic(self, value: str, kind: Kind) -> bool:
        """Tells whether a value is a tool's own: a shape's type, or a name with a serial number."""
        pattern = _SHAPES if kind == Kind.CLASS else _SERIAL
        return bool(pattern.fullmatch(value)) and not self.vocabulary.knows(value)

    def _claim(self, rank: int, value: str, name: str) -> _Claim:
        label = self.vocabulary.shorten(value)
        numbered = _NUMBERED.fullmatch(label) if tell_kind(name) == Kind.NAME else None
        if numbered and not self.vocabulary.knows(label):  # such as "Mitosis 3"
            label = numbered[1]
        rank = BY_SORTING if value == UNCLASSIFIED else rank  # an empty cell yields to any other
        return _Claim(rank, not self.vocabulary.knows(label), label, name)

    def _list_claims(self, mark: Mark) -> list[_Claim]:
        sorting = (own for own in mark.properties.items() if own[0] in self.sorting)
        return self._list_stated(mark) or [
            self._claim(BY_SORTING, value, name) for name, value in sorting
        ]

    def label(self, mark: Mark) -> Mark:
        """Returns the mark with its class, or with None if nothing states one."""
        best = min(self._list_claims(mark), default=None)
        return replace(mark, label=best.label, label_from=best.name or None) if best else mark

    def check(self, mark: Mark, source: Path) -> None:
        """Raises `MitorayError` if a labelled mark has a property that contradicts its label."""
        if name := next(self._list_objections(mark), None):
            raise MitorayError(
                f"{source}: the mark at ({mark.x_px:g}, {mark.y_px:g}) would count as"
                f" '{mark.label or DEFAULT_POSITIVE[0]}', but has '{mark.properties[name]}' under"
                f" '{name}'. Correct or delete it. If that says nothing of its class, write"
                f" {self.advise_ignoring(name)} in dataset.yaml."
            )

    def advise_ignoring(self, name: str) -> str:
        return advise("ignore", [*self.ignored, name])

    def _list_objections(self, mark: Mark) -> Iterator[str]:
        vocabulary, properties = self.vocabulary, self.list_properties(mark)
        claims = self._list_claims(replace(mark, label=None) if mark.label_from else mark)
        is_positive = vocabulary.is_positive(mark.label)
        for claim in claims:
            is_equal = claim.rank == min(claims).rank and claim.name and not claim.is_unknown
            if is_equal and vocabulary.is_positive(claim.label) != is_positive:
                yield claim.name
        for name, value in properties.items() if is_positive else ():
            kind, flag, number = tell_kind(name), parse_flag(value), parse_number(value)
            is_label = name == mark.label_from or normalise_label(value) in vocabulary.positive
            if kind == Kind.HARMLESS or kind == Kind.RATER or is_label:
                continue
            is_negative = normalise_label(value) in vocabulary.negative and number is None
            is_low = kind == Kind.SCORE and mark.label is None and (number or 0) < 0.5
            is_denied = flag is not None and kind == (Kind.REJECTION if flag else Kind.APPROVAL)
            if is_negative or is_low or is_denied or (flag is None and _AGAINST.search(value)):
                yield name


def advise(key: str, values: Collection[str]) -> str:
    """Returns a line for dataset.yaml in backticks, quoted so that YAML reads each value whole."""
    return f"`{key}: {json.dumps(sorted(set(values)), ensure_ascii=False)}`"
