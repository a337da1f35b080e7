"""Keeps optional work to a share of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TimeBudget:
    """It goes by this rank's clock, so it must never decide a route or a collective."""

    def __init__(self, share: float) -> None:
        self._share, self._next = share, 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._next = time.monotonic() + (time.thread_time() - began) / self._share
