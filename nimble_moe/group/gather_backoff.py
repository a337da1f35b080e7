"""Pauses the count gathers of a group whose all-to-alls gain nothing from planning.

A gather costs a collective and a host sync. So after a run of calls that all went direct, the group
pauses: it sends directly and gathers nothing. Then it gathers for a few calls, to check whether the
traffic or the links have changed, and either goes back to planning or pauses again.
"""

import math

DIRECT_CALLS_BEFORE_PAUSE = 32  # direct calls in a row, after which the first pause starts
MAX_PAUSE_CALLS = 100  # the longest pause, in calls
TINY_PAUSE_CALLS = 1000  # the pause if none of the calls was above `Config.min_bytes`
# The calls that gather between two pauses. One would not do, since a layer's calls differ: tokens,
# probabilities, and the combine.
RECHECK_CALLS = 4
_TARGET_GATHER_SHARE = 0.01  # of the exchanges' time


class GatherBackoff:
    """Decides which all-to-alls gather counts. Its inputs, and so its state, agree on all ranks."""

    def __init__(self) -> None:
        self._direct_calls_left = DIRECT_CALLS_BEFORE_PAUSE  # until the next pause
        self._paused_calls_left = 0  # negative when the last call gathered
        self._gather_shares: list[float] = []  # of the direct calls since the last pause or relay
        self._calls_are_tiny = False
        self._next_timeout_pause = 0

    @property
    def is_paused(self) -> bool:
        """Whether the next call goes without a gather."""
        return self._paused_calls_left > 0

    @property
    def uses_stock_call(self) -> bool:
        """Whether the next call is to be torch's all-to-all, as in a pause after tiny calls."""
        return self._calls_are_tiny and self._paused_calls_left > 0

    def next_call_gathers(self) -> bool:
        """Count a call, and return whether it gathers. Call this exactly once for each call."""
        self._paused_calls_left -= 1
        return self._paused_calls_left < 0

    def record_gather(self, gather_share: float) -> int:
        """Take the outcome of a call that gathered.

        Beside a long exchange a gather costs little, and frequent gathers find a slow link sooner.
        So the pause is only as long as it must be for gathers to take 1% of the time.

        Args:
            gather_share: The gather's predicted time divided by the exchange's. It is infinite for
                a tiny call, and 0 if the group must keep gathering, as after a relayed call.

        Returns:
            The number of calls that will now go without a gather.
        """
        self._next_timeout_pause = 0
        if gather_share:
            self._direct_calls_left -= 1
            self._gather_shares.append(gather_share)
        else:
            self._direct_calls_left = DIRECT_CALLS_BEFORE_PAUSE
            self._gather_shares = []
        if self._direct_calls_left == 0:
            self._start_pause()
        return max(self._paused_calls_left, 0)

    def record_timeout(self) -> int:
        """Note that an asynchronous call stopped waiting for its gather.

        Returns:
            The number of calls that will now go without a gather: 0, 1, 3, 7 and so on for
            timeouts in a row.
        """
        self._calls_are_tiny = False
        self._paused_calls_left = self._next_timeout_pause
        self._next_timeout_pause = min(2 * self._next_timeout_pause + 1, TINY_PAUSE_CALLS)
        return self._paused_calls_left

    def _start_pause(self) -> None:
        min_share = min(self._gather_shares)
        self._calls_are_tiny = min_share == math.inf
        if self._calls_are_tiny:
            self._paused_calls_left = TINY_PAUSE_CALLS
        else:
            num_calls = RECHECK_CALLS * min_share / _TARGET_GATHER_SHARE
            self._paused_calls_left = int(min(num_calls, MAX_PAUSE_CALLS))
        self._direct_calls_left = RECHECK_CALLS
        self._gather_shares = []
