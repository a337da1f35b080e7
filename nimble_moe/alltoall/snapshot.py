"""Samples all-to-alls for the metrics: their link loads, and the predicted gain over stock."""

import numpy as np
import torch

from nimble_moe.group.context import GroupContext
from nimble_moe.planning.scheduler import RouteDecision
from nimble_moe.telemetry.snapshot import TrafficSnapshot

_EXCHANGES_PER_LAYER = 4  # the dispatch, the combine, and the backward pass of each


def sample_call(
    context: GroupContext,
    decision: RouteDecision,
    traffic: np.ndarray,
    unit_bytes: int,
    device: torch.device,
    round_trip: bool,
) -> None:
    """Add a traffic snapshot of a call to the group stats, if their time budget allows.

    Args:
        context: The group context.
        decision: The route that was chosen for the call.
        traffic: [sources, destinations] int64 bytes.
        unit_bytes: The unit in which the decision's schedule counts.
        device: Where the tensors are.
        round_trip: Whether to predict a layer's four exchanges, and not just this one.
    """
    if not context.stats.snapshot_budget.is_due():
        return
    with context.stats.snapshot_budget.spending():
        num_exchanges = _EXCHANGES_PER_LAYER if round_trip else 1
        scheduler = context.scheduler(device, round_trip=False)
        stock_plan = scheduler.planner.direct(traffic, rates=context.conditions(scheduler).rates)
        stock_seconds = num_exchanges * (stock_plan.seconds + scheduler.costs.round_seconds)
        if round_trip:  # a stock layer gathers its counts too
            stock_seconds += scheduler.costs.gather_seconds
        # Only the first exchange pays for the count gather and the plan.
        nimble_seconds = decision.setup_seconds + num_exchanges * (
            decision.seconds - decision.setup_seconds
        )

        plan, relayed_bytes = decision.direct, 0.0
        if (schedule := decision.schedule) is not None:
            plan = schedule.plan
            bytes_of_all_hops = schedule.rows[0].sum() * unit_bytes
            bytes_of_first_hops = plan.demand[plan.routes.bundle_of >= 0].sum()
            relayed_bytes = float(bytes_of_all_hops - bytes_of_first_hops)
        figures = {
            "predicted/stock_ms": 1e3 * stock_seconds,
            "predicted/nimble_ms": 1e3 * nimble_seconds,
            "bytes/relayed": relayed_bytes,
        }
        context.stats.add_snapshot(TrafficSnapshot(stock_plan, plan), figures)
