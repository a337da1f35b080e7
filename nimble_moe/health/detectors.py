"""What the times of ordinary exchanges can tell: to look for a slow link, and which rank is late.

Both see the same integers on every rank, and so decide alike.
"""

from collections import Counter, deque
from statistics import median

import numpy as np


class SlowdownDetector:
    """Asks for a survey when exchanges take much longer than they did, against the prediction."""

    _SLOWER = 1.3
    _MOST_SURVEYS, _CALLS_PER_SURVEY = 3, 200  # those that find nothing are rationed

    def __init__(self) -> None:
        self._usual = 1.0
        self._ratios: deque[float] = deque(maxlen=2)
        self._surveys = float(self._MOST_SURVEYS)

    def saw(self, ratio: float) -> None:
        """An exchange's measured time over its predicted one."""
        self._ratios.append(ratio)
        self._surveys = min(self._surveys + 1 / self._CALLS_PER_SURVEY, self._MOST_SURVEYS)
        self._usual += 0.2 * min(max(ratio, 1) - self._usual, 0)

    def wants_survey(self, new_trouble: bool) -> bool:
        """Counters alone never take the last one."""
        slow = len(self._ratios) == 2 and min(self._ratios) > self._SLOWER * self._usual
        if self._surveys < (1 if slow else 2) or not (slow or new_trouble):
            return False
        self._surveys -= 1
        self._usual = min(self._ratios) if slow else self._usual
        self._ratios.clear()
        return True

    def rates_changed(self) -> None:
        self._surveys = min(self._surveys + 1, self._MOST_SURVEYS)
        self._ratios.clear()


class StragglerDetector:
    """Names a rank that keeps the others waiting at the count gather, time after time.

    A rank behind a slow link comes last too. But it has spent no longer outside of exchanges.
    """

    _CALLS, _ALWAYS = 32, 28

    def __init__(self, least_seconds: float) -> None:
        self.late: tuple[int, float] | None = None  # the rank, and by how many seconds
        self._least = least_seconds * 1e6
        self._last: deque[tuple[int, float]] = deque(maxlen=self._CALLS)

    def saw(self, waited: np.ndarray, away: np.ndarray) -> None:
        """Each rank's microseconds in the gather, and since its exchange before."""
        rank, lead, size = int(waited.argmin()), 0, len(waited)
        if waited.item(waited.argmax()) > self._least:
            lead = np.sort(waited).item(size // 2) - waited.item(rank)
            usual = np.sort(away).item((size - 1) // 2)
            lead *= lead > max(self._least, 0.05 * usual) and away.item(rank) - usual > lead / 2
        self._last.append((rank if lead else -1, lead * 1e-6))
        if not lead and self.late is None:
            return
        counts = Counter(rank for rank, _ in self._last)
        if self.late is not None and counts[self.late[0]] < self._CALLS // 2:
            self.late = None
        if self.late is None and counts[rank] >= self._ALWAYS:
            self.late = rank, median(lead for who, lead in self._last if who == rank)
