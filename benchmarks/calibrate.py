"""Fits the simulator's GPU costs, and prints its error on every published row.

    python -m benchmarks.calibrate

The costs of links and collectives come from the rows of nimble_moe/planning/published.toml that are
marked "fit". The host's costs come from host_times.csv. The printed constants belong in
nimble_moe/planning/costs.py, and tests/planning/test_calibration.py fails if they differ.
"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares, nnls

from nimble_moe.planning.costs import GPU_COSTS, LAUNCH_SECONDS, Costs, HostCosts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.machine_model import MachineModel
from nimble_moe.planning.published import PublishedAllToAll, all_to_alls
from nimble_moe.planning.work import route_counts, stock_counts
from nimble_moe.topology import Topology

# Each fitted field of Costs, with the value that the search starts from.
INITIAL_GUESS = {
    "nic_share": 1.0,
    "nvlink_share": 1.0,
    "round_seconds": 5e-5,
    "nvlink_round_seconds": 5e-5,
}
TOLERANCE = 0.15  # the relative error up to which a held-out time counts as predicted


@cache
def load_fabric(preset: str, ranks: int) -> Fabric:
    """Return the fabric of a preset with the given number of ranks."""
    return Fabric(Topology.load(preset, ranks))


def predict(row: PublishedAllToAll, costs: Costs) -> float:
    """Return the simulated seconds of a published all-to-all."""
    sent = np.full((row.ranks, row.ranks), row.bytes / row.ranks)
    return MachineModel(load_fabric(row.preset, row.ranks), costs).all_to_all(sent).total


def error(row: PublishedAllToAll, costs: Costs) -> float:
    """Return the simulated time's relative error, which is negative if it is too short."""
    return predict(row, costs) / row.seconds - 1


def fit_links() -> dict[str, float]:
    """Fit the fields in INITIAL_GUESS, by least squares on the relative errors."""
    rows = [row for row in all_to_alls() if row.use == "fit"]

    def fields(factors: np.ndarray) -> dict[str, float]:
        return {
            name: INITIAL_GUESS[name] * factor
            for name, factor in zip(INITIAL_GUESS, factors, strict=True)
        }

    def errors(factors: np.ndarray) -> list[float]:
        return [error(row, replace(GPU_COSTS, **fields(factors))) for row in rows]

    found = fields(least_squares(errors, np.ones(len(INITIAL_GUESS))).x)
    return {name: round_to_two_digits(value) for name, value in found.items()}


def slowest_intra_node_rate() -> float:
    """Return the lowest NVLink rate that is consistent with every row that spans nodes."""
    rates = []
    for row in all_to_alls():
        topology = load_fabric(row.preset, row.ranks).topology
        if topology.domain_of(0) != topology.domain_of(row.ranks - 1):
            rates.append(row.bytes / row.ranks * (topology.gpus_per_node - 1) / row.seconds)
    return round_to_two_digits(max(rates))


def fit_host(stock: bool) -> tuple[HostCosts, float]:
    """Fit the host's costs of the stock dispatcher or of nimble-moe's.

    Returns:
        The costs, and their mean relative error on the host's time for a whole round trip.
    """
    with Path(__file__).with_name("host_times.csv").open() as file:
        rows = [{name: int(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    rows = [row for row in rows if (row["chunks"] == 0) == stock]  # stock rows have no chunks
    first_rows = np.array([row["to_first_rows_us"] for row in rows]) / 1e6
    whole = np.array([row["dispatch_us"] + row["combine_us"] for row in rows]) / 1e6
    sizes = np.array([(1, row["ranks"], row["ranks"] * max(row["chunks"] - 1, 0)) for row in rows])
    launches, collectives, slices = np.transpose([round_trip_counts(row) for row in rows])
    terms = np.stack([collectives, slices], axis=1)
    setup = nnls(sizes / first_rows[:, None], np.ones(len(rows)))[0]
    rest = whole - first_rows - launches * LAUNCH_SECONDS
    issuing = nnls(terms / whole[:, None], rest / whole)[0]
    errors = (sizes @ setup + terms @ issuing - first_rows - rest) / whole
    return HostCosts(*map(round_to_two_digits, [*setup, *issuing])), float(np.abs(errors).mean())


def round_trip_counts(row: dict[str, int]) -> tuple[int, int, int]:
    """Return the launches, collectives and slices after the count gather, for a row of the CSV."""
    rounds, chunks = row["collectives"] - 1, row["chunks"]
    if not chunks:
        launches, slices = stock_counts(row["ranks"], row["experts"])
        return 2 * launches, rounds + 1, 2 * slices
    launches, slices = route_counts(row["ranks"], rounds - chunks + 1, chunks)
    return 2 * launches, 2 * rounds, 2 * slices


def round_to_two_digits(value: float) -> float:
    """Round to two significant digits, which is how costs.py states its constants."""
    return float(f"{value:.2g}")


def print_errors(costs: Costs) -> None:
    """Print the error on every published row, and a summary of the held-out rows."""
    print(f"\n{'source':14}{'GPU':7}ranks{'bytes':>12}{'published':>13}{'simulated':>13}   error")
    held_out = []
    for row in all_to_alls():
        case = f"{row.source:14}{row.preset:7}{row.ranks:5}{row.bytes:12}"
        times = "".join(f"{1e6 * each:10.0f} µs" for each in (row.seconds, predict(row, costs)))
        print(f"{case}{times}{error(row, costs):+8.0%}", row.use)
        if row.use == "held out":
            held_out.append(abs(error(row, costs)))
    within = sum(each <= TOLERANCE for each in held_out)
    print(
        f"\n{within} of {len(held_out)} held-out times are within {TOLERANCE:.0%}. "
        f"The median error is {np.median(held_out):.0%}."
    )


def main() -> None:
    """Print the fitted constants, and then their errors."""
    link_costs = fit_links()
    print(*(f"{name} = {value:g}" for name, value in link_costs.items()), sep="\n")
    print(f"slowest intra_node_rate = {slowest_intra_node_rate():g}")
    for name in ("stock_host", "host"):
        costs, mean_error = fit_host(stock=name == "stock_host")
        print(f"{name} = {costs}, with a mean error of {mean_error:.0%}")
    print_errors(replace(GPU_COSTS, **link_costs))


if __name__ == "__main__":
    main()
