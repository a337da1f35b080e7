"""This process's counters and recent durations, over all of its groups.

They are plain host numbers, so an exchange can update them at almost no cost.
"""

from collections import deque
from dataclasses import dataclass

_NUM_RECENT_CALLS = 256  # the median and the p99 are taken over this many calls


@dataclass
class Totals:
    """Counters since the process started. Each field is reported as "nimble/<field>".

    Attributes:
        exchanges: All-to-alls, dispatches and combines, forward and backward.
        relayed_exchanges: Exchanges in which some flow left its direct path.
        rounds: Collectives that moved rows.
        count_gathers: Collectives that gathered counts.
        bytes_sent: Bytes of the rows that left this rank, including relayed rows.
        bytes_relayed: The part of `bytes_sent` that this rank relayed for other ranks.
        peak_buffer_bytes: The size of the largest arena so far.
        planning_seconds: Host time spent on plans, schedules and index tables.
        probe_rounds: Collectives that probed links.
        bytes_lent: Bytes of lent experts' weights, and of their gradients, that left this rank.
    """

    exchanges: int = 0
    relayed_exchanges: int = 0
    rounds: int = 0
    count_gathers: int = 0
    bytes_sent: int = 0
    bytes_relayed: int = 0
    peak_buffer_bytes: int = 0
    planning_seconds: float = 0.0
    probe_rounds: int = 0
    bytes_lent: int = 0

    def add_direct_exchange(self, bytes_sent: int) -> None:
        """Count an exchange of one round, in which `bytes_sent` bytes left this rank."""
        self.exchanges += 1
        self.rounds += 1
        self.bytes_sent += bytes_sent


class RecentDurations:
    """The durations of the last calls of each kind, such as "dispatch_forward"."""

    def __init__(self) -> None:
        self._seconds: dict[str, deque[float]] = {}

    def add(self, name: str, seconds: float) -> None:
        """Add the duration of one call."""
        if name not in self._seconds:
            self._seconds[name] = deque(maxlen=_NUM_RECENT_CALLS)
        self._seconds[name].append(seconds)

    def summary(self) -> dict[str, float]:
        """Return each kind's median and p99 in milliseconds. Any thread may call this."""
        numbers = {}
        for name, recent in self._seconds.copy().items():
            if ordered := sorted(recent.copy()):
                numbers[f"time/{name}_ms"] = 1e3 * ordered[len(ordered) // 2]
                numbers[f"time/{name}_p99_ms"] = 1e3 * ordered[len(ordered) * 99 // 100]
        return numbers


totals = Totals()
durations = RecentDurations()


def record_planning_time(seconds: float) -> None:
    """Add one call's planning to the metrics.

    Args:
        seconds: The host time for the call's plan, schedule and index tables.
    """
    totals.planning_seconds += seconds
    durations.add("planner", seconds)
