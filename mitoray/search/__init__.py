"""Hummingbird and butterfly searchers: ask/tell optimisers, and their Ray Tune adapters."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mitoray.search.ahba import AHBA, PaperAHBA
from mitoray.search.cboa import CBOA, PaperBOA, PaperCBOA
from mitoray.search.swarm import RandomSearch

if TYPE_CHECKING:
    from mitoray.search.adapter import AHBASearch, CBOASearch, SwarmSearch

__all__ = [
    "AHBA",
    "CBOA",
    "AHBASearch",
    "CBOASearch",
    "PaperAHBA",
    "PaperBOA",
    "PaperCBOA",
    "RandomSearch",
    "SwarmSearch",
]


def __getattr__(name: str) -> Any:
    """Imports the adapters only when they are asked for, since they import Ray."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("mitoray.search.adapter"), name)
