"""A race that is simulated instead of run, so that it needs no ranks and no torch.

Published reports disagree on the bandwidth that NCCL gives one peer. So a group that spans a
network is simulated in several *scenarios*, and its times and gains are given as ranges.
"""

from collections.abc import Collection
from functools import cache, partial

import numpy as np
from rich.console import Console

from nimble_moe.bench.case import Call, Case, median_index
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.entrants import DIRECT, NIMBLE, default_entrants, row_style
from nimble_moe.bench.formatting import format_range, format_ratio, format_seconds, new_table
from nimble_moe.bench.results import Figures, describe_case, describe_totals, snapshot_figures
from nimble_moe.errors import NimbleError
from nimble_moe.planning.costs import SLOWEST_INTRA_NODE_RATE, Costs
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.published import WORST_PEER_RATE, published_result_for
from nimble_moe.planning.simulator import (
    BEST_PEER,
    SLOW_NVLINK,
    WORST_PEER,
    Simulator,
    StepEstimate,
    bound,
    built_in_scenarios,
    stock_rows,
)
from nimble_moe.telemetry.snapshot import TrafficSnapshot
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import Routing

_Steps = dict[str, list[Figures]]  # one entrant's figures in every step, for each scenario


def forecast(
    name: str,
    case: Case,
    topology: Topology,
    steps: int,
    measured: MeasuredCosts | None = None,
    step_topologies: list[Topology] | None = None,
) -> Figures:
    """Predict each entrant's median time, and the link that limits it in its median step.

    Args:
        name: The case's name on the command line.
        case: The workload to simulate.
        topology: The cluster to simulate.
        steps: How many of the case's steps to simulate.
        measured: Costs that replace the built-in ones.
        step_topologies: The cluster in each step, if the rates of its links change.

    Returns:
        The case's figures. They assume the best rate for one peer, unless their key names a range
        or a scenario.

    Raises:
        NimbleError: No step has any traffic.
    """
    scenarios = scenarios_for(topology, measured)
    calls = [case.call(step) for step in range(steps)]
    if not any(call.busiest_rank_bytes for call in calls):
        raise NimbleError(f"{case.title} has no traffic. Give a matrix of bytes that is not zero.")

    topologies = step_topologies or [topology] * steps
    estimates = {}
    for entrant, config in default_entrants(case).items():
        simulator_on = cache(partial(Simulator, costs=assumed_costs(topology), config=config))
        simulators = list(map(simulator_on, topologies))
        estimates[entrant] = _simulate_steps(simulators, calls, scenarios)
        if entrant == NIMBLE:
            median = median_index(_step_seconds(estimates[NIMBLE][BEST_PEER]))
            typical, planner = calls[median], Planner(topologies[median])
            stock_plan = planner.direct(stock_rows(typical.workload) * typical.row_bytes)
            snapshot = TrafficSnapshot(stock_plan, simulators[median].step(*typical).plan)

    entrants = {key: _entrant_figures(estimates[key], estimates[DIRECT]) for key in estimates}
    baselines = [entrant for entrant in entrants if entrant != NIMBLE]
    return {
        "name": name,
        "title": case.title,
        "busiest_rank_bytes": typical.busiest_rank_bytes,
        "calls_of_file": [steps, case.num_file_steps] if case.num_file_steps else None,
        "median_step": median,
        "lp_bound_seconds": float(
            np.median([bound(each, *call) for each, call in zip(topologies, calls, strict=True)])
        ),
        "over_direct": entrants[NIMBLE]["over_direct"],
        "over_direct_range": entrants[NIMBLE]["over_direct_range"],
        "best_static": min(baselines, key=lambda entrant: entrants[entrant]["median_seconds"]),
        "over_best_static": _gain_over_best_static(estimates, BEST_PEER),
        "over_best_static_range": sorted(
            _gain_over_best_static(estimates, scenario) for scenario in range_ends(scenarios)
        ),
        "published": _published_figures(topologies[median], typical),
        "entrants": entrants,
        **snapshot_figures(snapshot, case, steps, num_passes=2 if typical.is_dispatch else 1),
    }


def assumed_costs(topology: Topology) -> Costs:
    """Return the built-in costs: a GPU's, or a CPU's if the links are as slow as a testbed's."""
    return built_in_scenarios(topology)[BEST_PEER]


def scenarios_for(topology: Topology, measured: MeasuredCosts | None = None) -> dict[str, Costs]:
    """Return the costs of each scenario that is worth simulating.

    There are several only where NCCL's limits are unknown: on real links, in a group that spans a
    network, and while the rate of one peer has not been measured.
    """
    scenarios = built_in_scenarios(topology)
    if measured is not None and measured.peer_rate:
        scenarios = {BEST_PEER: scenarios[BEST_PEER]}
    return {
        scenario: measured.apply_to(built_in) if measured else built_in
        for scenario, built_in in scenarios.items()
    }


