"""Which labels mean a mitosis, and which a look-alike."""

import re
from collections.abc import Iterable

DEFAULT_POSITIVE = ("mitosis", "mitoses", "mitose", "mitotic", "mitotic figure", "mitotic figures")
_LOOKALIKES = ("look-alike", "look-alikes", "hard negative", "negative", "imposter", "impostor")
DEFAULT_NEGATIVE = (
    *_LOOKALIKES,
    *(f"{prefix} {word}" for prefix in ("non", "not", "no") for word in DEFAULT_POSITIVE),
)
REGION = ("region", "regions", "roi", "annotated region", "hotspot")
"""Labels of an area in which every mitosis is marked."""


def plain(label: str) -> str:
    """Without letter case, spaces, hyphens or underscores, which people vary, or QuPath's star."""
    return re.sub(r"[\s_*\-\u2010-\u2015]+", "", label.casefold())


class Vocabulary:
    """A listed label overrules its default meaning. A list replaces that side's defaults."""

    def __init__(self, positive: Iterable[str] | None, negative: Iterable[str] | None) -> None:
        listed_positive = frozenset(map(plain, positive or ()))
        listed_negative = frozenset(map(plain, negative or ()))
        self.contradictions = sorted(listed_positive & listed_negative)
        self.positive, self.negative = listed_positive, listed_negative
        if positive is None:
            self.positive = frozenset(map(plain, DEFAULT_POSITIVE)) - listed_negative
        if negative is None:
            self.negative = frozenset(map(plain, DEFAULT_NEGATIVE)) - listed_positive
        self.regions = frozenset(map(plain, REGION)) - listed_positive - listed_negative

    def knows(self, label: str | None) -> bool:
        return label is None or plain(label) in self.positive | self.negative | self.regions

    def is_region(self, label: str | None) -> bool:
        return label is not None and plain(label) in self.regions

    def is_positive(self, label: str | None) -> bool:
        """A mark from a file without labels is a mitosis."""
        return label is None or plain(label) in self.positive


def meaning(labels: Iterable[str]) -> tuple[str, ...]:
    """Positive labels in a form to compare: every spelling of mitosis is one label."""
    usual = set(map(plain, DEFAULT_POSITIVE))
    return tuple(sorted({"mitosis" if word in usual else word for word in map(plain, labels)}))
