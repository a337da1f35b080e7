"""Limits optional work, such as drawing pictures, to a share of the wall-clock time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TimeBudget:
    """After each piece of work, imposes a pause in proportion to the CPU time that it took.

    It goes by this rank's clock, so it must never decide a route or a collective.

    Args:
        share: The fraction of the time that the work may take, such as 0.002.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._pause_ends = 0.0  # by time.monotonic()

    def is_due(self) -> bool:
        """Return whether the pause is over, so that the work may run again."""
        return time.monotonic() >= self._pause_ends

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Charge the CPU time that this thread spends inside the block, and start the pause."""
        began = time.thread_time()
        try:
            yield
        finally:
            self._pause_ends = time.monotonic() + (time.thread_time() - began) / self._share
