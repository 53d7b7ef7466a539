"""What the reports share: their templates, and files that are embedded in a page."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np
from PIL import Image as Pillow

from mitoray.classifiers.kinds import TITLES
from mitoray.inference.exports import write_csv


def render_page(template: str, **values: Any) -> str:
    return _load_templates().get_template(template).render(**values)


@cache
def _load_templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mitoray.evaluation"),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": _format_figure, "csv": encode_csv}
    templates.globals["classifier_titles"] = TITLES
    return templates


def _format_figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def encode_file(media_type: str, content: bytes) -> str:
    """Returns an address that holds the file itself."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_jpeg(pixels: np.ndarray) -> str:
    jpeg = io.BytesIO()
    Pillow.fromarray(pixels).save(jpeg, "JPEG", quality=88)
    return encode_file("image/jpeg", jpeg.getvalue())


def encode_csv(rows: Iterable[Sequence[Any]]) -> str:
    return encode_file("text/csv", write_csv(rows))
