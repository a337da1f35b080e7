"""A race that is simulated and not run. It needs no ranks and no torch."""

from typing import Any

import numpy as np
from rich.console import Console

from nimble_moe.bench.cases import DIRECT, NIMBLE, Case, entrants_for, median_index
from nimble_moe.bench.results import describe_scene, describe_totals, format_seconds, new_table
from nimble_moe.errors import NimbleError
from nimble_moe.monitor.scene import Scene
from nimble_moe.planning.pipeline import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.simulator import Simulator, bound, rows_of
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes

_SLOWEST_REAL_LINK = 1e9  # a topology with none so fast is one for the testbed


def forecast(name: str, case: Case, topology: Topology, steps: int) -> dict[str, Any]:
    """Each entrant's median time, and the link that limits it in that median step."""
    fastest = max(topology.nvlink_rate, topology.nic_rate, topology.usual_node.pcie_rate)
    costs = GPU_COSTS if fastest >= _SLOWEST_REAL_LINK else CPU_COSTS
    calls = [case.call(step) for step in range(steps)]
    entrants: dict[str, dict[str, Any]] = {}
    if not any(each.busiest_rank_bytes for each in calls):
        raise NimbleError(f"{case.title} has no traffic. Give a matrix of bytes that is not zero.")
    for entrant, config in entrants_for(case, "").items():
        simulator = Simulator(topology, costs, config)
        runs = (simulator.step(*each) for each in calls)
        times, links = zip(*((run.seconds, run.plan.busiest_link) for run in runs), strict=True)
        link = links[median_index(times)]
        entrants[entrant] = {
            "median_seconds": float(np.median(times)),
            "total_seconds": sum(times),
            "limiting_link": link.name if link else "",
        }
    typical = calls[median_index(times)]  # of the last entrant, which is ours
    stock = Planner(topology).direct(rows_of(typical.workload) * typical.row_bytes)
    scene = Scene(stock, simulator.step(*typical).plan)
    medians = {entrant: each["median_seconds"] for entrant, each in entrants.items()}
    best_static = min((each for each in medians if each != NIMBLE), key=medians.__getitem__)
    for entrant, each in entrants.items():
        each["over_direct"] = medians[DIRECT] / medians[entrant]
    return {
        "name": name,
        "title": case.title,
        "busiest_rank_bytes": typical.busiest_rank_bytes,
        "calls_of_file": [steps, case.steps] if case.steps else None,
        "lp_bound_seconds": float(np.median([bound(topology, *each) for each in calls])),
        "over_direct": medians[DIRECT] / medians[NIMBLE],
        "best_static": best_static,
        "over_best_static": medians[best_static] / medians[NIMBLE],
        "entrants": entrants,
        **describe_scene(scene, case, steps, 1 + typical.routed),
    }


def show(console: Console, figures: dict[str, Any]) -> None:
    table = new_table("", "predicted", "ratio", "busiest link")
    for name, entrant in figures["entrants"].items():
        table.add_row(
            name,
            format_seconds(entrant["median_seconds"]),
            f"{entrant['over_direct']:.2f}x",
            entrant["limiting_link"],
            style="bold green" if name == NIMBLE else None,
        )
    if limit := figures["lp_bound_seconds"]:
        ratio = figures["entrants"][DIRECT]["median_seconds"] / limit
        table.add_row("optimum (links alone)", format_seconds(limit), f"{ratio:.2f}x", style="dim")
    size = format_bytes(figures["busiest_rank_bytes"])
    console.print(f"\n{figures['title']}, {size} on the busiest rank", style="bold")
    console.print(table)
    console.print(
        f" predicted: {figures['over_direct']:.2f}x over direct, "
        f"{figures['over_best_static']:.2f}x over the best static policy"
    )
    if totals := describe_totals(figures):
        console.print(f" {totals}")
