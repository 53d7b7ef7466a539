"""Finds and counts mitotic figures in H&E images, for research."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mitoray.api.calibration import calibrate as calibrate
    from mitoray.api.cross_validation import crossval as crossval
    from mitoray.api.demo import demo as demo
    from mitoray.api.detection import classify as classify
    from mitoray.api.detection import detect as detect
    from mitoray.api.downloading import download as download
    from mitoray.api.evaluation import compare as compare
    from mitoray.api.evaluation import evaluate as evaluate
    from mitoray.api.inspection import inspect as inspect
    from mitoray.api.recounting import recount as recount
    from mitoray.api.reviewing import review as review
    from mitoray.api.runs import models as models
    from mitoray.api.runs import rollback as rollback
    from mitoray.api.runs import status as status
    from mitoray.api.runs import stop as stop
    from mitoray.api.runs import train as train
    from mitoray.api.runs import trials as trials
    from mitoray.api.runs import tune as tune
    from mitoray.api.serving import serve as serve
    from mitoray.api.serving import service as service
    from mitoray.errors import MitorayError as MitorayError
    from mitoray.inference.pipeline import load as load

__version__ = "0.4.0"

_HOMES = {
    "MitorayError": "errors",
    "calibrate": "api.calibration",
    "classify": "api.detection",
    "compare": "api.evaluation",
    "crossval": "api.cross_validation",
    "demo": "api.demo",
    "detect": "api.detection",
    "download": "api.downloading",
    "evaluate": "api.evaluation",
    "inspect": "api.inspection",
    "load": "inference.pipeline",
    "models": "api.runs",
    "recount": "api.recounting",
    "review": "api.reviewing",
    "rollback": "api.runs",
    "serve": "api.serving",
    "service": "api.serving",
    "status": "api.runs",
    "stop": "api.runs",
    "train": "api.runs",
    "trials": "api.runs",
    "tune": "api.runs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Imports a verb when it is first used, so that each pays only for its own libraries."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mitoray' has no attribute '{name}'")
    return getattr(import_module(f"mitoray.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
