"""A model's measured times beside what `simulate` predicts, with and without measured costs."""

from rich.console import Console

from nimble_moe.bench.case import Case
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.entrants import Entrants, row_style
from nimble_moe.bench.forecast import assumed_costs, range_ends, scenarios_for
from nimble_moe.bench.formatting import format_range, format_seconds, new_table
from nimble_moe.bench.results import Figures
from nimble_moe.planning.simulator import BEST_PEER, Simulator
from nimble_moe.topology import Topology


def predict_entrants(
    topology: Topology, case: Case, entrants: Entrants, measured: MeasuredCosts
) -> dict[str, Figures]:
    """Predict each entrant's time for the case's first step, from built-in and measured costs."""
    built_in = scenarios_for(topology)
    all_costs = [built_in[scenario] for scenario in range_ends(built_in)]
    all_costs.append(scenarios_for(topology, measured)[BEST_PEER])
    predictions = {}
    for name, config in entrants.items():
        simulator = Simulator(topology, assumed_costs(topology), config)
        estimates = simulator.estimates(*case.call(0), all_costs)
        *ends, with_measured_costs = (estimate.breakdown.total for estimate in estimates)
        predictions[name] = {
            "seconds_range": sorted(ends),
            "seconds_with_measured_costs": with_measured_costs,
        }
    return predictions


def print_predictions(console: Console, figures: Figures) -> None:
    """Print a race's measured times beside the predictions under its key "predicted"."""
    table = new_table("", "measured", "predicted", "with measured costs")
    for name, predicted in figures["predicted"].items():
        table.add_row(
            name,
            format_seconds(figures["entrants"][name]["median_seconds"]),
            format_range(predicted["seconds_range"], format_seconds),
            format_seconds(predicted["seconds_with_measured_costs"]),
            style=row_style(name),
        )
    console.print("", table)
