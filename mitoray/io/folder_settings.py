"""dataset.yaml: what a data folder says of its images and its marks."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from mitoray.errors import UsageError
from mitoray.io.images import FolderMpp
from mitoray.settings import Settings, read_mapping, validate
from mitoray.storage import StoredPath

SETTINGS_NAMES = ("dataset.yaml", "dataset.yml")
_MEANT_AS_SETTINGS = re.compile(r"(?i)dataset( ?\(\d+\))?\.ya?ml(\.(txt|rtf|ya?ml))?")
"""The names that editors and browsers make of dataset.yaml."""

Format = Literal[
    "csv", "tsv", "xlsx", "xy", "tupac", "voc", "asap", "imagescope", "ndpa", "cvat", "cellcounter",
    "imagej", "coco", "midog", "geojson", "labelme", "yolo", "sliderunner", "mask",
]  # fmt: skip
Unit = Literal["px", "um", "mm", "nm", "fraction", "percent"]
UNIT_WORDS: dict[Unit, str] = {
    "px": r"px|pix(el)?s?",
    "um": r"[uµ\u03bc]m|microns?|micromet(er|re)s?",
    "mm": r"mm|millimet(er|re)s?",
    "nm": r"nm|nanomet(er|re)s?",
    "fraction": r"frac(tions?)?|norm(ali[sz]ed)?|rel(ative)?",
    "percent": r"percent|pct",
}


def parse_unit(word: str) -> Unit | None:
    return next((u for u, words in UNIT_WORDS.items() if re.fullmatch(words, word, re.I)), None)


class FolderSettings(Settings):
    """The keys of dataset.yaml."""

    mpp: float | None = None
    case: str | None = None
    positive: tuple[str, ...] | None = None
    negative: tuple[str, ...] | None = None
    regions: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    rater: str | None = None
    unit: Unit | None = None
    anchor: Literal["corner", "centre"] | None = None
    format: Format | None = None
    complete: bool | None = None

    @field_validator("format", mode="before")
    @classmethod
    def _spell_format(cls, value: Any) -> Any:
        return re.sub(r"[\d+]+$|[\s_]", "", value.lower()) if isinstance(value, str) else value

    @field_validator("unit", mode="before")
    @classmethod
    def _spell_unit(cls, value: Any) -> Any:
        return parse_unit(value) or value if isinstance(value, str) else value

    @field_validator("anchor", mode="before")
    @classmethod
    def _spell_anchor(cls, value: Any) -> Any:
        return value.lower().replace("center", "centre") if isinstance(value, str) else value

    @field_validator("mpp", mode="before")
    @classmethod
    def _decimal_comma(cls, value: Any) -> Any:
        return value.replace(",", ".") if isinstance(value, str) else value

    @field_validator("positive", "negative", "regions", "ignore", mode="before")
    @classmethod
    def _list_labels(cls, value: Any) -> Any:
        """Takes one label for a list, and `Tumor: Mitosis` for a label though YAML does not."""
        if value is None:
            return None
        listed = value if isinstance(value, list | tuple) else [value]
        return [
            ": ".join(map(str, *own.items())) if isinstance(own, dict) and len(own) == 1 else own
            for own in listed
        ]

    @field_validator("case")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern


class Folder(FolderSettings):
    """A folder with the settings that overrule its dataset.yaml."""

    path: StoredPath

    def resolve_settings(self) -> FolderSettings:
        overrides = self.model_dump(exclude={"path"}, exclude_none=True)
        return read_folder_settings(self.path).model_copy(update=overrides)


def is_settings_file(path: Path) -> bool:
    return bool(_MEANT_AS_SETTINGS.fullmatch(path.name))


def read_folder_settings(folder: Path) -> FolderSettings:
    return _find_settings(folder) or FolderSettings()


def _find_settings(folder: Path) -> FolderSettings | None:
    found = sorted(filter(is_settings_file, folder.iterdir()))
    if not found:
        return None
    path, *others = found
    if others:
        raise UsageError(f"{path}: has {others[0].name} beside it. Keep one, named dataset.yaml.")
    if path.name.lower() not in SETTINGS_NAMES:
        raise UsageError(f"{path}: would not be read under this name. Rename it to dataset.yaml.")
    return validate(FolderSettings, read_mapping(path, as_text=True), path)


def find_nearest_mpp(folder: Path) -> float | None:
    """Returns the resolution in the dataset.yaml of `folder`, or of one of the two above it."""
    for here in (folder.absolute(), *folder.absolute().parents[:2]):
        with suppress(PermissionError, FileNotFoundError):  # it may be closed to listing
            if settings := _find_settings(here):
                return None if settings.mpp is None else FolderMpp(settings.mpp)
    return None
