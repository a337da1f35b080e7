"""Fits the simulator's GPU costs, and prints its error on every published row.

    python -m benchmarks.calibrate

The costs of links and collectives come from the rows of nimble_moe/planning/published.toml that are
marked "fit". The host's come from host_times.csv. The constants that it prints are those in
nimble_moe/planning/pipeline.py, and tests/planning/test_calibration.py fails if they differ.
"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares, nnls

from nimble_moe.planning.costs import GPU_COSTS, LAUNCH_SECONDS, Costs, HostCosts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.pricing import Pricing
from nimble_moe.planning.published import AllToAll, all_to_alls
from nimble_moe.planning.work import route_counts, stock_counts
from nimble_moe.topology import Topology

# Each fitted field of Costs, with the value that the search starts from.
START = {"nic_share": 1.0, "nvlink_share": 1.0, "round_seconds": 5e-5, "nvlink_round_seconds": 5e-5}
TOLERANCE = 0.15


@cache
def fabric_of(preset: str, ranks: int) -> Fabric:
    return Fabric(Topology.load(preset, ranks))


def predict(row: AllToAll, costs: Costs) -> float:
    sent = np.full((row.ranks, row.ranks), row.bytes / row.ranks)
    return Pricing(fabric_of(row.preset, row.ranks), costs).all_to_all(sent).total


def error(row: AllToAll, costs: Costs) -> float:
    return predict(row, costs) / row.seconds - 1


def fit_links() -> dict[str, float]:
    """The fields of START that give the least squared relative error."""
    rows = [row for row in all_to_alls() if row.use == "fit"]

    def fields(factors: np.ndarray) -> dict[str, float]:
        return {name: START[name] * factor for name, factor in zip(START, factors, strict=True)}

    def errors(factors: np.ndarray) -> list[float]:
        return [error(row, replace(GPU_COSTS, **fields(factors))) for row in rows]

    found = fields(least_squares(errors, np.ones(len(START))).x)
    return {name: rounded(value) for name, value in found.items()}


def slowest_intra_node_rate() -> float:
    """The least that NVLink can have delivered in groups that span nodes, going by every row."""
    rates = []
    for row in all_to_alls():
        topology = fabric_of(row.preset, row.ranks).topology
        if topology.domain_of(0) != topology.domain_of(row.ranks - 1):
            rates.append(row.bytes / row.ranks * (topology.gpus_per_node - 1) / row.seconds)
    return rounded(max(rates))


def fit_host(stock: bool) -> tuple[HostCosts, float]:
    """The costs, and their mean error on the host's time for a whole round trip."""
    with Path(__file__).with_name("host_times.csv").open() as file:
        rows = [{name: int(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    rows = [row for row in rows if (row["chunks"] == 0) == stock]
    first_rows = np.array([row["to_first_rows_us"] for row in rows]) / 1e6
    whole = np.array([row["dispatch_us"] + row["combine_us"] for row in rows]) / 1e6
    sizes = np.array([(1, row["ranks"], row["ranks"] * max(row["chunks"] - 1, 0)) for row in rows])
    launches, collectives, slices = np.transpose([round_trip_counts(row) for row in rows])
    terms = np.stack([collectives, slices], axis=1)
    ahead = nnls(sizes / first_rows[:, None], np.ones(len(rows)))[0]
    rest = whole - first_rows - launches * LAUNCH_SECONDS
    issuing = nnls(terms / whole[:, None], rest / whole)[0]
    errors = (sizes @ ahead + terms @ issuing - first_rows - rest) / whole
    return HostCosts(*map(rounded, [*ahead, *issuing])), float(np.abs(errors).mean())


def round_trip_counts(row: dict[str, int]) -> tuple[int, int, int]:
    """The launches, collectives and slices of a row of host_times.csv, after the count exchange."""
    rounds, chunks = row["collectives"] - 1, row["chunks"]
    if not chunks:
        launches, slices = stock_counts(row["ranks"], row["experts"])
        return 2 * launches, rounds + 1, 2 * slices
    launches, slices = route_counts(row["ranks"], rounds - chunks + 1, chunks)
    return 2 * launches, 2 * rounds, 2 * slices


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def main() -> None:
    links = fit_links()
    print(*(f"{name} = {value:g}" for name, value in links.items()), sep="\n")
    print(f"slowest mates_rate = {slowest_intra_node_rate():g}")
    for name in ("stock_host", "host"):
        costs, mean = fit_host(name == "stock_host")
        print(f"{name} = {costs}, with a mean error of {mean:.0%}")
    fitted, held_out = replace(GPU_COSTS, **links), []
    print(f"\n{'source':14}{'GPU':7}ranks{'bytes':>12}{'published':>13}{'simulated':>13}   error")
    for row in all_to_alls():
        times = "".join(f"{1e6 * each:10.0f} µs" for each in (row.seconds, predict(row, fitted)))
        off = error(row, fitted)
        print(
            f"{row.source:14}{row.preset:7}{row.ranks:5}{row.bytes:12}{times}{off:+8.0%}", row.use
        )
        held_out += [abs(off)] * (row.use == "held out")
    within = sum(each <= TOLERANCE for each in held_out)
    print(
        f"\n{within} of {len(held_out)} held-out times are within {TOLERANCE:.0%}. "
        f"The median error is {np.median(held_out):.0%}."
    )


if __name__ == "__main__":
    main()
