"""cases.csv: what a data folder says of each case, such as its tumour or its scanner."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mitoray.errors import MitorayError, UsageError
from mitoray.io.folders import CASES_NAME, is_cases_file
from mitoray.io.tables import DELIMITERS, Row, fill_row, normalise_heading, split_below, split_rows
from mitoray.storage import read_text


@dataclass(frozen=True)
class CaseColumn:
    """One column of a table of cases: each case's value, which may be empty."""

    path: Path
    name: str
    values: dict[str, str]

    def look_up(self, names: Sequence[str]) -> str:
        """Returns the value of a case that goes by any of `names`, or raises `MitorayError`."""
        folded = {name.casefold() for name in names}
        rows = [name for name in names if name in self.values][:1]
        rows = rows or [case for case in self.values if case.casefold() in folded]
        if not rows:
            raise MitorayError(
                f"{self.path}: has no row for the case '{names[0]}'. {self._advise(names[0])}"
            )
        value = self.values[rows[0]]
        if any(self.values[row].casefold() != value.casefold() for row in rows):
            raise MitorayError(
                f"{self.path}: '{rows[0]}' and '{rows[1]}' could both be the case '{names[0]}'."
                " Keep one of those rows."
            )
        if not value:
            raise MitorayError(
                f"{self.path}: the case '{rows[0]}' has nothing under '{self.name}'."
                " Fill it in, if need be with 'unknown'."
            )
        return value

    def _advise(self, missing: str) -> str:
        if (short := missing.lstrip("0")) in self.values:
            return f"If '{short}' is that case, restore the zeros that a spreadsheet dropped."
        return "Add one; 'mitoray inspect' lists the cases."


def read_case_column(folder: Path, name: str) -> CaseColumn:
    """Reads one column of the cases.csv at the top of a data folder."""
    path = min(filter(is_cases_file, folder.iterdir()), default=None)
    if path is None:
        raise UsageError(
            f"{folder / CASES_NAME}: is not there, so scores cannot be grouped by '{name}'."
            f" Write it, with the header 'case,{name}' and a row for each case."
        )
    header, rows = _find_header(path, name)
    case_at, value_at = (_find_column(path, header, wanted) for wanted in ("case", name))
    values: dict[str, str] = {}
    for line, cells in rows:
        cells = fill_row(
            cells, header, f"{path}, line {line}", "Put quotes around a cell that has a comma."
        )
        case, value = cells[case_at], " ".join(cells[value_at].split())
        if case and values.setdefault(case, value).casefold() != value.casefold():
            raise MitorayError(
                f"{path}, line {line}: the case '{case}' has '{value}' under '{name}', but"
                f" '{values[case]}' in an earlier row. Keep one row for each case."
            )
    return CaseColumn(path, name, values)


def _find_header(path: Path, name: str) -> tuple[list[str], list[Row]]:
    """Returns the row that names the columns, and the rows below. A title may say 'case' too."""
    options = [
        (rows, index)
        for _, rows in split_rows(read_text(path), DELIMITERS)
        for index, (_, cells) in enumerate(rows)
        if "case" in map(normalise_heading, cells)
    ]
    if not options:
        raise MitorayError(
            f"{path}: has no header that names the column 'case'. Start it with 'case,{name}'."
        )

    def fit(option: tuple[list[Row], int]) -> tuple[bool, int]:
        rows, index = option
        headings = list(filter(None, map(normalise_heading, rows[index][1])))
        return normalise_heading(name) in headings, len(headings)

    return split_below(*max(options, key=fit))


def _find_column(path: Path, header: list[str], name: str) -> int:
    wanted = normalise_heading(name)
    found = [at for at, cell in enumerate(header) if cell and normalise_heading(cell) == wanted]
    if not found:
        listed = ", ".join(f"'{cell}'" for cell in header if cell)
        raise UsageError(f"{path}: has no column '{name}'. Add it, or group by one of {listed}.")
    if len(found) > 1:
        raise MitorayError(f"{path}: has {len(found)} columns named '{name}'. Keep one of them.")
    return found[0]
