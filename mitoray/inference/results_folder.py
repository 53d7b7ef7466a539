"""The folder that `detect` writes. What a person has changed there is never replaced."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mitoray.errors import MitorayError
from mitoray.inference.exports import (
    SUMMARY_NAME,
    Table,
    file_names,
    merge_table,
    render_table,
    result_files,
    summary_row,
)
from mitoray.inference.results import Detections, Findings
from mitoray.io.file_kinds import OVERVIEW_SUFFIX
from mitoray.io.folders import REVIEWED, find_files
from mitoray.progress import log
from mitoray.storage import (
    as_path,
    compute_key,
    digest_bytes,
    is_remote,
    lock_folder,
    make_folder,
    read_if_present,
    read_matching,
    write_atomically,
)


class Receipt(BaseModel):
    """One image's entry.

    `path`, `relative` (to the results) and `fingerprint` recognise the image after a move. `key`
    covers all that its result depends on. `digests` are those of the files written for it, and
    `earlier` those of the files that they replace. `row` is its line in the summary.
    """

    id: str
    path: str
    relative: str | None = None
    fingerprint: str | None = None
    name: str = ""
    key: str | None = None
    digests: dict[str, str] = {}
    earlier: dict[str, str] = {}
    row: dict[str, Any]

    def wrote(self, file: str, content: bytes) -> bool:
        """Tells whether mitoray put this content there, and nobody has changed it."""
        return digest_bytes(content) in (self.digests.get(file), self.earlier.get(file))

    def as_json(self) -> str:
        """Serialises it. Unlike pydantic's own method, this takes a name that is not Unicode."""
        return json.dumps(self.model_dump())


class _StoredResult(BaseModel):
    key: str
    result: Detections


class Receipts:
    """The hidden records of a results folder. Each image has its own, so commands never clash."""

    def __init__(self, results: Path) -> None:
        self.results, self.folder = results, results / ".mitoray"
        _migrate(self)
        self._saved: dict[str, str] = {}
        self._by_file_name: defaultdict[str, list[Receipt]] = defaultdict(list)
        for receipt in self.read_all():
            self._saved[receipt.id] = receipt.as_json()
            self._by_file_name[receipt.path.replace(os.sep, "/").rpartition("/")[2]].append(receipt)

    def read_all(self) -> list[Receipt]:
        receipts = []
        for content in read_matching(self.folder, ".image"):
            with suppress(ValueError):  # its files then count as a person's
                receipts.append(Receipt.model_validate(json.loads(content)))
        return receipts

    def find(self, source: Path, fingerprint: str | None) -> Receipt:
        """Returns the image's receipt, also if it or the results have moved, or a new one."""
        absolute = source.resolve()
        path = str(absolute)
        relative = self._relative(absolute)
        namesakes = self._by_file_name[absolute.name]
        receipt = _recognise(namesakes, path, relative, fingerprint)
        if receipt is None:
            own_id = compute_key(path)
            while own_id in self._saved:  # by an image that has moved away from there
                own_id = compute_key(own_id)
            receipt = Receipt(id=own_id, path=path, row={})
            namesakes.append(receipt)
        receipt.path, receipt.relative, receipt.fingerprint = path, relative, fingerprint
        receipt.row["image"] = str(source)
        return receipt

    def look_up(self, source: Path) -> Receipt | None:
        """Returns the image's receipt if it has one, without reading the image."""
        absolute = source.resolve()
        namesakes = self._by_file_name[absolute.name]
        return _recognise(namesakes, str(absolute), self._relative(absolute), None)

    def locate_result(self, receipt: Receipt) -> Path:
        return self.folder / f"{receipt.id}.result"

    def save(self, receipt: Receipt) -> None:
        if self._saved.get(receipt.id) != (text := receipt.as_json()):
            write_atomically(self.folder / f"{receipt.id}.image", text)
            self._saved[receipt.id] = text

    def read_result(self, receipt: Receipt) -> Detections | None:
        with suppress(ValueError):
            content = read_if_present(self.locate_result(receipt)) or b""
            stored = _StoredResult.model_validate_json(content)
            return stored.result if stored.key == receipt.key else None
        return None

    def write_result(self, receipt: Receipt, key: str, result: Detections) -> None:
        stored = _StoredResult(key=key, result=result)
        write_atomically(self.locate_result(receipt), stored.model_dump_json())

    def read_basis(self, receipt: Receipt) -> bytes | None:
        return read_if_present(self.folder / f"{receipt.id}.basis")

    def write_basis(self, receipt: Receipt, basis: bytes) -> None:
        write_atomically(self.folder / f"{receipt.id}.basis", basis)

    def locate_image(self, receipt: Receipt) -> Path:
        """Returns where an image was or, if it is gone, its place as seen from the results."""
        if _is_gone(receipt.path) and receipt.relative:
            return self.results / receipt.relative
        return as_path(receipt.path)

    def read_tables(self) -> dict[str, Table]:
        """Returns the rows that were last written to each summary."""
        return json.loads(read_if_present(self.folder / "tables") or "{}")

    def write_tables(self, tables: dict[str, Table]) -> None:
        write_atomically(self.folder / "tables", json.dumps(tables))

    def attempt_marker(self, receipt: Receipt) -> Path:
        """Returns the file that is there while a slide is searched, and after a crash on it."""
        return self.folder / f"{receipt.id}.attempt"

    def claim_name(self, receipt: Receipt) -> str:
        """Returns the image's own name, with a suffix if another image or a user's file has it."""
        if not receipt.name:
            stem = as_path(receipt.row["image"]).stem
            free = (
                name for name in (stem, f"{stem}-{receipt.id[:8]}") if self._claim(name, receipt.id)
            )
            receipt.name = next(free, f"{stem}-{receipt.id}")
        return receipt.name

    def _claim(self, name: str, owner: str) -> bool:
        claim = self.folder / f"{name.casefold()}.owner"
        if read_if_present(claim) == owner.encode():
            return True
        taken = any((self.results / file).exists() for file in file_names(name))
        if taken or name.casefold() == SUMMARY_NAME:
            return False
        make_folder(self.folder)
        with suppress(FileExistsError), claim.open("xb") as file:
            file.write(owner.encode())
            return True
        return False

    def _relative(self, image: Path) -> str:
        results = self.results.resolve()
        if is_remote(image) or is_remote(results) or image.anchor != results.anchor:
            return str(image)
        return os.path.relpath(image, results)


