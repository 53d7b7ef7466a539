"""Progress bars and notices, on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(label: str, total: int | None = None, items: Iterable[Any] | None = None) -> tqdm:
    """A bar that shows only when the work lasts, and rarely when stderr is a log file."""
    interval_s = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        items, desc=label, total=total, delay=1, mininterval=interval_s, maxinterval=interval_s
    )


def notice(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
