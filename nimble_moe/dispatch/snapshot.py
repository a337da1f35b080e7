"""One dispatch on the stock path and on ours, for the metrics and the pictures."""

import numpy as np

from nimble_moe.planning.token_costs import stock_round_trip
from nimble_moe.planning.token_planner import Candidate, TokenTraffic
from nimble_moe.telemetry.snapshot import TrafficSnapshot


def dispatch_snapshot(
    traffic: TokenTraffic, candidate: Candidate, choices: np.ndarray
) -> tuple[TrafficSnapshot, dict[str, float]]:
    """What a GroupStats keeps of a call that gathered all counts.

    Args:
        traffic: the call.
        candidate: the route and the chunks that it took.
        choices: [sources, experts], the rows that the stock path would send.

    Returns:
        The scene, and figures that include the predictions for a layer's four exchanges.
    """
    planner, costs, size = traffic.planner.planner, traffic.planner.costs, len(choices)
    rates, row_bytes = traffic.planner.conditions(planner.fabric).rates, traffic.row_bytes[1]
    rows, load = choices.reshape(size, size, -1).sum(2), traffic.load(candidate.route)
    stock = 2 * stock_round_trip(planner, rows, row_bytes, costs, rates)[0] - costs.gather_seconds
    stock += costs.stock_host.ahead(size, 1)
    ours = 2 * traffic.predict(candidate).total + costs.gather_seconds
    ours += costs.host.ahead(size, candidate.chunks)
    figures = {
        "predicted/stock_ms": float(1e3 * stock),
        "predicted/nimble_ms": float(1e3 * ours),
        "bytes/relayed": float(load.relayed * row_bytes),
    }
    before, after = (planner.direct(each * row_bytes, rates=rates) for each in (rows, load.sent))
    return TrafficSnapshot(before, after), figures
