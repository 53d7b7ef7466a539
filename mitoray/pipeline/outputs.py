"""The folder that `detect` writes: whose each name is, and which results are finished."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mitoray.common.files import key_of, write_atomically
from mitoray.common.storage import make_folder, read_whole
from mitoray.data.listing import OVERVIEW_SUFFIX
from mitoray.pipeline.exports import as_csv, as_geojson, as_midog, as_table, summary_row
from mitoray.pipeline.results import Detections

SUMMARY = "summary"


class _Receipt(BaseModel):
    """Written last. `key` covers all that the result depends on, and `sizes` its files."""

    key: str
    sizes: dict[str, int]
    result: Detections


def _files(name: str) -> list[str]:
    plain = [f"{name}{suffix}" for suffix in (".csv", ".geojson", OVERVIEW_SUFFIX)]
    return [*plain, f"midog/{name}.json", f"{name}.json"]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.hidden = folder, folder / ".mitoray"
        self.rows: dict[str, dict[str, Any]] = {}

    def finished(self, source: Path, key: str) -> Detections | None:
        """An earlier command's result for the same input, if its files are whole."""
        with suppress(FileNotFoundError, ValueError):
            receipt = _Receipt.model_validate_json(read_whole(self._receipt(source)))
            sizes = {name: (self.folder / name).stat().st_size for name in receipt.sizes}
            if (receipt.key, receipt.sizes) == (key, sizes):
                self._note(source, summary_row(receipt.result), self._name(source))
                return receipt.result
        return None

    def write(self, source: Path, key: str, result: Detections, overview: bytes | None) -> None:
        name = self._name(source)
        files = _files(name)
        for stale in self._receipt(source), self.folder / files[-1], self.folder / files[2]:
            stale.unlink(missing_ok=True)
        values = {"image": str(source), **result.model_dump(exclude={"detections"})}
        contents = (
            as_csv(result).encode(),
            json.dumps(as_geojson(result)).encode(),
            overview,
            json.dumps(as_midog(result)).encode(),
            json.dumps(values, indent=1).encode(),
        )
        written = {file: content for file, content in zip(files, contents, strict=True) if content}
        for file, content in written.items():
            write_atomically(self.folder / file, content)
        sizes = {file: len(content) for file, content in written.items()}
        receipt = _Receipt(key=key, sizes=sizes, result=result)
        write_atomically(self._receipt(source), receipt.model_dump_json())
        self._note(source, summary_row(result), name)

    def fail(self, source: Path, error: str) -> None:
        self._note(source, {"error": error}, "")

    def summarise(self) -> None:
        """Rows of earlier commands into this folder are kept."""
        store, rows = self.hidden / "summary.rows", {}
        with suppress(FileNotFoundError, ValueError):
            rows = json.loads(read_whole(store))
        rows |= self.rows
        write_atomically(store, json.dumps(rows))
        table = as_table(sorted(rows.values(), key=lambda row: row["image"]))
        name = self._claim(SUMMARY, key_of(SUMMARY))
        write_atomically(self.folder / f"{name}.csv", table.encode(errors="backslashreplace"))

    def _note(self, source: Path, row: dict[str, Any], name: str) -> None:
        self.rows[_owner(source)] = {"image": str(source), "name": name} | row

    def _receipt(self, source: Path) -> Path:
        return self.hidden / f"{_owner(source)}.receipt"

    def _name(self, source: Path) -> str:
        return self._claim(source.stem, _owner(source))

    def _claim(self, wanted: str, owner: str) -> str:
        """The name wanted, unless another image or a file of the user's has it.

        A hidden file records whose a name is, so the rule holds from one command to the next.
        """
        for name in (wanted, f"{wanted}-{owner[:8]}"):
            claim = self.hidden / f"{name.casefold()}.owner"
            if claim.exists() and claim.read_text() == owner:
                return name
            if not any((self.folder / file).exists() for file in _files(name)):
                make_folder(claim.parent)
                with suppress(FileExistsError), claim.open("xb") as file:
                    file.write(owner.encode())
                    return name
        return f"{wanted}-{owner}"


def _owner(source: Path) -> str:
    return key_of(str(source.resolve()))
