"""Annotations in Pascal VOC, ASAP, YOLO, mask images and SlideRunner databases."""

import re
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.marks import Annotation, Mark, NotAnnotationsError, name_parse_errors
from mitoray.io.reading import open_with_pillow
from mitoray.settings import read_mapping
from mitoray.storage import read_text


def read_xml(path: Path) -> Annotation:
    """Reads Pascal VOC or ASAP, which are told apart by their root element."""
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
        with name_parse_errors(path, "ASAP XML"):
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
    """Returns an ASAP annotation's marks, labelled by its group."""
    group = item.get("partofgroup", "")
    kind = item.attrib["type"].lower()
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


NAME_FILES = ("data.yaml", "data.yml", "classes.txt")


def read_class_names(path: Path) -> dict[str, str]:
    if path.suffix.lower() == ".txt":
        names = read_text(path).strip().splitlines()
    else:
        names = read_mapping(path).get("names") or []
    with name_parse_errors(path, "as a list of YOLO's class names"):
        listed = [names] if isinstance(names, str) else names
        pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
        return {str(number): str(name).strip() for number, name in pairs}


def read_yolo(path: Path, names: Mapping[str, str]) -> Annotation:
    """Reads lines of a class and then a box or an outline, as fractions of the image.

    A class without a name is labelled by its number.
    """
    found = []
    for line, text in enumerate(read_text(path).splitlines(), start=1):
        if not (cells := re.findall(r"[^\s;]+", text.partition("#")[0])):
            continue
        try:
            kind, *numbers = (float(cell.replace(",", ".")) for cell in cells)
        except ValueError:
            kind, numbers = 0.5, []
        fractions = all(-0.01 <= number <= 1.01 for number in numbers)
        if len(numbers) < 4 or len(numbers) % 2 or not (kind.is_integer() and fractions):
            raise MitorayError(
                f"{path}, line {line}: is not a YOLO label. Write the class, then the centre, the"
                " width and the height as fractions, and no confidence: 0 0.5 0.5 0.04 0.04."
            )
        label = names.get(str(int(kind)), str(int(kind)))
        if len(numbers) > 4:
            found.append(marks.polygon(numbers, label))
        else:
            x, y, width, height = numbers
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            found.append(marks.box(corners, label))
    return Annotation(path, tuple(found), fractions=True)


def read_mask(path: Path) -> Annotation:
    """Reads a mask image, in which each connected patch of non-zero pixels is a mitosis."""
    try:
        with path.open("rb") as stream, open_with_pillow(stream, path) as file:
            lossy = file.format == "JPEG" or file.info.get("compression") == "jpeg"
            bands, values = file.getbands(), np.asarray(file)  # of a palette, its indices
    except (OSError, ValueError, SyntaxError) as error:
        raise MitorayError(f"{path}: cannot be read as a mask ({error}). Save it as PNG.") from None
    if lossy:
        raise MitorayError(f"{path}: JPEG speckles a mask with false marks. Export it as PNG.")
    values = np.atleast_3d(values)
    drawn = values.any(axis=2)
    if bands[-1] == "A":
        drawn = values[..., :-1].any(axis=2) & (values[..., -1] > 0)
    if drawn.mean() > 0.5:
        raise MitorayError(
            f"{path}: is mostly non-zero. Make the background 0 and the mitoses not."
        )
    contours, _ = cv2.findContours(drawn.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    found = tuple(marks.polygon(contour + 0.5, None) for contour in contours)
    return Annotation(path, found, (drawn.shape[1], drawn.shape[0]))


POLYGON, SPOTS, BOXES = 3, (1, 4), (2, 5)  # a circle is stored as its box


def read_sliderunner(path: Path) -> dict[str, Annotation]:
    """Reads annotations by file name. A cell's label is the class that its annotators agreed on."""
    with path.open("rb") as file:
        if file.read(15) != b"SQLite format 3":
            raise NotAnnotationsError(f"{path}: is not a SlideRunner database. Copy it again.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")  # SQLite may write beside what it opens
        copy.write_bytes(path.read_bytes())
        try:
            with (
                closing(sqlite3.connect(copy)) as database,
                name_parse_errors(path, "SlideRunner data"),
            ):
                return _read(database, path)
        except sqlite3.Error as error:
            kind = NotAnnotationsError if "no such table" in str(error) else MitorayError
            raise kind(f"{path}: is not a SlideRunner database ({error}). Copy it again.") from None


def _read(database: sqlite3.Connection, path: Path) -> dict[str, Annotation]:
    classes = dict(database.execute("SELECT uid, name FROM Classes"))
    places = defaultdict(list)
    for uid, *place in database.execute(
        "SELECT annoId, coordinateX, coordinateY FROM Annotations_coordinates"
        " ORDER BY orderIdx, uid"
    ):
        places[uid].append(place)
    columns = {column[1] for column in database.execute("PRAGMA table_info(Annotations)")}
    kept = "WHERE NOT IFNULL(deleted, 0)" if "deleted" in columns else ""
    found: dict[int, list[Mark]] = defaultdict(list)
    for uid, slide, kind, agreed in database.execute(
        f"SELECT uid, slide, type, agreedClass FROM Annotations {kept}"
    ):
        label = str(classes.get(agreed, "undecided"))
        if kind in SPOTS:
            found[slide] += marks.points(places[uid][:1], label)
        elif kind == POLYGON or kind in BOXES:
            found[slide].append((marks.box if kind in BOXES else marks.polygon)(places[uid], label))
    by_name: dict[str, list[Mark]] = defaultdict(list)
    for uid, name in database.execute("SELECT uid, filename FROM Slides"):
        by_name[str(name)] += found[uid]
    return {name: Annotation(path, tuple(own)) for name, own in by_name.items()}
