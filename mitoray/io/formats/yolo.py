"""YOLO's labels, and the files that name their classes."""

import re
from collections.abc import Mapping
from pathlib import Path

from mitoray.errors import MitorayError
from mitoray.io import marks
from mitoray.io.marks import Annotation, name_parse_errors
from mitoray.settings import read_mapping
from mitoray.storage import read_text

NAME_FILES = ("data.yaml", "data.yml", "classes.txt", "obj.names", "classes.names")


def read_class_names(path: Path) -> dict[str, str]:
    if path.suffix.lower() in (".txt", ".names"):
        names = read_text(path).strip().splitlines()
    else:
        names = read_mapping(path, as_text=True).get("names") or []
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
    return Annotation(path, tuple(found), unit="fraction")
