"""A model's measured times beside what `simulate` predicts, with and without measured costs."""

from typing import Any

from rich.console import Console

from nimble_moe.bench.cases import DIRECT, NIMBLE, Case, Entrants
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.forecast import assumed_costs, range_ends, scenarios_for
from nimble_moe.bench.results import format_range, format_ratio, format_seconds, new_table
from nimble_moe.planning.simulator import BEST_PEER, Simulator
from nimble_moe.topology import Topology


def predictions(
    topology: Topology, case: Case, entrants: Entrants, measured: MeasuredCosts
) -> dict[str, Any]:
    """Each entrant's seconds for the case's first step."""
    built_in, found = scenarios_for(topology), {}
    machines = [built_in[key] for key in range_ends(built_in)]
    machines.append(scenarios_for(topology, measured)[BEST_PEER])
    for name, config in entrants.items():
        simulator = Simulator(topology, assumed_costs(topology), config)
        *ends, own = (each.breakdown.total for each in simulator.estimates(*case.call(0), machines))
        found[name] = {"seconds_range": sorted(ends), "seconds_with_measured_costs": own}
    return found


def show_predictions(console: Console, race: dict[str, Any]) -> None:
    table = new_table("", "measured", "predicted", "with measured costs")
    for name, predicted in race["predicted"].items():
        table.add_row(
            name,
            format_seconds(race["entrants"][name]["median_seconds"]),
            format_range(predicted["seconds_range"], format_seconds),
            format_seconds(predicted["seconds_with_measured_costs"]),
            style="bold green" if name == NIMBLE else None,
        )
    console.print("", table)
    deepep = race["deepep"]
    if "not_timed" in deepep:
        console.print(f" DeepEP was not timed: {deepep['not_timed']}")
        return
    seconds, stock = deepep["median_seconds"], race["entrants"][DIRECT]["median_seconds"]
    console.print(
        f" DeepEP {deepep['version']} took {format_seconds(seconds)}, "
        f"{format_ratio(stock / seconds)} over direct. That leaves out the sort by expert and its "
        "inverse, which all times above include."
    )
