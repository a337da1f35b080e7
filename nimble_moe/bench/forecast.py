"""A race that is simulated and not run. It needs no ranks and no torch."""

from typing import Any

import numpy as np
from rich.console import Console

from nimble_moe.bench.cases import DIRECT, NIMBLE, Call, Case, entrants_for, median_index
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.results import (
    describe_snapshot,
    describe_totals,
    format_range,
    format_ratio,
    format_seconds,
    new_table,
)
from nimble_moe.errors import NimbleError
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS, SLOWEST_INTRA_NODE_RATE, Costs
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.published import WORST_PEER_RATE, published_result_for
from nimble_moe.planning.simulator import (
    BEST_PEER,
    SCENARIOS,
    SLOW_NVLINK,
    WORST_PEER,
    Estimate,
    Simulator,
    bound,
    rows_of,
)
from nimble_moe.telemetry.snapshot import TrafficSnapshot
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import Routing

_SLOWEST_REAL_LINK = 1e9  # a topology with none so fast is one for the testbed


def forecast(
    name: str, case: Case, topology: Topology, steps: int, measured: MeasuredCosts | None = None
) -> dict[str, Any]:
    """Each entrant's median time, and the link that limits it in that median step.

    Figures are for the best rate of one peer, unless their key names a range or a scenario.
    """
    scenarios, calls = scenarios_for(topology, measured), [*map(case.call, range(steps))]
    if not any(each.busiest_rank_bytes for each in calls):
        raise NimbleError(f"{case.title} has no traffic. Give a matrix of bytes that is not zero.")
    entrants: dict[str, dict[str, Any]] = {}
    for entrant, config in entrants_for(case, "").items():
        simulator = Simulator(topology, assumed_costs(topology), config)
        runs = (simulator.estimates(*each, list(scenarios.values())) for each in calls)
        by_scenario = zip(*([*map(_figures, run)] for run in runs), strict=True)
        found = dict(zip(scenarios, by_scenario, strict=True))
        entrants[entrant] = {"scenarios": {key: _summary(each) for key, each in found.items()}}
    # The loop ends with nimble-moe.
    typical = calls[median_index([each["seconds"] for each in found[BEST_PEER]])]
    stock = Planner(topology).direct(rows_of(typical.workload) * typical.row_bytes)
    snapshot = TrafficSnapshot(stock, simulator.step(*typical).plan)
    for each in entrants.values():
        _compare(each, entrants[DIRECT])
    medians = {entrant: each["median_seconds"] for entrant, each in entrants.items()}
    best_static = min((each for each in medians if each != NIMBLE), key=medians.__getitem__)
    return {
        "name": name,
        "title": case.title,
        "busiest_rank_bytes": typical.busiest_rank_bytes,
        "calls_of_file": [steps, case.steps] if case.steps else None,
        "lp_bound_seconds": float(np.median([bound(topology, *each) for each in calls])),
        "over_direct": entrants[NIMBLE]["over_direct"],
        "over_direct_range": entrants[NIMBLE]["over_direct_range"],
        "best_static": best_static,
        "over_best_static": medians[best_static] / medians[NIMBLE],
        "over_best_static_range": sorted(
            _over_best_static(entrants, key) for key in range_ends(scenarios)
        ),
        "published": _published(topology, typical),
        "entrants": entrants,
        **describe_snapshot(snapshot, case, steps, 1 + typical.routed),
    }


def assumed_costs(topology: Topology) -> Costs:
    """The built-in costs for real links, or for the testbed's."""
    fastest = max(topology.nvlink_rate, topology.nic_rate, topology.usual_node.pcie_rate)
    return CPU_COSTS if fastest < _SLOWEST_REAL_LINK else GPU_COSTS


def scenarios_for(topology: Topology, measured: MeasuredCosts | None = None) -> dict[str, Costs]:
    """NCCL's caps are in doubt on real links, in a group that spans a network, until measured."""
    domains = {topology.domain_of(rank) for rank in range(topology.ranks)}
    scenarios = {BEST_PEER: assumed_costs(topology)}
    in_slowdown = len(domains) > 1 and not (measured and measured.peer_rate)
    if in_slowdown and scenarios[BEST_PEER] is GPU_COSTS:
        scenarios = SCENARIOS
    return {key: measured.over(each) if measured else each for key, each in scenarios.items()}


