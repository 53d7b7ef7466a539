"""Tells from its name what a column or property of marks is about."""

import enum
import re
from functools import cache

from mitoray.io.tables import normalise_heading


class Kind(enum.Enum):
    FLAG = enum.auto()
    """Says yes or no to being a mitosis."""
    DENIAL = enum.auto()
    """Says yes or no to being none."""
    CLASS = enum.auto()
    NAME = enum.auto()
    """A class in some files, and a serial number in others."""
    GROUP = enum.auto()
    """Sorts marks, as the counters of Cell Counter do, without saying into what."""
    COLOUR = enum.auto()
    RATER = enum.auto()
    APPROVAL = enum.auto()
    REJECTION = enum.auto()
    SCORE = enum.auto()
    REMARK = enum.auto()
    HARMLESS = enum.auto()
    UNKNOWN = enum.auto()


_MITOSIS = r"(mito(sis|ses|se|tic)(figure|cell)?|mf)"
_PATTERNS = {
    Kind.HARMLESS: r"id|uid|uuid|(object|annotation|cell|point|mark|marker|roi|track)(id|no|number)"
    r"|index|idx|no|nr|n|number|row|count|unnamed\d*|(object|shape|geometry|roi)type|shape|geometry"
    r"|roi|parent|(is)?locked|iscrowd|occluded|truncated|difficult|visible|selected|rotation|zorder"
    r"|(area|perim|radius|diameter|length|mean|min|max|median|stddev|intden|angle|feret).*|[xy]m"
    r"|.*(date|time|timestamp)|(created|updated|modified)(at|on)?|mpp|resolution|magnification|zoom"
    r"|(case|patient|slide|sample|specimen)(id|name|no|number)?|scanner|stain|lab|split|field|hpf",
    Kind.DENIAL: rf"(is)?((not|non|no){_MITOSIS}|lookalike|(hard)?negative|impost[eo]r)",
    Kind.FLAG: rf"(is|has)?a?{_MITOSIS}(flag|yn|yesno|present)?|(is)?positive",
    Kind.CLASS: r".*(class|classes|classification|category|label|labels|type|kind)(name|id|index)?"
    r"|tags?|annotation|diagnosis|consensus|verdict|truth|groundtruth|gt|target",
    Kind.NAME: r"(object|annotation|roi|marker|cell|display)?name|title|text",
    Kind.GROUP: r"(group|layer|counter|sheet|slice|frame|plane|channel)(id|name)?|ch|z|t|c",
    Kind.COLOUR: r".*colou?r(rgb)?|icon",
    Kind.RATER: r"(rater|annotator|observer|pathologist|reader|reviewer|expert|user|author"
    r"|labell?er)(id|name)?|(created|annotated|labell?ed|marked)by",
    Kind.APPROVAL: r"(is)?(accept|approv|valid|verif|confirm|agree|keep|includ|correct).*",
    Kind.REJECTION: r"(is)?(delet|reject|exclud|ignor|remov|discard|false|uncertain|unsure|doubt)"
    r".*",
    Kind.SCORE: r"score|conf(idence)?|prob(ability)?|p|certainty",
    Kind.REMARK: r"notes?|comments?|remarks?|description|details",
}


@cache
def tell_kind(name: str) -> Kind:
    """Returns what a property is about. Of a nested one, as `metadata.class`, its end tells."""
    *parents, last = name.split(".")
    if parents and normalise_heading(last) in ("name", "id", "value"):
        return tell_kind(parents[-1]) if tell_kind(parents[-1]) != Kind.UNKNOWN else tell_kind(last)
    heading = normalise_heading(last or name)
    return next((k for k, words in _PATTERNS.items() if re.fullmatch(words, heading)), Kind.UNKNOWN)


_YES = ("1", "true", "yes", "y", "t", "x", "+", "wahr", "ja", "vrai", "oui")
_NO = ("0", "-1", "false", "no", "n", "f", "-", "falsch", "nein", "faux", "non")


def parse_flag(value: str) -> bool | None:
    word = value.casefold()
    return word in _YES if word in _YES + _NO else None


def parse_number(value: str) -> float | None:
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", value)
    return float(value.replace(",", ".")) if is_number else None
