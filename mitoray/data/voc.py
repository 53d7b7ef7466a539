"""Pascal VOC XML: a box around each object."""

from pathlib import Path
from xml.etree import ElementTree

from mitoray.common.errors import MitorayError
from mitoray.data.records import Annotation, Mark


def read_voc(path: Path) -> Annotation:
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise MitorayError(f"{path}: is not valid XML ({error}). Export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise MitorayError(
            f"{path}: is not Pascal VOC, whose root is <annotation>, not <{root.tag}>."
            " Export the marks as Pascal VOC or as CSV."
        )
    marks = []
    for number, item in enumerate(root.iter("object"), start=1):
        try:
            left, top, right, bottom = (
                float(item.findtext(f"bndbox/{edge}", "").replace(",", "."))
                for edge in ("xmin", "ymin", "xmax", "ymax")
            )
        except ValueError:
            raise MitorayError(
                f"{path}: object {number} has no complete <bndbox>."
                " Give it numbers for xmin, ymin, xmax and ymax."
            ) from None
        label = item.findtext("name", "").strip()
        marks.append(Mark((left + right) / 2, (top + bottom) / 2, label))
    width, height = (root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
    stated = width.isdecimal() and height.isdecimal() and int(width) * int(height) > 0
    return Annotation(path, tuple(marks), (int(width), int(height)) if stated else None)
