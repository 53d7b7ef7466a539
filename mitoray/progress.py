"""Messages and progress bars."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("mitoray")
"""Takes every message for the user. The command line prints it; a program configures it itself."""


def show_progress(
    label: str,
    total: int | None = None,
    items: Iterable[Any] | None = None,
    done: int = 0,
    hidden: bool = False,
) -> tqdm:
    """Returns a bar that shows only when the work lasts, and rarely when stderr is a log file."""
    interval_s = 0.2 if sys.stderr.isatty() else 20
    timing = {"delay": 1, "mininterval": interval_s, "maxinterval": interval_s}
    return tqdm(items, desc=label, total=total, initial=done, disable=hidden, **timing)
