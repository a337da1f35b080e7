"""Compares one dispatch with what the stock path would have done, for the metrics and pictures."""

import numpy as np

from nimble_moe.planning.token_costs import stock_round_trip
from nimble_moe.planning.token_planner import Candidate, TokenTraffic
from nimble_moe.telemetry.snapshot import TrafficSnapshot


def dispatch_snapshot(
    traffic: TokenTraffic, candidate: Candidate, rows_by_source: np.ndarray
) -> tuple[TrafficSnapshot, dict[str, float]]:
    """Describe a dispatch that gathered all counts, in the form that a GroupStats keeps.

    Args:
        traffic: the dispatch.
        candidate: the route and the number of chunks that it took.
        rows_by_source: [ranks, experts] int32, the rows that the stock path would send.

    Returns:
        The links' load on the stock path and on the route taken, and some metrics by key. The
        predicted times among them are for all four passes of a layer.
    """
    token_planner = traffic.planner
    planner, costs = token_planner.planner, token_planner.costs
    num_ranks = len(rows_by_source)
    rates = token_planner.conditions(planner.fabric).rates
    token_bytes = traffic.row_bytes.token
    stock_rows = rows_by_source.reshape(num_ranks, num_ranks, -1).sum(2)
    load = traffic.load(candidate.route)

    # A layer makes two round trips, forward and backward, but only one count gather.
    stock_seconds = 2 * stock_round_trip(planner, stock_rows, token_bytes, costs, rates)[0]
    stock_seconds -= costs.gather_seconds
    stock_seconds += costs.stock_host.setup_seconds(num_ranks, 1)
    nimble_seconds = 2 * traffic.predict(candidate).total + costs.gather_seconds
    nimble_seconds += costs.host.setup_seconds(num_ranks, candidate.chunks)
    metrics = {
        "predicted/stock_ms": float(1e3 * stock_seconds),
        "predicted/nimble_ms": float(1e3 * nimble_seconds),
        "bytes/relayed": float(load.relayed * token_bytes),
    }
    stock_plan = planner.direct(stock_rows * token_bytes, rates=rates)
    nimble_plan = planner.direct(load.sent * token_bytes, rates=rates)
    return TrafficSnapshot(stock_plan, nimble_plan), metrics
