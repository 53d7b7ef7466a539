"""The XML of Pascal VOC, ASAP, ImageScope, NDP.view, CVAT and Fiji's Cell Counter."""

from collections.abc import Callable, Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.folder_settings import Format
from mitoray.io.formats.document import Document, Listing
from mitoray.io.labels import IGNORED
from mitoray.io.marks import (
    Annotation,
    Mark,
    NotAnnotationsError,
    describe,
    name_parse_errors,
    read_size,
)


def read_xml(document: Document) -> Listing:
    """Reads any of the formats, which are told apart by their elements."""
    path = document.path
    try:
        root = ElementTree.fromstring(document.content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise MitorayError(f"{path}: is not valid XML ({error}). Export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
        element.attrib = {name.lower(): value.strip() for name, value in element.attrib.items()}
    kind = _tell_format(root, document.suffix)
    if kind is None:
        titles = ", ".join(title for title, _ in _FORMATS.values())
        raise NotAnnotationsError(
            f"{path}: is XML of none of {titles}: its root is <{root.tag}>."
            " Export the marks as one of those, as GeoJSON or as CSV."
        )
    document.require(kind)
    title, read = _FORMATS[kind]
    with name_parse_errors(path, f"{title} XML"):
        return read(root, document)


def _tell_format(root: Element, suffix: str) -> Format | None:
    by_root: dict[str, Format] = {
        "annotation": "voc",
        "asap_annotations": "asap",
        "cellcounter_marker_file": "cellcounter",
    }
    if root.tag == "annotation" and root.find(".//polygon/pt") is not None:
        return None  # the web LabelMe's
    if root.tag != "annotations":
        return by_root.get(root.tag)
    children = {child.tag for child in root}
    if children <= {"ndpviewstate"} and (children or suffix == ".ndpa"):
        return "ndpa"
    if children & {"image", "track"}:
        return "cvat"
    has_layers = all(layer.find("regions") is not None for layer in root)
    return "imagescope" if has_layers else None


def _number(text: str | None) -> float:
    return float((text or "").replace(",", "."))


def _read_texts(item: Element, *tags: str) -> list[float]:
    return [_number(item.findtext(tag)) for tag in tags]


def _read_attributes(item: Element, *names: str) -> list[float]:
    return [_number(item.attrib[name]) for name in names]


def _read_places(corners: Iterable[Element]) -> list[list[float]]:
    return [_read_attributes(corner, "x", "y") for corner in corners]


def _unknown_shape(kind: object) -> ValueError:
    return ValueError(f"it has a shape of the unknown type '{kind}'")


def _read_voc(root: Element, document: Document) -> Listing:
    found = []
    for number, item in enumerate(root.iter("object"), start=1):
        try:
            edges = _read_texts(item, *(f"bndbox/{e}" for e in ("xmin", "ymin", "xmax", "ymax")))
            mark = marks.box(edges, item.findtext("name", "").strip())
        except ValueError:
            raise MitorayError(
                f"{document.path}: object {number} has no complete <bndbox>."
                " Give it numbers for xmin, ymin, xmax and ymax."
            ) from None
        attributes = item.iterfind("attributes/attribute")
        found += describe([mark], {a.findtext("name", ""): a.findtext("value") for a in attributes})
    size_px = read_size(root.findtext("size/width"), root.findtext("size/height"))
    return {None: Annotation(document.path, tuple(found), size_px)}


def _read_asap(root: Element, document: Document) -> Listing:
    found = []
    for item in root.iter("annotation"):
        group, kind = item.get("partofgroup", ""), item.attrib["type"].lower()
        label = None if group.lower() in ("", "none") else group
        corners = sorted(item.iter("coordinate"), key=lambda corner: int(corner.get("order", 0)))
        if kind in ("dot", "pointset"):
            own = marks.points(_read_places(corners), label)
        elif kind in ("polygon", "spline", "rectangle"):
            own = [marks.polygon(_read_places(corners), label)]
        elif kind == "measurement":
            continue
        else:
            raise _unknown_shape(kind)
        found += describe(own, {"name": item.get("name"), "color": item.get("color")})
    return {None: Annotation(document.path, tuple(found))}


def _read_imagescope(root: Element, document: Document) -> Listing:
    found = []
    layers = (layer for layer in root if layer.find("regions/region") is not None)
    for number, layer in enumerate(layers, start=1):
        for region in layer.iterfind("regions/region"):
            properties = {"text": region.get("text"), "name": layer.get("name"), "layer": number}
            attributes = region.iterfind("attributes/attribute")
            told = {"description": " ".join(own.get("value", "") for own in attributes)}
            found += describe(_read_imagescope_region(region), properties | told)
    mpp = _number(root.get("micronsperpixel") or "0") or None
    return {None: Annotation(document.path, tuple(found), mpp=mpp)}


def _read_imagescope_region(region: Element) -> list[Mark]:
    """Returns a region's marks. One drawn with the negative pen is cut out of the others."""
    places = _read_places(region.iterfind("vertices/*"))
    label = IGNORED if region.get("negativeroa") == "1" else None
    match region.get("type", "0"):
        case "0" | "1":
            return [marks.polygon(places, label)]
        case "2":
            return [marks.ellipse(places, label)]
        case "3":
            return [marks.line(places, label)]
        case "4":  # a ruler
            return []
        case "5":
            return marks.points(places, label)
        case other:
            raise _unknown_shape(other)


def _read_ndpa(root: Element, document: Document) -> Listing:
    found = []
    for state in root:
        if (item := state.find("annotation")) is not None:  # else it is a saved view
            properties = {name: state.findtext(name) for name in ("title", "details")}
            look = {"color": item.get("color"), "icon": item.findtext("icon")}
            found += describe(_read_ndpa_shape(item), properties | look)
    return {None: Annotation(document.path, tuple(found), unit="nm", origin="centre")}


def _read_ndpa_shape(item: Element) -> list[Mark]:
    match item.attrib["type"].lower():
        case "pin":
            return marks.points(_read_texts(item, "x", "y"))
        case "circle":
            *centre, radius = _read_texts(item, "x", "y", "radius")
            return [marks.circle(centre, radius)]
        case "freehand":
            places = [_read_texts(point, "x", "y") for point in item.iterfind("pointlist/point")]
            is_open = item.findtext("closed", "1").strip() == "0"
            return [(marks.line if is_open else marks.polygon)(places)]
        case "pointer":
            return [marks.line(_read_texts(item, "x1", "y1", "x2", "y2"))]
        case "linearmeasure":
            return []
        case other:
            raise _unknown_shape(other)


def _read_cvat(root: Element, document: Document) -> Listing:
    if root.find("track") is not None:
        raise MitorayError(f"{document.path}: has tracks. Export it as 'CVAT for images'.")
    listing: Listing = {}
    for image in root.iterfind("image"):
        found = []
        for item in image:
            attributes = {own.get("name", ""): own.text for own in item.iterfind("attribute")}
            found += describe(_read_cvat_shape(item), attributes)
        if (name := image.attrib["name"]) in listing:
            raise ValueError(f"it lists '{name}' twice")
        size_px = read_size(image.get("width"), image.get("height"))
        listing[name] = Annotation(document.path, tuple(found), size_px)
    return listing


def _read_cvat_shape(item: Element) -> list[Mark]:
    label = item.attrib["label"]
    match item.tag:
        case "box":
            return [marks.box(_read_attributes(item, "xtl", "ytl", "xbr", "ybr"), label)]
        case "ellipse":
            centre, radii = np.reshape(_read_attributes(item, "cx", "cy", "rx", "ry"), (2, 2))
            return [marks.ellipse([centre - radii, centre + radii], label)]
        case "mask":
            corner, size = np.reshape(
                _read_attributes(item, "left", "top", "width", "height"), (2, 2)
            )
            return [marks.box([corner, corner + size], label)]
        case "points" | "polygon" | "polyline":
            places = [list(map(float, own.split(","))) for own in item.attrib["points"].split(";")]
            if item.tag == "points":
                return marks.points(places, label)
            return [(marks.polygon if item.tag == "polygon" else marks.line)(places, label)]
        case "tag":  # of the whole image
            return []
        case other:
            raise _unknown_shape(other)


def _read_cell_counter(root: Element, document: Document) -> Listing:
    found = []
    for counter in root.iter("marker_type"):
        for marker in counter.iterfind("marker"):
            properties = {
                "name": counter.findtext("name"),
                "counter": counter.findtext("type"),
                "slice": marker.findtext("markerz"),
            }
            found += describe(marks.points(_read_texts(marker, "markerx", "markery")), properties)
    stated_image = root.findtext("image_properties/image_filename", "").strip()
    return document.list_one(Annotation(document.path, tuple(found)), stated_image)


_FORMATS: dict[Format, tuple[str, Callable[[Element, Document], Listing]]] = {
    "voc": ("Pascal VOC", _read_voc),
    "asap": ("ASAP", _read_asap),
    "imagescope": ("ImageScope", _read_imagescope),
    "ndpa": ("NDP.view", _read_ndpa),
    "cvat": ("CVAT", _read_cvat),
    "cellcounter": ("Cell Counter", _read_cell_counter),
}
