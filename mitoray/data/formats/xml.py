"""Pascal VOC and ASAP, which are told apart by their root element."""

from pathlib import Path
from xml.etree import ElementTree

from mitoray.common.errors import MitorayError
from mitoray.data.formats import marks
from mitoray.data.formats.marks import Annotation, Mark, NotAnnotationsError, parsing


def read_xml(path: Path) -> Annotation:
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise MitorayError(f"{path}: is not valid XML ({error}). Export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {name.lower(): value.strip() for name, value in element.attrib.items()}
    if root.tag == "annotation":
        return _voc(root, path)
    if root.tag == "asap_annotations":
        with parsing(path, "ASAP XML"):
            found = [mark for item in root.iter("annotation") for mark in _asap_marks(item)]
        return Annotation(path, tuple(found))
    raise NotAnnotationsError(
        f"{path}: is neither Pascal VOC nor ASAP: its root is <{root.tag}>."
        " Export the marks as one of those, as GeoJSON or as CSV."
    )


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _voc(root: ElementTree.Element, path: Path) -> Annotation:
    found = []
    for number, item in enumerate(root.iter("object"), start=1):
        edges = (item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax"))
        try:
            found.append(marks.box(list(map(_number, edges)), item.findtext("name", "").strip()))
        except ValueError:
            raise MitorayError(
                f"{path}: object {number} has no complete <bndbox>."
                " Give it numbers for xmin, ymin, xmax and ymax."
            ) from None
    width, height = (root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
    stated = width.isdecimal() and height.isdecimal() and int(width) * int(height) > 0
    return Annotation(path, tuple(found), (int(width), int(height)) if stated else None)


def _asap_marks(item: ElementTree.Element) -> list[Mark]:
    """An annotation's group is its label."""
    group, kind = item.get("partofgroup", ""), item.attrib["type"].lower()
    label = None if group.lower() in ("", "none") else group
    corners = sorted(item.iter("coordinate"), key=lambda corner: int(corner.get("order", 0)))
    places = [(_number(corner.attrib["x"]), _number(corner.attrib["y"])) for corner in corners]
    if kind in ("dot", "pointset"):
        return marks.points(places, label)
    if kind in ("polygon", "spline", "rectangle"):
        return [marks.polygon(places, label)]
    if kind == "measurement":
        return []
    raise ValueError(f"it has an annotation of the unknown type '{kind}'")
