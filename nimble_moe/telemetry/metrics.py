"""Turns the metrics of one or more processes into the flat dict that loggers take.

All values are host numbers, so reading them needs no sync and no collective. The number of keys
grows with the layers of a model, up to a limit, and never with the number of ranks.
"""

import re
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from nimble_moe.health.status import LateRank, SlowLink
from nimble_moe.telemetry.group_stats import MAX_LAYERS
from nimble_moe.telemetry.process_metrics import ProcessMetrics, process_metrics
from nimble_moe.telemetry.totals import totals

# Keys with these prefixes are summed over groups. For all other keys, the maximum is reported.
_SUMMED_PREFIXES = ("bytes/", "routed_rows", "health/")
_MAX_NAMED_SERIES = 16  # slow links and late ranks that are reported by name at one time

# For each link or rank that is reported by name: the values to report after it has recovered.
_named_series: dict[str, dict[str, float]] = {}


def metrics(whole_job: bool = False) -> dict[str, int | float]:
    """Return this rank's totals, and the recent figures of its groups.

    It is not collective and needs no host sync. docs/dashboards.md explains each key.

    Args:
        whole_job: Include the other expert groups and pipeline stages too, as they were a second
            or so ago. Use it on the rank that logs. The first such call waits up to 2 s for them.

    Returns:
        A flat dict, all of whose keys start with "nimble/".
    """
    if not whole_job:
        return flatten_metrics([process_metrics()])
    # Imported here because the publisher needs torch, and the metrics of one process do not.
    from nimble_moe.telemetry.publisher import job_metrics

    return flatten_metrics(job_metrics())


def flatten_metrics(processes: list[ProcessMetrics]) -> dict[str, int | float]:
    """Merge the metrics of several processes, and add this process's totals.

    Args:
        processes: What each process reported, with this process first.

    Returns:
        A flat dict, all of whose keys start with "nimble/".
    """
    groups = _distinct_groups(processes)
    links = slow_links(processes)
    late_ranks = _late_ranks(groups)
    numbers: dict[str, int | float] = {
        **asdict(totals),
        "groups": len(groups),
        "health/slow_links": len(links),
        "health/slowest_link_share": links[0].share if links else 1.0,
        "health/late_ranks": len(late_ranks),
    }
    for process in processes:
        _merge_into(numbers, process["times"])
    for group in groups:
        _merge_into(numbers, group["numbers"])
    for source in ("predicted", "measured"):
        if nimble_ms := numbers.get(f"{source}/nimble_ms"):
            numbers[f"{source}/gain"] = numbers[f"{source}/stock_ms"] / nimble_ms
    numbers |= _skew_metrics(groups) | _link_and_rank_metrics(links, late_ranks)
    return {f"nimble/{key}": value for key, value in numbers.items()}


def slow_links(processes: list[ProcessMetrics]) -> list[SlowLink]:
    """List the links that any group has found to be slow.

    Args:
        processes: What each process reported.

    Returns:
        Each slow link once, starting with the link that delivers the least of its expected rate.
    """
    links = (SlowLink(*link) for group in _distinct_groups(processes) for link in group["links"])
    return sorted({link.name: link for link in links}.values(), key=lambda link: link.share)


def _distinct_groups(processes: list[ProcessMetrics]) -> list[dict[str, Any]]:
    """Return each group's summary once, from the first process that reports the group."""
    summaries: dict[str, dict[str, Any]] = {}
    for process in reversed(processes):
        summaries |= process["groups"]
    return list(summaries.values())


def _late_ranks(groups: list[dict[str, Any]]) -> list[LateRank]:
    late_ranks = (LateRank(*late) for group in groups for late in group["late"])
    return list({late.rank: late for late in late_ranks}.values())


def _merge_into(numbers: dict[str, int | float], more: dict[str, float]) -> None:
    for key, value in more.items():
        if key not in numbers:
            numbers[key] = value
        elif key.startswith(_SUMMED_PREFIXES):
            numbers[key] += value
        else:
            numbers[key] = max(numbers[key], value)


def _skew_metrics(groups: list[dict[str, Any]]) -> dict[str, float]:
    """Return the worst skew of all layers, and the skew of each of the first MAX_LAYERS layers."""
    numbers: dict[str, float] = {}
    all_layers = {layer for group in groups for layer in group["layers"]}
    listed_layers = set(sorted(all_layers)[:MAX_LAYERS])
    for group in groups:
        for layer, skew in group["layers"].items():
            for kind, value in zip(("expert", "rank"), skew, strict=True):
                keys = [f"skew/{kind}"]
                if layer in listed_layers:
                    keys.append(f"{kind}_skew/{_sanitize(layer)}")
                for key in keys:
                    numbers[key] = max(numbers.get(key, 0), value)
    return numbers


def _link_and_rank_metrics(links: list[SlowLink], late_ranks: list[LateRank]) -> dict[str, float]:
    """Return the series that name a slow link or a late rank.

    A series goes on after its link or rank has recovered, so that a chart shows the recovery.
    """
    current: dict[str, float] = {}
    after_recovery: dict[str, dict[str, float]] = {}
    for link in links:
        name = "/".join(map(_sanitize, ("link", link.host, link.link, link.device)))
        current[f"{name}/measured_rate"] = link.measured
        after_recovery[name] = {"expected_rate": link.expected, "measured_rate": link.expected}
    for late in late_ranks:
        name = f"late/{_sanitize(late.host)}/rank{late.rank}"
        current[f"{name}/ms"] = 1e3 * late.seconds
        after_recovery[name] = {"ms": 0.0}
    _start_named_series(after_recovery)
    recovered = {
        f"{name}/{key}": value
        for name, values in _named_series.items()
        for key, value in values.items()
    }
    return {key: current.get(key, value) for key, value in recovered.items()}


def _start_named_series(unhealthy: dict[str, dict[str, float]]) -> None:
    """Start a series for each new name. At the limit, the oldest recovered series makes room."""
    for name in [name for name in unhealthy if name not in _named_series]:
        if len(_named_series) == _MAX_NAMED_SERIES:
            oldest_recovered = next((old for old in _named_series if old not in unhealthy), None)
            if oldest_recovered is None:
                return
            del _named_series[oldest_recovered]
        _named_series[name] = unhealthy[name]


@lru_cache(maxsize=1024)
def _sanitize(name: str) -> str:
    """Make a name safe as part of a key, and of the file that a CSV logger names after the key."""
    return re.sub(r"[^\w.+-]", "_", name)[:80]
