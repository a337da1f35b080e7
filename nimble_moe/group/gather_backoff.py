"""Stops gathering counts while a group's all-to-alls gain nothing from planning."""

import math

PATIENCE = 32  # direct calls in a row, after which a group stops gathering counts
QUIET_CALLS = 100  # the most calls that it then leaves unplanned
TINY_QUIET_CALLS = 1000  # or so many, if none was above min_bytes
PROBE_CALLS = 4  # several, since a layer's calls differ: tokens, probabilities, combine
_GATHER_SHARE = 0.01  # of the exchanges' time


class GatherBackoff:
    """Decides which all-to-alls gather counts. It moves only on what all ranks have seen."""

    def __init__(self) -> None:
        self._direct_left, self._quiet_left = PATIENCE, 0
        self._shares: list[float] = []
        self._tiny, self._back_off = False, 0

    @property
    def is_stock(self) -> bool:
        """Whether the next call is to be torch's own, as it is after only tiny ones."""
        return self._tiny and self._quiet_left > 0

    def is_due(self) -> bool:
        """Ask once for each call."""
        self._quiet_left -= 1
        return self._quiet_left < 0

    def saw(self, planned: bool, gather_share: float = 1.0) -> int:
        """Returns the quiet calls that now follow.

        Beside a long exchange a gather costs little, and it finds a slow link sooner.
        """
        self._back_off = 0
        self._direct_left = PATIENCE if planned else self._direct_left - 1
        self._shares = [] if planned else [*self._shares, gather_share]
        if self._direct_left == 0:
            self._tiny = min(self._shares) == math.inf
            quiet = min(PROBE_CALLS * min(self._shares) / _GATHER_SHARE, QUIET_CALLS)
            self._quiet_left = TINY_QUIET_CALLS if self._tiny else int(quiet)
            self._direct_left, self._shares = PROBE_CALLS, []
        return max(self._quiet_left, 0)

    def gave_up(self) -> int:
        """An asynchronous call stopped waiting for its peers. Returns the quiet calls to follow."""
        self._tiny, self._quiet_left = False, self._back_off
        self._back_off = min(2 * self._back_off + 1, TINY_QUIET_CALLS)
        return self._quiet_left
