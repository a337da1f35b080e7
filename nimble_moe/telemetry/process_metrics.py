"""Collects this process's durations and group stats, in a form that can be sent to another rank."""

from typing import Any, TypedDict
from weakref import WeakValueDictionary

from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.telemetry.totals import durations


class ProcessMetrics(TypedDict):
    """All that one process reports. JSON can encode it."""

    times: dict[str, float]  # from `RecentDurations.summary`
    groups: dict[str, dict[str, Any]]  # each `GroupStats.summary`, by the group's registered name


_group_stats: WeakValueDictionary[str, GroupStats] = WeakValueDictionary()


def register_group_stats(name: str, stats: GroupStats) -> None:
    """Include a group in this process's metrics, for as long as `stats` is alive.

    Args:
        name: The same on all ranks of the group, and unique in the job. A group that several
            processes report is recognised by it, and counted once.
        stats: The group's statistics.
    """
    _group_stats[name] = stats


def active_group_stats() -> dict[str, GroupStats]:
    """Return, by name, the stats of this process's groups that have had traffic."""
    return {name: stats for name, stats in _group_stats.copy().items() if stats.num_updates}


def process_metrics() -> ProcessMetrics:
    """Return what this process has to report now. Any thread may call this."""
    groups = {name: stats.summary() for name, stats in active_group_stats().items()}
    return {"times": durations.summary(), "groups": groups}
