"""SlideRunner's databases."""

import sqlite3
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.formats.document import Document, Listing
from mitoray.io.marks import Annotation, Mark, NotAnnotationsError, name_parse_errors

POLYGON, SPOTS, BOXES = 3, (1, 4), (2, 5)  # a circle is stored as its box


def read_sliderunner(document: Document) -> Listing:
    """Reads annotations by file name. A cell's label is the class that its annotators agreed on."""
    path = document.path
    if not document.content.startswith(b"SQLite format 3"):
        raise NotAnnotationsError(f"{path}: is not a SlideRunner database. Copy it again.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")  # SQLite may write beside what it opens
        copy.write_bytes(document.content)
        try:
            with (
                closing(sqlite3.connect(copy)) as database,
                name_parse_errors(path, "SlideRunner data"),
            ):
                return _read(database, path)
        except sqlite3.Error as error:
            kind = NotAnnotationsError if "no such table" in str(error) else MitorayError
            raise kind(f"{path}: is not a SlideRunner database ({error}). Copy it again.") from None


def _read(database: sqlite3.Connection, path: Path) -> Listing:
    classes = dict(database.execute("SELECT uid, name FROM Classes"))
    places = defaultdict(list)
    for uid, *place in database.execute(
        "SELECT annoId, coordinateX, coordinateY FROM Annotations_coordinates"
        " ORDER BY orderIdx, uid"
    ):
        places[uid].append(place)
    kept = "WHERE NOT IFNULL(deleted, 0)" if _has_column(database, "Annotations", "deleted") else ""
    found: dict[int, list[Mark]] = defaultdict(list)
    for uid, slide, kind, agreed in database.execute(
        f"SELECT uid, slide, type, agreedClass FROM Annotations {kept}"
    ):
        label = str(classes.get(agreed, "undecided"))
        if kind in SPOTS:
            found[slide] += marks.points(places[uid][:1], label)
        elif kind == POLYGON or kind in BOXES:
            found[slide].append((marks.box if kind in BOXES else marks.polygon)(places[uid], label))
        else:
            raise ValueError(f"it has a shape of the unknown type {kind}")
    by_name: dict[str, list[Mark]] = defaultdict(list)
    folder = "directory" if _has_column(database, "Slides", "directory") else "NULL"
    for uid, directory, name in database.execute(f"SELECT uid, {folder}, filename FROM Slides"):
        by_name[f"{directory}/{name}" if directory else str(name)] += found[uid]
    return {name: Annotation(path, tuple(own)) for name, own in by_name.items()}


def _has_column(database: sqlite3.Connection, table: str, column: str) -> bool:
    return any(own[1] == column for own in database.execute(f"PRAGMA table_info({table})"))
