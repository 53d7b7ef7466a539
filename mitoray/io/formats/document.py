"""An annotation file as the readers get it, and what they make of it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mitoray.io.folder_settings import FolderSettings, Format
from mitoray.io.marks import Annotation, NotAnnotationsError
from mitoray.storage import decode_text

Listing = dict[str | None, Annotation | None]
"""Marks by the name of their image, or under None for the image of the file's own name.

An image that the file declares unlabelled has None in place of marks.
"""


@dataclass(frozen=True)
class Document:
    """A file's content, unpacked. `suffix` is that of the content, such as .geojson for .gz.

    `has_image` says whether an image has the file's name.
    """

    path: Path
    suffix: str
    content: bytes
    settings: FolderSettings
    has_image: bool

    @cached_property
    def text(self) -> str:
        return decode_text(self.content, self.path)

    def parse_json(self) -> Any:
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise NotAnnotationsError(
                f"{self.path}: is not valid JSON ({error}). Export it again."
            ) from None

    def require(self, *formats: Format) -> None:
        """Raises `NotAnnotationsError` if dataset.yaml asks for another format than these."""
        if self.settings.format not in (None, *formats):
            raise NotAnnotationsError(
                f"{self.path}: has the format '{formats[0]}', but dataset.yaml asks for"
                f" '{self.settings.format}'. Correct 'format' there."
            )

    def list_one(self, annotation: Annotation, stated_image: object = None) -> Listing:
        """Gives marks to the image of the file's name or, failing one, to that which it names."""
        return {None if self.has_image or not stated_image else str(stated_image): annotation}