def _recognise(
    receipts: list[Receipt], path: str, relative: str, fingerprint: str | None
) -> Receipt | None:
    """Returns the receipt of the image at `path`, among those of images of its file name.

    An image has moved if two of three signs agree: it has the same content, it lies at the same
    place as seen from the results, and its old path leads nowhere.
    """
    for receipt in receipts:
        if receipt.path == path or (receipt.relative is None and receipt.id == compute_key(path)):
            return receipt

    def signs(receipt: Receipt) -> int:
        alike = (receipt.fingerprint in (None, fingerprint)) + (receipt.relative == relative)
        return alike + (alike and _is_gone(receipt.path))

    likeliest = max(receipts, key=signs, default=None)
    return likeliest if likeliest and signs(likeliest) >= 2 else None


def _is_gone(path: str) -> bool:
    with suppress(Exception):  # a store that cannot be reached may still hold it
        return not as_path(path).exists()
    return False


def _migrate(receipts: Receipts) -> None:
    """Converts the hidden files of mitoray 0.3.0, which knew only the size of each result."""
    store = receipts.folder / "summary.rows"
    if not store.exists():
        return
    with lock_folder(receipts.folder, wait=True):
        rows = json.loads(read_if_present(store) or "{}")
        for owner, row in rows.items():
            receipt = Receipt(id=owner, path=str(as_path(row["image"]).resolve()), row=row)
            if content := read_if_present(receipts.folder / f"{owner}.receipt"):
                _add_digests(receipt, json.loads(content), receipts.results)
            write_atomically(receipts.folder / f"{owner}.image", receipt.as_json())
        if rows:
            receipts.write_tables({f"{SUMMARY_NAME}.csv": rows})
        for old in store, *(receipts.folder / f"{owner}.receipt" for owner in rows):
            old.unlink(missing_ok=True)


