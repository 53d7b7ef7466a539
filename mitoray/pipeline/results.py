"""What the pipeline answers, alike in Python, in files and over HTTP."""

from pydantic import BaseModel

from mitoray.pipeline.hotspot import Hotspot


class Detection(BaseModel, frozen=True):
    """In the image's own pixels, from its top left corner."""

    x: float
    y: float
    probability: float


class Detections(BaseModel, frozen=True):
    count: int
    detections: list[Detection]
    tissue_mm2: float
    mpp: float
    hotspot: Hotspot | None
    threshold: float
    model: str


class Classification(BaseModel, frozen=True):
    """`probability` is that of the model's positive class."""

    label: str
    positive: bool
    probability: float
    model: str
