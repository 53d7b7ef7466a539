"""SlideRunner's SQLite database."""

import sqlite3
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from mitoray.common.errors import MitorayError
from mitoray.data.formats import marks
from mitoray.data.formats.marks import Annotation, Mark, NotAnnotationsError, parsing

POLYGON, SPOTS, BOXES = 3, (1, 4), (2, 5)  # a circle is stored as its box


def read_sliderunner(path: Path) -> dict[str, Annotation]:
    """By file name. A cell's label is the class that its annotators agreed on."""
    with path.open("rb") as file:
        if file.read(15) != b"SQLite format 3":
            raise NotAnnotationsError(f"{path}: is not a SlideRunner database. Copy it again.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")  # SQLite may write beside what it opens
        copy.write_bytes(path.read_bytes())
        try:
            with closing(sqlite3.connect(copy)) as database, parsing(path, "SlideRunner data"):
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