def _add_digests(receipt: Receipt, old: dict[str, Any], results: Path) -> None:
    receipt.name = next(iter(old["sizes"])).removesuffix(".csv")
    values = old["result"]
    summary = {"image": receipt.row["image"]} | {
        k: v for k, v in values.items() if k != "detections"
    }
    if spot := values["hotspot"]:
        left, top = spot["x"], spot["y"]
        right, bottom = left + spot["width"], top + spot["height"]
        square = [(left, top), (right, top), (right, bottom), (left, bottom)]
        values = values | {"hotspot": spot | {"outlines": [square]}}
    contents = result_files(receipt.name, summary["image"], Findings(Detections(**values)))
    contents[f"{receipt.name}.json"] = json.dumps(summary, indent=1).encode()
    overview = f"{receipt.name}{OVERVIEW_SUFFIX}"
    if len(picture := read_if_present(results / overview) or b"") == old["sizes"].get(overview):
        contents[overview] = picture
    receipt.digests = {file: digest_bytes(content) for file, content in contents.items()}


UNEDITED = "unedited"
"""The subfolder for the new version of a file that a person has edited."""

RECOUNTED = "recounted"
"""The subfolder for a person's marks with their new hotspot."""


class Results:
    """A folder of results, into which several commands may write at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.receipts = Receipts(folder)

    def find_finished(self, receipt: Receipt, key: str) -> Detections | None:
        """Returns an earlier command's result for the same input, unless a file must be written."""
        result = self.receipts.read_result(receipt) if receipt.key == key else None
        if result is None:
            return None
        originals = result_files(receipt.name, receipt.row["image"], Findings(result))
        edited = []
        for file, digest in receipt.digests.items():
            content = read_if_present(self.folder / file)
            if content is None or not (self.folder / _usual_place(file)).exists():
                return None
            if digest_bytes(content) == digest:
                continue
            if receipt.wrote(file, content) or _is_cut_short(content, originals.get(file, b"")):
                return None
            edited.append(file)
        for file in edited:
            log.warning(
                f"{self.folder / file}: keeps your edits. Delete it to get the model's again."
            )
        self.receipts.save(receipt)
        return result

    def write(self, receipt: Receipt, key: str, findings: Findings) -> None:
        name = self.receipts.claim_name(receipt)
        contents = result_files(name, receipt.row["image"], findings)
        placed = {
            self._place(receipt, file, content): content for file, content in contents.items()
        }
        if findings.basis:
            self.receipts.write_basis(receipt, findings.basis)
        self.receipts.write_result(receipt, key, findings.result)
        self._replace(receipt, key, {"name": name} | summary_row(findings.result), placed)

    def list_corrected(self) -> list[tuple[Receipt, Path]]:
        """Returns each image whose marks a person has corrected, with the file that holds them."""
        receipts = sorted(self.receipts.read_all(), key=lambda own: own.name)
        reviews = self._pair_reviews(receipts)
        corrected = []
        for receipt in receipts:
            file = f"{receipt.name}.geojson"
            content = read_if_present(self.folder / file)
            if receipt.id in reviews:
                corrected.append((receipt, reviews[receipt.id]))
            elif content is not None and not receipt.wrote(file, content):
                corrected.append((receipt, self.folder / file))
        return corrected

    def _pair_reviews(self, receipts: list[Receipt]) -> dict[str, Path]:
        """Returns the file under reviewed/ for each image's id. No file there goes unused."""
        owners = {as_path(own.path).name.casefold(): own for own in receipts if own.name}
        owners |= {own.name.casefold(): own for own in receipts if own.name}
        folder, reviews = self.folder / REVIEWED, dict[str, Path]()
        for path in find_files(folder) if folder.is_dir() else ():
            named = re.fullmatch(
                r"(.+?)((\.geojson|\.json)(\.gz|\.zip)?|\.zip)", path.name.casefold()
            )
            if not named or named[1] not in owners:
                raise MitorayError(
                    f"{path}: is not the GeoJSON of an image in summary.csv. Name it as that"
                    " image's NAME.geojson, or move it away."
                )
            if (twin := reviews.setdefault(owners[named[1]].id, path)) != path:
                raise MitorayError(f"{path}: is for the same image as {twin.name}. Keep one.")
        return reviews

    def has_overview(self, receipt: Receipt) -> bool:
        return any(file.endswith(OVERVIEW_SUFFIX) for file in receipt.digests)

    def revise(self, receipt: Receipt, findings: Findings) -> None:
        """Puts a reviewed result in the model's place. The files of marks stay as they are."""
        name, marks = receipt.name, f"{receipt.name}.geojson"
        contents = result_files(name, receipt.row["image"], findings)
        contents[f"{RECOUNTED}/{marks}"] = contents.pop(marks)
        del contents[f"midog/{name}.json"]
        placed = {self._place(receipt, file, own): own for file, own in contents.items()}
        kept = {f: d for f, d in receipt.digests.items() if _usual_place(f) not in contents}
        self.receipts.write_result(receipt, receipt.key or "", findings.result)
        row = {"name": name} | summary_row(findings.result)
        self._replace(receipt, receipt.key, row, placed, kept)

    def fail(self, receipt: Receipt, error: str) -> None:
        """Notes the error, and withdraws the image's earlier results."""
        for file in receipt.digests:
            content = read_if_present(self.folder / file)
            if content is not None and not receipt.wrote(file, content):
                log.warning(f"{self.folder / file}: is out of date, but is kept for your edits.")
        self._replace(receipt, None, {"error": error}, {})

    def summarise(self) -> None:
        """Brings summary.csv up to date, with a row for each input of any command."""
        if not self.receipts.folder.exists():  # the command was refused before any image
            return
        with lock_folder(self.receipts.folder, wait=True):
            rows = {receipt.id: receipt.row for receipt in self.receipts.read_all()}
            written = self.receipts.read_tables()
            for file in _places(f"{SUMMARY_NAME}.csv"):
                if self._update_table(file, written.get(file, {}), rows):
                    break
            self.receipts.write_tables(written | {file: rows})
        if file != f"{SUMMARY_NAME}.csv":
            self._tell_moved(file)

    def _update_table(self, file: str, written: Table, rows: Table) -> bool:
        """Returns whether the table at `file` could take `rows` without losing an edit."""
        content = read_if_present(self.folder / file)
        if content is None or content == render_table(written):
            updated: bytes | None = render_table(rows)
        else:
            updated = merge_table(content, written, rows)
        if updated is not None and updated != content:
            write_atomically(self.folder / file, updated)
        return updated is not None

    def _place(self, receipt: Receipt, file: str, content: bytes) -> str:
        """Returns the first place for `file` that holds nothing of a person's."""

        def is_free(place: str) -> bool:
            there = read_if_present(self.folder / place)
            if there is None or there == content:
                return True
            return receipt.wrote(place, there) or _is_cut_short(there, content)

        place = next(filter(is_free, _places(file)))
        if place != file:
            self._tell_moved(place)
        return place

    def _replace(
        self,
        receipt: Receipt,
        key: str | None,
        row: dict[str, object],
        files: Mapping[str, bytes],
        kept: Mapping[str, str] = {},
    ) -> None:
        """Writes new files. The receipt comes first and knows both versions, in case of a kill.

        Earlier files go, but for those whose digests are `kept`.
        """
        present = {
            file: read_if_present(self.folder / file) for file in receipt.digests | receipt.earlier
        }
        earlier = {
            f: digest_bytes(c) for f, c in present.items() if c is not None and receipt.wrote(f, c)
        }
        receipt.key, receipt.earlier = key, earlier
        receipt.digests = {**kept, **{file: digest_bytes(own) for file, own in files.items()}}
        receipt.row = {"image": receipt.row["image"]} | row
        self.receipts.save(receipt)
        for file in earlier.keys() - receipt.digests.keys():
            (self.folder / file).unlink(missing_ok=True)
        for file, content in files.items():
            write_atomically(self.folder / file, content)

    def _tell_moved(self, place: str) -> None:
        usual = self.folder / _usual_place(place)
        log.warning(f"{usual}: keeps your edits. The new version is {self.folder / place}.")


def _places(file: str) -> Iterator[str]:
    yield from (file, f"{UNEDITED}/{file}")
    yield from (f"{UNEDITED}-{number}/{file}" for number in itertools.count(2))


def _usual_place(place: str) -> str:
    folder, slash, file = place.partition("/")
    return file if slash and folder.startswith(UNEDITED) else place


def _is_cut_short(content: bytes, whole: bytes) -> bool:
    """Tells whether `content` is `whole` broken off within a line, which no person's edit is."""
    at_the_break = whole[len(content) - 1 : len(content) + 1]
    return not content or (whole.startswith(content) and b"\n" not in at_the_break)