def _figures(estimate: Estimate) -> dict[str, Any]:
    link = estimate.plan.busiest_link
    return {
        "seconds": estimate.breakdown.total,
        "limiting_link": link.name if link else "",
        "route": estimate.route.route,
        "chunks": estimate.route.chunks,
        "waits_for": estimate.breakdown._asdict(),
    }


def _summary(steps: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    seconds = [each["seconds"] for each in steps]
    typical = {
        key: value for key, value in steps[median_index(seconds)].items() if key != "seconds"
    }
    return {"median_seconds": float(np.median(seconds)), "total_seconds": sum(seconds), **typical}


def _compare(entrant: dict[str, Any], direct: dict[str, Any]) -> None:
    """Add the ratios and the ranges. Each ratio is of two times in one scenario."""
    scenarios = entrant["scenarios"]
    for key, each in scenarios.items():
        each["over_direct"] = direct["scenarios"][key]["median_seconds"] / each["median_seconds"]
    ends = [scenarios[key] for key in range_ends(scenarios)]
    entrant |= scenarios[BEST_PEER]
    entrant["seconds_range"] = sorted(each["median_seconds"] for each in ends)
    entrant["over_direct_range"] = sorted(each["over_direct"] for each in ends)


def range_ends(scenarios: dict[str, Any]) -> tuple[str, str]:
    """The two scenarios that a range spans."""
    return BEST_PEER, WORST_PEER if WORST_PEER in scenarios else BEST_PEER


def _over_best_static(entrants: dict[str, Any], scenario: str) -> float:
    medians = {
        name: each["scenarios"][scenario]["median_seconds"] for name, each in entrants.items()
    }
    ours = medians.pop(NIMBLE)
    return min(medians.values()) / ours


def _published(topology: Topology, call: Call) -> dict[str, Any] | None:
    workload = call.workload
    rival = (
        published_result_for(topology, workload, call.row_bytes)
        if isinstance(workload, Routing)
        else None
    )
    return rival._asdict() if rival else None


def show(console: Console, figures: dict[str, Any]) -> None:
    table, entrants = new_table("", "predicted", "ratio", "busiest link"), figures["entrants"]
    for column in table.columns[1:]:
        column.no_wrap = True
    for name, entrant in entrants.items():
        table.add_row(
            name,
            format_range(entrant["seconds_range"], format_seconds),
            format_range(entrant["over_direct_range"], format_ratio),
            entrant["limiting_link"],
            style="bold green" if name == NIMBLE else None,
        )
    if limit := figures["lp_bound_seconds"]:
        ratio = format_ratio(entrants[DIRECT]["median_seconds"] / limit)
        table.add_row("optimum (links alone)", format_seconds(limit), ratio, style="dim")
    size = format_bytes(figures["busiest_rank_bytes"])
    console.print(f"\n{figures['title']}, {size} on the busiest rank", style="bold")
    console.print(table)
    direct, static = (
        format_range(figures[f"over_{each}_range"], format_ratio)
        for each in ("direct", "best_static")
    )
    console.print(f" predicted: {direct} over direct, {static} over the best static policy")
    for note in _notes(figures):
        console.print(f" {note}")


def _notes(figures: dict[str, Any]) -> list[str]:
    notes, scenarios = [describe_totals(figures)], figures["entrants"][NIMBLE]["scenarios"]
    if SLOW_NVLINK in scenarios:
        worst = format_bytes(WORST_PEER_RATE)
        notes += [
            f"A range is for one peer getting between {worst}/s and a whole NIC.",
            f"If NCCL holds NVLink to {format_bytes(SLOWEST_INTRA_NODE_RATE)}/s in this group: "
            f"{format_ratio(scenarios[SLOW_NVLINK]['over_direct'])} over direct.",
        ]
    if rival := figures["published"]:
        notes.append(
            f"{rival['name']} was measured at {format_seconds(rival['seconds'])} on these shapes, "
            f"without permutation or host time ({rival['source']})."
        )
    return list(filter(None, notes))
