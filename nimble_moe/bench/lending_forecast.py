"""What lending experts would save, from a simulation of a whole layer. It needs no torch.

A layer is its four exchanges and its experts, forward and backward, one after another. The experts
take as long as the busiest rank's rows need. With loans, they also take the whole time of moving
the weights, although a job hides some of that behind its own experts and behind the network.
"""

from dataclasses import replace

import numpy as np
from rich.console import Console

from nimble_moe.bench.case import Call, Case, median_index
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.entrants import DIRECT, NIMBLE, fixed_route, row_style
from nimble_moe.bench.forecast import assumed_costs, range_ends, scenarios_for
from nimble_moe.bench.formatting import format_range, format_ratio, format_seconds, new_table
from nimble_moe.bench.results import Figures
from nimble_moe.config import Config
from nimble_moe.planning.loans import (
    ExpertShape,
    LoanPlanner,
    Loans,
    describe_lending,
    lending_figures,
    typical_parameters,
)
from nimble_moe.planning.routing_counts import routing_with_loans
from nimble_moe.planning.simulator import BEST_PEER, Simulator
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.telemetry.group_stats import rank_loads
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

SOURCE_RAIL = "source rail, once per node"
LENDING = "nimble-moe, lending"
_SHORT_NAMES = {SOURCE_RAIL: "source rail", LENDING: "with lending"}
_MAX_CALLS = 64  # of a file, whose loans are averaged
_ITEMSIZE = 2  # tokens and weights are taken to be bf16


def forecast_lending(
    case: Case,
    topology: Topology,
    steps: int,
    expert_width: int = 0,
    measured: MeasuredCosts | None = None,
) -> Figures | None:
    """Plan the loans of a case's dispatches, and simulate the layer whose skew is the median.

    Args:
        case: The workload.
        topology: One expert-parallel group.
        steps: How many of the case's steps to draw the calls from.
        expert_width: The inner size of a gated expert, or 0 to assume half of the hidden size.
        measured: Costs that replace the built-in ones.

    Returns:
        Plain JSON, whose keys docs/simulate.md lists, or None if no step is a dispatch with rows.
    """
    config = Config()
    spare_experts = config.spare_experts or 1
    config = replace(config, mode="dedup", spare_experts=0)  # as a job that lends would have it
    scenarios = scenarios_for(topology, measured)
    token_planner = TokenPlanner(topology, None, config, scenarios[BEST_PEER])
    sampled: list[tuple[int, Call, Loans]] = []
    for step in sorted({step * steps // _MAX_CALLS for step in range(_MAX_CALLS)}):
        routing, row_bytes = call = case.call(step)
        if isinstance(routing, Routing) and (rows := routing.rows_per_expert()).any():
            hidden = -(-row_bytes // _ITEMSIZE)
            parameters = 3 * hidden * expert_width or typical_parameters(hidden)
            shape = ExpertShape(hidden, parameters, _ITEMSIZE)
            loans = LoanPlanner(token_planner, len(rows), spare_experts, shape).plan(rows)
            sampled.append((step, call, loans))
    if not sampled:
        return None

    skews = [lending_figures([loans])["skew_before"] for _, _, loans in sampled]
    _, (routing, row_bytes), loans = sampled[median_index(skews)]
    assert isinstance(routing, Routing)
    lent_routing = routing_with_loans(routing, loans, spare_experts)
    layers = {}
    for name, settings, workload, experts in (
        (DIRECT, None, routing, loans.placed_seconds),
        (SOURCE_RAIL, fixed_route("", "source_rail", mode="dedup"), routing, loans.placed_seconds),
        (NIMBLE, config, routing, loans.placed_seconds),
        (LENDING, config, lent_routing, loans.seconds),
    ):
        simulator = Simulator(topology, assumed_costs(topology), settings)
        ends = [scenarios[end] for end in range_ends(scenarios)]
        estimates = simulator.estimates(workload, row_bytes, ends)
        layers[name] = experts, np.array([e.seconds + e.backward_seconds for e in estimates])
    baseline = sum(layers[SOURCE_RAIL])
    return lending_figures([loans for _, _, loans in sampled]) | {
        "spare_experts": spare_experts,
        "expert_width": expert_width or None,
        "matmul_tflops": config.matmul_tflops or token_planner.costs.matmul_rate / 1e12,
        "layer": {
            name: {
                "exchange_seconds": sorted(exchanges.tolist()),
                "expert_seconds": experts,
                "seconds": sorted((experts + exchanges).tolist()),
                "over_source_rail": sorted((baseline / (experts + exchanges)).tolist()),
            }
            for name, (experts, exchanges) in layers.items()
        },
        "rank_loads": rank_loads({case.layer_name(step): loans for step, _, loans in sampled}),
    }


def summarize_lending(figures: Figures) -> str:
    """Say what lending would save and what that assumes, given what `forecast_lending` returned."""
    width = (
        f"{figures['expert_width']:,} wide"
        if figures["expert_width"]
        else "half as wide as a token"
    )
    return (
        f"{describe_lending(figures, figures['spare_experts'])} That assumes gated experts that "
        f"are {width}, at {figures['matmul_tflops']:g} TFLOPS."
    )


def print_lending(console: Console, figures: Figures, title: str) -> None:
    """Print a whole layer's times with and without lending, and a summary.

    Args:
        console: Where to print.
        figures: What `forecast_lending` returned.
        title: Says which routing the figures are for.
    """
    console.print(f"\nA whole layer, forward and backward, with {title}", style="bold")
    if figures["loans"]:
        table = new_table("", "exchanges", "experts", "layer", "ratio")
        for name, layer in figures["layer"].items():
            table.add_row(
                _SHORT_NAMES.get(name, name),
                format_range(layer["exchange_seconds"], format_seconds),
                format_seconds(layer["expert_seconds"]),
                format_range(layer["seconds"], format_seconds),
                format_range(layer["over_source_rail"], format_ratio),
                style=row_style(NIMBLE if name == LENDING else ""),
            )
        console.print(table)
    console.print(f" {summarize_lending(figures)}", soft_wrap=True)
