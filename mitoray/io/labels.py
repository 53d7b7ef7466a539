"""What the labels of marks mean."""

import re
import unicodedata
from collections.abc import Iterable

DEFAULT_POSITIVE = ("mitosis", "mitoses", "mitose", "mitotic", "mitotic figure", "mitotic figures")
ATYPICAL_MITOSIS = "mitosis: atypical"
"""To QuPath, a subclass of mitosis."""

DOUBTFUL = "doubtful"
"""The class of a cell on which a person is to decide. Training refuses it."""

VERDICT_LABELS = {"mitosis": "mitosis", "atypical": ATYPICAL_MITOSIS, "rejected": "look-alike"}
"""The label for each of a reviewer's verdicts."""

UNCLASSIFIED = "unclassified"
"""The label of a mark without a class, among others that have one."""

IGNORED = "Ignore*"
LEFT_OUT = ("ignore", "exclude", "excluded", "exclusion")
"""Labels of an area that does not count."""

_DENIALS = ("non", "not", "no")
_LOOKALIKES = ("look-alike", "look-alikes", "hard negative", "negative", "imposter", "impostor")
DEFAULT_NEGATIVE = (
    *_LOOKALIKES,
    *(f"{prefix} {word}" for prefix in _DENIALS for word in DEFAULT_POSITIVE),
)
REGION = ("region", "regions", "roi", "annotated region", "hotspot")
"""Labels of an area in which every mitosis is marked."""


def fold_text(text: str) -> str:
    """Returns text in a form to compare: in one case, and with accents written in one way."""
    return unicodedata.normalize("NFKC", text).casefold()


def normalise_label(label: str) -> str:
    """Drops letter case, spaces, hyphens, underscores and QuPath's star from a label."""
    if re.fullmatch(r"-[\d.]*", label):  # -1 is not 1
        return label
    return re.sub(r"[\s_*\-\u2010-\u2015]+", "", fold_text(label))


def is_left_out(label: str | None) -> bool:
    return normalise_label(label or "") in LEFT_OUT


class Vocabulary:
    """Says which labels are positive, negative or regions.

    A listed label overrules its default meaning, and a list replaces that side's defaults.
    """

    def __init__(
        self,
        positive: Iterable[str] | None = None,
        negative: Iterable[str] | None = None,
        regions: Iterable[str] | None = None,
    ) -> None:
        listed_positive = frozenset(map(normalise_label, positive or ()))
        listed_negative = frozenset(map(normalise_label, negative or ()))
        self.contradictions = sorted(listed_positive & listed_negative)
        self.positive, self.negative = listed_positive, listed_negative
        if positive is None:
            usual = frozenset(map(normalise_label, (*DEFAULT_POSITIVE, ATYPICAL_MITOSIS)))
            self.positive = usual - listed_negative
        if negative is None:
            self.negative = frozenset(map(normalise_label, DEFAULT_NEGATIVE)) - listed_positive
        areas = frozenset(map(normalise_label, (*REGION, *LEFT_OUT, *(regions or ()))))
        self.regions = areas - listed_positive - listed_negative

    def knows(self, label: str | None) -> bool:
        return (
            label is None or normalise_label(label) in self.positive | self.negative | self.regions
        )

    def shorten(self, label: str) -> str:
        """Returns the end of a derived class, such as `Tumor: Mitosis`, if that end is known."""
        parent, colon, rest = (part.strip() for part in label.partition(":"))
        denies = is_left_out(parent) or normalise_label(parent) in {*self.negative, *_DENIALS}
        if not colon or denies or self.knows(label):
            return label
        return end if self.knows(end := self.shorten(rest)) else label

    def is_region(self, label: str | None) -> bool:
        """Tells whether a label is that of an area, be it annotated or left out."""
        return label is not None and normalise_label(label) in self.regions

    def is_positive(self, label: str | None) -> bool:
        """Tells whether a label is positive. A mark from a file without labels is."""
        return label is None or normalise_label(label) in self.positive


def canonicalise_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Returns labels in a form to compare. Beside a word for mitosis, all are kinds of mitosis."""
    words = set(map(normalise_label, labels))
    if words.isdisjoint(map(normalise_label, DEFAULT_POSITIVE)):
        return tuple(sorted(words))
    return (DEFAULT_POSITIVE[0],)
