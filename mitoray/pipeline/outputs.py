"""The folder that `detect` writes. What a person has changed there is never replaced."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from mitoray.common.files import digest_bytes, read_if_present, write_atomically
from mitoray.common.locks import exclusive
from mitoray.common.progress import notice
from mitoray.pipeline.exports import SUMMARY_NAME, result_files, summary_row
from mitoray.pipeline.receipts import Receipt, Receipts
from mitoray.pipeline.results import Detections, Findings
from mitoray.pipeline.summary import Table, merge_table, render_table

UNEDITED = "unedited"
"""The subfolder for the new version of a file that a person has edited."""


class Results:
    """Several commands may write into one folder at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.receipts = Receipts(folder)

    def finished(self, receipt: Receipt, key: str) -> Detections | None:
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
            notice(f"{self.folder / file}: keeps your edits. Delete it to get the model's again.")
        self.receipts.save(receipt)
        return result

    def write(self, receipt: Receipt, key: str, findings: Findings) -> None:
        name = self.receipts.claim_name(receipt)
        contents = result_files(name, receipt.row["image"], findings)
        placed = {
            self._place(receipt, file, content): content for file, content in contents.items()
        }
        self.receipts.write_result(receipt, key, findings.result)
        self._replace(receipt, key, {"name": name} | summary_row(findings.result), placed)

    def fail(self, receipt: Receipt, error: str) -> None:
        """Notes the error, and withdraws the image's earlier results."""
        for file in receipt.digests:
            content = read_if_present(self.folder / file)
            if content is not None and not receipt.wrote(file, content):
                notice(f"{self.folder / file}: is out of date, but is kept for your edits.")
        self._replace(receipt, None, {"error": error}, {})

    def summarise(self) -> None:
        """Brings summary.csv up to date, with a row for each input of any command."""
        with exclusive(self.receipts.folder, wait=True):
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
        self, receipt: Receipt, key: str | None, row: dict[str, object], files: Mapping[str, bytes]
    ) -> None:
        """The receipt comes first and knows both versions, so a kill leaves no file unexplained."""
        present = {
            file: read_if_present(self.folder / file) for file in receipt.digests | receipt.earlier
        }
        earlier = {
            f: digest_bytes(c) for f, c in present.items() if c is not None and receipt.wrote(f, c)
        }
        receipt.key, receipt.earlier = key, earlier
        receipt.digests = {file: digest_bytes(content) for file, content in files.items()}
        receipt.row = {"image": receipt.row["image"]} | row
        self.receipts.save(receipt)
        for file in earlier.keys() - files.keys():
            (self.folder / file).unlink(missing_ok=True)
        for file, content in files.items():
            write_atomically(self.folder / file, content)

    def _tell_moved(self, place: str) -> None:
        usual = self.folder / _usual_place(place)
        notice(f"{usual}: keeps your edits. The new version is {self.folder / place}.")


def _places(file: str) -> Iterator[str]:
    yield from (file, f"{UNEDITED}/{file}")
    yield from (f"{UNEDITED}-{number}/{file}" for number in itertools.count(2))


def _usual_place(place: str) -> str:
    folder, slash, file = place.partition("/")
    return file if slash and folder.startswith(UNEDITED) else place


def _is_cut_short(content: bytes, whole: bytes) -> bool:
    """Whether `content` is `whole` broken off within a line, which no person's edit is."""
    at_the_break = whole[len(content) - 1 : len(content) + 1]
    return not content or (whole.startswith(content) and b"\n" not in at_the_break)
