"""Simulates a dispatch from the counts that an observing job has gathered.

It does what simulator.py does with a `Routing`, but a job knows only its own rank's expert ids.
"""

from collections.abc import Sequence

import numpy as np

from nimble_moe.planning.costs import Costs, HostCosts
from nimble_moe.planning.machine_model import MachineModel
from nimble_moe.planning.token_planner import TokenTraffic
from nimble_moe.planning.work import RoundTrip, route_work, stock_work


def simulate_observed(
    traffic: TokenTraffic, rows_by_source: np.ndarray, top_k: int, scenarios: Sequence[Costs]
) -> np.ndarray:
    """Predict a layer's dispatch and combine, forward and backward, with and without nimble-moe.

    Args:
        traffic: The dispatch, with all counts. Its planner may keep a plan for its next call.
        rows_by_source: [ranks, experts] integers, the rows that the stock path sends.
        top_k: The experts that each token chooses.
        scenarios: The true costs of each machine to simulate.

    Returns:
        [2, scenarios] float64 seconds: stock's, and then those of nimble-moe's quickest candidate.
    """
    num_ranks, num_experts = rows_by_source.shape
    rows = rows_by_source.reshape(num_ranks, num_ranks, -1).sum(axis=2)
    tokens = rows.sum(axis=1) // top_k
    machines = [MachineModel(traffic.planner.fabric, costs) for costs in scenarios]
    stock_trip = stock_work(rows, tokens, num_experts, traffic.row_bytes.token)
    stock = [_training_seconds(each, stock_trip, each.costs.stock_host) for each in machines]

    candidates = traffic.candidates(traffic.routes())
    if not traffic.planner.config.guard:  # the job would time nothing, and trust the cost model
        candidates = candidates[:1]
    options = []
    for route, chunks in candidates:
        chunks = max(chunks, traffic.min_chunks(route))
        (trip,) = route_work(traffic, route, [chunks], tokens, rows.sum(axis=0))
        planning = traffic.planning_seconds(route)
        options.append([planning + _training_seconds(m, trip, m.costs.host) for m in machines])
    return np.array([stock, np.min(options, axis=0)])


def _training_seconds(machine: MachineModel, trip: RoundTrip, host: HostCosts) -> float:
    """Time a round trip and its backward pass, which needs neither a count gather nor a plan."""
    setup_seconds = host.setup_seconds(len(trip.dispatch.touched), trip.dispatch.chunks)
    return 2 * machine.round_trip(trip, host).total - machine.costs.gather_seconds - setup_seconds
