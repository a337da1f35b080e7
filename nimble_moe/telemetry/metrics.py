"""This process's figures, and how those of several processes become one flat dict.

They are host numbers: reading them needs no sync and no peer. The number of keys grows with the
layers of a model, up to a limit, and never with its ranks.
"""

import re
from collections import deque
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from nimble_moe.health.status import LateRank, SlowLink
from nimble_moe.telemetry.group_stats import MOST_LAYERS, GroupStats

_RECENT = 256  # calls, for a median and a p99
_MOST_NAMED = 16  # links and ranks that have series of their own at a time
_SUMMED = ("bytes/", "routed_rows", "health/")  # over groups. Of all else, the worst counts.

ProcessMetrics = dict[str, Any]  # what one process knows, as plain JSON


@dataclass
class Totals:
    exchanges: int = 0  # forward and backward
    relayed_exchanges: int = 0  # those in which some flow left its direct route
    rounds: int = 0
    count_gathers: int = 0
    bytes_sent: int = 0  # rows that left this rank, its own and others'
    bytes_relayed: int = 0  # the part of those that it carried for others
    peak_buffer_bytes: int = 0
    planning_seconds: float = 0.0
    probe_rounds: int = 0


class Times:
    def __init__(self) -> None:
        self._seconds: dict[str, deque[float]] = {}

    def add(self, name: str, seconds: float) -> None:
        if name not in self._seconds:
            self._seconds[name] = deque(maxlen=_RECENT)
        self._seconds[name].append(seconds)

    def summary(self) -> dict[str, float]:
        numbers = {}
        for name, recent in self._seconds.copy().items():
            if ordered := sorted(recent.copy()):
                numbers[f"time/{name}_ms"] = 1e3 * ordered[len(ordered) // 2]
                numbers[f"time/{name}_p99_ms"] = 1e3 * ordered[len(ordered) * 99 // 100]
        return numbers


totals, times = Totals(), Times()
all_group_stats: WeakValueDictionary[str, GroupStats] = (
    WeakValueDictionary()
)  # by a name that ranks share
_named: dict[str, dict[str, float]] = {}  # each series' values once all is well again


def active_group_stats() -> dict[str, GroupStats]:
    return {name: stats for name, stats in all_group_stats.copy().items() if stats.entries}


def process_metrics() -> ProcessMetrics:
    groups = {name: stats.summary() for name, stats in active_group_stats().items()}
    return {"times": times.summary(), "groups": groups}


def groups_of(news: list[ProcessMetrics]) -> dict[str, Any]:
    """Each group once, as the first that knows it has it."""
    return {name: group for each in reversed(news) for name, group in each["groups"].items()}


def slow_links(news: list[ProcessMetrics]) -> list[SlowLink]:
    """The slowest first."""
    links = (SlowLink(*link) for group in groups_of(news).values() for link in group["links"])
    return sorted({link.name: link for link in links}.values(), key=lambda link: link.share)


def flatten(news: list[ProcessMetrics]) -> dict[str, int | float]:
    groups, links = list(groups_of(news).values()), slow_links(news)
    late = {rank: LateRank(rank, *rest) for group in groups for rank, *rest in group["late"]}
    numbers: dict[str, int | float] = {
        **asdict(totals),
        "groups": len(groups),
        "health/slow_links": len(links),
        "health/slowest_link_share": links[0].share if links else 1.0,
        "health/late_ranks": len(late),
    }
    for part in [*(each["times"] for each in news), *(group["numbers"] for group in groups)]:
        for key, value in part.items():
            if key in numbers:
                value = (
                    numbers[key] + value if key.startswith(_SUMMED) else max(numbers[key], value)
                )
            numbers[key] = value
    if numbers.get("predicted/nimble_ms"):
        numbers["predicted/gain"] = numbers["predicted/stock_ms"] / numbers["predicted/nimble_ms"]
    numbers |= _skews(groups) | _culprits(links, list(late.values()))
    return {f"nimble/{key}": value for key, value in numbers.items()}


def metrics(whole_job: bool = False) -> dict[str, int | float]:
    """This rank's totals, and its groups' recent figures. Keys start with "nimble/".

    With `whole_job`, other expert groups and stages count too, as they were a second or so ago.
    Use that on the rank that logs.
    """
    if not whole_job:
        return flatten([process_metrics()])
    from nimble_moe.telemetry.publisher import job_metrics  # which needs torch

    return flatten(job_metrics())


def _skews(groups: list[dict[str, Any]]) -> dict[str, float]:
    numbers: dict[str, float] = {}
    layers = set(sorted({layer for group in groups for layer in group["layers"]})[:MOST_LAYERS])
    for group in groups:
        for layer, skews in group["layers"].items():
            for kind, value in zip(("expert", "rank"), skews, strict=True):
                for key in [f"skew/{kind}", f"{kind}_skew/{_plain(layer)}"][
                    : 1 + (layer in layers)
                ]:
                    numbers[key] = max(numbers.get(key, 0), value)
    return numbers


def _culprits(links: list[SlowLink], late: list[LateRank]) -> dict[str, float]:
    """A series outlives its trouble, so that a chart shows the recovery."""
    now, recovered = {}, dict[str, dict[str, float]]()
    for link in links:
        name = "/".join(map(_plain, ("link", link.host, link.link, link.device)))
        now[f"{name}/measured_rate"] = link.measured
        recovered[name] = dict.fromkeys(("expected_rate", "measured_rate"), link.expected)
    for rank in late:
        name = f"late/{_plain(rank.host)}/rank{rank.rank}"
        now[f"{name}/ms"] = 1e3 * rank.seconds
        recovered[name] = {"ms": 0.0}
    for name in [name for name in recovered if name not in _named]:
        if len(_named) == _MOST_NAMED:
            _named.pop(next((old for old in _named if old not in recovered), ""), None)
        if len(_named) < _MOST_NAMED:
            _named[name] = recovered[name]
    well = {f"{name}/{key}": value for name, own in _named.items() for key, value in own.items()}
    return {key: now.get(key, value) for key, value in well.items()}


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """Fit for a part of a key, and for the file that a CSV logger names after it."""
    return re.sub(r"[^\w.+-]", "_", name)[:80]
