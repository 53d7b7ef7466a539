"""The MIDOG++ data set: its files, its official split and its labels.

midogpp.csv lists each image's id on figshare, its split, tumour and scanner. It is taken from
MIDOG++ (Aubreville et al. 2023, CC0; github.com/DeepMicroscopy/MIDOGpp).
"""

import csv
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from mitoray.errors import UsageError
from mitoray.io.folder_settings import FolderSettings
from mitoray.io.formats.registry import open_document
from mitoray.io.marks import name_parse_errors

SERVER = "https://ndownloader.figshare.com/files"
LABELS_ID, LABELS_NAME = "41265615", "MIDOG++.json"
CREDIT = "MIDOG++ (Aubreville et al. 2023), CC0"
SPLITS = ("train", "test")
MEAN_IMAGE_BYTES = 130_000_000

MPP = 0.24
"""Within 6% of every image's resolution: as fields of 2 mm², they have 0.226 to 0.254 µm/px."""


@dataclass(frozen=True)
class Entry:
    """One image of the set, which is also one case."""

    file: str
    figshare_id: str
    split: str
    tumour: str
    scanner: str

    @property
    def case(self) -> str:
        """A name that no other lab's case has, and from which no spreadsheet drops the zeros."""
        return f"midogpp-{Path(self.file).stem}"

    @property
    def place(self) -> Path:
        """Where the image lies in the download's folder."""
        return Path(self.split, self.case, self.file)


@dataclass(frozen=True)
class Labels:
    """One image's size, and its part of the set's labels as a JSON file of the same format."""

    size_px: tuple[int, int]
    text: str


def list_entries(tumours: Sequence[str] = ()) -> list[Entry]:
    """Lists the images: all, or those whose tumour type contains one of `tumours`."""
    rows = csv.DictReader(files(__package__).joinpath("midogpp.csv").read_text().splitlines())
    entries = [
        Entry(
            file=row["file"],
            figshare_id=row["figshare_id"],
            split=row["split"],
            tumour=row["tumor"],
            scanner=row["scanner"].replace("Hamammatsu", "Hamamatsu"),
        )
        for row in rows
    ]
    known = sorted({entry.tumour for entry in entries})
    chosen = set() if tumours else set(known)
    for word in tumours:
        if not (fitting := {name for name in known if word.casefold() in name}):
            raise UsageError(
                f"--tumour {word}: is no tumour type of MIDOG++."
                f" Give a part of one of these: {', '.join(known)}."
            )
        chosen |= fitting
    return [entry for entry in entries if entry.tumour in chosen]


def format_cases(split: str) -> str:
    """Returns a split's cases.csv. It lists every case, so that it serves a later download too."""
    rows = [f"{e.case},{e.tumour},{e.scanner}\n" for e in list_entries() if e.split == split]
    return "".join(["case,tumour,scanner\n", *rows])


def read_labels(path: Path, entries: Sequence[Entry]) -> dict[Entry, Labels]:
    """Divides the set's file of labels among `entries`, each of which it must list."""
    document = open_document(path, FolderSettings(), has_image=False).parse_json()
    with name_parse_errors(path, "MIDOG++ JSON"):
        images = {image["file_name"]: image for image in document["images"]}
        marks = defaultdict(list)
        for mark in document["annotations"]:
            marks[mark["image_id"]].append(mark)
        labels = {}
        for entry in entries:
            image = images[entry.file]
            own = document | {"images": [image], "annotations": marks[image["id"]]}
            labels[entry] = Labels((int(image["width"]), int(image["height"])), json.dumps(own))
    return labels
