"""Ctrl-C at a moment of our choosing: Ray can swallow it, or leave a process behind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def signals_deferred() -> Iterator[list[int]]:
    """Collects stop signals, and delivers the first when the block ends.

    It also undoes what the block does to their handlers.
    """
    arrived: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for stop in (signal.SIGINT, signal.SIGTERM):
            handlers[stop] = signal.getsignal(stop)
            if handlers[stop] != signal.SIG_IGN:
                signal.signal(stop, lambda number, _: arrived.append(number))
    try:
        yield arrived
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        if arrived:
            signal.raise_signal(arrived[0])
