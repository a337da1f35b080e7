"""Two detectors that need only the times of ordinary calls, and so add no traffic.

One decides when to probe all cables, and the other finds a rank that is always late. Both get the
same integers on every rank, so all ranks decide alike.
"""

from collections import Counter, deque
from statistics import median
from typing import NamedTuple

import numpy as np


class SlowdownDetector:
    """Asks for a scan of probes when exchanges have become slower, relative to their prediction.

    Scans cost time, so they are limited by a token bucket: a scan takes one token, and tokens
    return slowly. A scan that finds a slow cable gets its token back.
    """

    _SLOWDOWN_FACTOR = 1.3  # over the baseline, in two exchanges in a row
    _BASELINE_DECAY = 0.2  # how fast the baseline follows quicker exchanges down
    _MAX_SCAN_TOKENS = 3
    _CALLS_PER_SCAN_TOKEN = 200

    def __init__(self) -> None:
        self._baseline_ratio = 1.0  # the usual measured time over the predicted time; at least 1
        self._recent_ratios: deque[float] = deque(maxlen=2)
        self._scan_tokens = float(self._MAX_SCAN_TOKENS)

    def record(self, ratio: float) -> None:
        """Record one exchange, as its measured time over its predicted time."""
        self._recent_ratios.append(ratio)
        refilled = self._scan_tokens + 1 / self._CALLS_PER_SCAN_TOKEN
        self._scan_tokens = min(refilled, self._MAX_SCAN_TOKENS)
        self._baseline_ratio += self._BASELINE_DECAY * min(max(ratio, 1) - self._baseline_ratio, 0)

    def request_scan(self, has_unexplained_symptoms: bool) -> bool:
        """Return whether a scan should run now, and take a token if so.

        Symptoms in the counters never take the last token, which is kept for a real slowdown.
        """
        ratios = self._recent_ratios
        is_slow = len(ratios) == 2 and min(ratios) > self._SLOWDOWN_FACTOR * self._baseline_ratio
        if not (is_slow or has_unexplained_symptoms):
            return False
        if self._scan_tokens < (1 if is_slow else 2):
            return False
        self._scan_tokens -= 1
        if is_slow:  # so that the same slowdown does not start another scan
            self._baseline_ratio = min(ratios)
        ratios.clear()
        return True

    def on_rates_changed(self) -> None:
        """Refund a token, and forget the exchanges that were predicted from the old link rates."""
        self._scan_tokens = min(self._scan_tokens + 1, self._MAX_SCAN_TOKENS)
        self._recent_ratios.clear()


class Straggler(NamedTuple):
    """A rank of the group that is always late, and its median delay in seconds."""

    rank: int
    seconds: float


class StragglerDetector:
    """Finds a rank that keeps the others waiting in the count gather, call after call.

    The rank that waits least in a gather is the one that arrived last. A rank behind a slow link
    arrives last too, so a rank counts as late only if it also spent longer between exchanges.

    Args:
        min_seconds: Shorter delays are ignored.

    Attributes:
        straggler: The rank that is always late, if there is one.
    """

    _HISTORY_CALLS = 32
    _LATE_CALLS_TO_REPORT = 28
    _LATE_CALLS_TO_KEEP = 16
    _MIN_FRACTION_OF_COMPUTE = 0.05  # a smaller delay, relative to the compute time, is ignored
    _NO_RANK = -1

    def __init__(self, min_seconds: float) -> None:
        self.straggler: Straggler | None = None
        self._min_delay_us = min_seconds * 1e6
        # For each recent call: the rank that was late or _NO_RANK, and its delay in seconds.
        self._history: deque[tuple[int, float]] = deque(maxlen=self._HISTORY_CALLS)

    def record(self, gather_us: np.ndarray, compute_us: np.ndarray) -> None:
        """Record one count gather.

        Args:
            gather_us: Integers [ranks]: each rank's microseconds in the gather.
            compute_us: Integers [ranks]: the microseconds from its previous exchange to the gather.
        """
        last_rank = int(gather_us.argmin())
        delay_us = 0
        if gather_us.item(gather_us.argmax()) > self._min_delay_us:  # spares most calls two sorts
            delay_us = self._delay_us(last_rank, gather_us, compute_us)
        self._history.append((last_rank if delay_us else self._NO_RANK, delay_us * 1e-6))
        if not delay_us and self.straggler is None:
            return

        late_calls = Counter(rank for rank, _ in self._history)
        if self.straggler and late_calls[self.straggler.rank] < self._LATE_CALLS_TO_KEEP:
            self.straggler = None
        if self.straggler is None and late_calls[last_rank] >= self._LATE_CALLS_TO_REPORT:
            delays = (seconds for rank, seconds in self._history if rank == last_rank)
            self.straggler = Straggler(last_rank, median(delays))

    def _delay_us(self, rank: int, gather_us: np.ndarray, compute_us: np.ndarray) -> int:
        """How long `rank` kept the median rank waiting, or 0 if it does not count as late."""
        num_ranks = len(gather_us)
        delay_us = np.sort(gather_us).item(num_ranks // 2) - gather_us.item(rank)
        median_compute_us = np.sort(compute_us).item((num_ranks - 1) // 2)
        threshold_us = max(self._min_delay_us, self._MIN_FRACTION_OF_COMPUTE * median_compute_us)
        extra_compute_us = compute_us.item(rank) - median_compute_us
        return delay_us if delay_us > threshold_us and extra_compute_us > delay_us / 2 else 0
