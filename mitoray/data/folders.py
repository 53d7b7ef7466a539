"""A data folder and its settings, from dataset.yaml and from the configuration."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from mitoray.common.settings import Settings, read_mapping, validate
from mitoray.common.storage import StoredPath
from mitoray.data.resolution import FolderMpp

SETTINGS_NAMES = ("dataset.yaml", "dataset.yml")
Format = Literal[
    "csv", "xy", "tupac", "voc", "asap", "coco", "midog", "geojson", "yolo", "sliderunner", "mask"
]


class FolderSettings(Settings):
    mpp: float | None = None
    case: str | None = None
    positive: tuple[str, ...] | None = None
    negative: tuple[str, ...] | None = None
    format: Format | None = None
    complete: bool | None = None

    @field_validator("format", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return re.sub(r"[\d+]+$", "", value.strip().lower()) if isinstance(value, str) else value

    @field_validator("mpp", mode="before")
    @classmethod
    def _decimal_comma(cls, value: Any) -> Any:
        return value.replace(",", ".") if isinstance(value, str) else value

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _single_label(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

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

    def resolved(self) -> FolderSettings:
        overrides = self.model_dump(exclude={"path"}, exclude_none=True)
        return own_settings(self.path).model_copy(update=overrides)


def is_settings_file(path: Path) -> bool:
    return path.name.lower() in SETTINGS_NAMES


def own_settings(folder: Path) -> FolderSettings:
    return _settings_in(folder) or FolderSettings()


def _settings_in(folder: Path) -> FolderSettings | None:
    for path in sorted(filter(is_settings_file, folder.iterdir())):
        return validate(FolderSettings, read_mapping(path), path)
    return None


def nearest_mpp(folder: Path) -> float | None:
    """The resolution in the closest dataset.yaml: in `folder`, or in one of the two above it."""
    for here in (folder.absolute(), *folder.absolute().parents[:2]):
        with suppress(PermissionError):  # a folder above the data may be closed to listing
            if settings := _settings_in(here):
                return None if settings.mpp is None else FolderMpp(settings.mpp)
    return None