def range_ends(scenarios: Collection[str]) -> tuple[str, str]:
    """Return the two scenarios that a range spans. They are the same if there is only one."""
    return BEST_PEER, WORST_PEER if WORST_PEER in scenarios else BEST_PEER


def _simulate_steps(
    simulators: list[Simulator], calls: list[Call], scenarios: dict[str, Costs]
) -> _Steps:
    steps: _Steps = {scenario: [] for scenario in scenarios}
    for simulator, call in zip(simulators, calls, strict=True):
        estimates = simulator.estimates(*call, list(scenarios.values()))
        for scenario, estimate in zip(scenarios, estimates, strict=True):
            steps[scenario].append(_step_figures(estimate))
    return steps


def _step_figures(estimate: StepEstimate) -> Figures:
    link = estimate.plan.busiest_link
    return {
        "seconds": estimate.breakdown.total,
        "limiting_link": link.name if link else "",
        "route": estimate.route.route,
        "chunks": estimate.route.chunks,
        "waits_for": estimate.breakdown._asdict(),
    }


def _step_seconds(steps: list[Figures]) -> list[float]:
    return [step["seconds"] for step in steps]


def _median_seconds(steps: list[Figures]) -> float:
    return float(np.median(_step_seconds(steps)))


def _entrant_figures(entrant: _Steps, direct: _Steps) -> Figures:
    """Summarise an entrant in each scenario. A ratio always compares times of one scenario."""
    scenarios = {}
    for scenario, steps in entrant.items():
        seconds = _step_seconds(steps)
        typical = steps[median_index(seconds)]
        scenarios[scenario] = {
            "median_seconds": _median_seconds(steps),
            "total_seconds": sum(seconds),
            **{key: value for key, value in typical.items() if key != "seconds"},
            "over_direct": _median_seconds(direct[scenario]) / _median_seconds(steps),
        }
    ends = [scenarios[scenario] for scenario in range_ends(scenarios)]
    return {
        "scenarios": scenarios,
        **scenarios[BEST_PEER],
        "seconds_range": sorted(end["median_seconds"] for end in ends),
        "over_direct_range": sorted(end["over_direct"] for end in ends),
    }


def _gain_over_best_static(entrants: dict[str, _Steps], scenario: str) -> float:
    medians = {name: _median_seconds(steps[scenario]) for name, steps in entrants.items()}
    nimble = medians.pop(NIMBLE)
    return min(medians.values()) / nimble


def _published_figures(topology: Topology, call: Call) -> Figures | None:
    """Return another dispatcher's published time for the same shapes and cluster, if any."""
    if not isinstance(call.workload, Routing):
        return None
    published = published_result_for(topology, call.workload, call.row_bytes)
    return published._asdict() if published else None


def print_forecast(console: Console, figures: Figures) -> None:
    """Print a simulated case as a table, with its gains and their assumptions below.

    Args:
        console: Where to print.
        figures: What `forecast` returned.
    """
    table = new_table("", "predicted", "ratio", "busiest link")
    for column in table.columns[1:]:
        column.no_wrap = True
    for name, entrant in figures["entrants"].items():
        table.add_row(
            name,
            format_range(entrant["seconds_range"], format_seconds),
            format_range(entrant["over_direct_range"], format_ratio),
            entrant["limiting_link"],
            style=row_style(name),
        )
    if lp_bound := figures["lp_bound_seconds"]:
        ratio = format_ratio(figures["entrants"][DIRECT]["median_seconds"] / lp_bound)
        table.add_row("optimum (links alone)", format_seconds(lp_bound), ratio, style="dim")
    console.print(f"\n{describe_case(figures)}", style="bold")
    console.print(table)
    for line in _summary_lines(figures):
        console.print(f" {line}")


def _summary_lines(figures: Figures) -> list[str]:
    over_direct = format_range(figures["over_direct_range"], format_ratio)
    over_static = format_range(figures["over_best_static_range"], format_ratio)
    lines = [f"predicted: {over_direct} over direct, {over_static} over the best static policy"]
    if totals := describe_totals(figures):
        lines.append(totals)
    if slow_nvlink := figures["entrants"][NIMBLE]["scenarios"].get(SLOW_NVLINK):
        lines += [
            f"Ranges assume that NCCL gives one peer from {format_bytes(WORST_PEER_RATE)}/s to a "
            "whole NIC.",
            f"If NCCL limits NVLink to {format_bytes(SLOWEST_INTRA_NODE_RATE)}/s in this group: "
            f"{format_ratio(slow_nvlink['over_direct'])} over direct.",
        ]
    if published := figures["published"]:
        lines.append(
            f"{published['name']} was measured at {format_seconds(published['seconds'])} on these "
            f"shapes, without permutation or host time ({published['source']})."
        )
    return lines
