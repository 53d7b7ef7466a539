"""The record of one trial."""

from pydantic import BaseModel

from mitoray.classifiers.settings import Kind, Parameters

UNTUNED = "untuned"


class Trial(BaseModel, frozen=True):
    """`score` is the mean of `fold_scores`, and None if the trial failed or was stopped early."""

    number: int
    classifier: Kind
    searcher: str
    parameters: Parameters
    score: float | None
    fold_scores: list[float]
    seconds: float
    error: str | None = None
