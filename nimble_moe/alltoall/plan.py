"""Turns an all-to-all's traffic matrix into this rank's Transfer.

Every rank plans from the same integers and gets the same schedule, so plans are never sent.
"""

import math
import time
from functools import partial

import numpy as np
import torch

from nimble_moe.alltoall.executor import build_relay_plan
from nimble_moe.alltoall.measurement import TransferMeasurement
from nimble_moe.alltoall.route_selector import choose_route, is_on_trial
from nimble_moe.alltoall.snapshot import sample_call
from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.group.context import GroupContext
from nimble_moe.group.verdict import ALL_TO_ALL
from nimble_moe.planning.scheduler import RouteDecision, Scheduler
from nimble_moe.telemetry.totals import record_planning_time

# Flows are cut at multiples of a *unit*: the largest power of two, up to this, that divides every
# message. Rows would be too coarse, since with equal splits one row is often a whole message.
_MAX_UNIT_BYTES = 512


def plan_transfer(
    context: GroupContext,
    traffic: np.ndarray,
    device: torch.device,
    round_trip: bool,
    layer: str = "",
    stock_gathers: bool = False,
) -> Transfer:
    """Plan an all-to-all. Every rank must call this with the same traffic, right after the gather.

    Args:
        context: The group context, which must be initialized.
        traffic: [sources, destinations] int64 bytes.
        device: Where the tensors are.
        round_trip: Whether the transfer may also run transposed, for a combine or a backward pass.
        layer: The name under which the call is recorded.
        stock_gathers: Whether the count gather has replaced one that the stock path needs too.

    Returns:
        This rank's transfer.
    """
    began = time.perf_counter()
    rank = context.transport.rank
    unit_bytes = math.gcd(_MAX_UNIT_BYTES, int(np.bitwise_or.reduce(traffic, axis=None)))
    units = traffic // unit_bytes
    scheduler = context.scheduler(device, round_trip)
    decision = choose_route(context, scheduler, units, unit_bytes)
    relay_plan = None
    if decision.schedule is not None and not context.config.observe:
        relay_plan = build_relay_plan(decision.schedule, rank, units, unit_bytes)
    planning_seconds = time.perf_counter() - began
    record_planning_time(planning_seconds)

    context.recording.add_call(layer, traffic[rank], num_experts=0, row_bytes=1)
    num_busy_pairs = int(np.count_nonzero(units) - np.count_nonzero(units.diagonal()))
    sample = partial(sample_call, context, decision, traffic, unit_bytes, device, round_trip)
    transfer = Transfer(
        context,
        send_bytes=traffic[rank].tolist(),
        receive_bytes=traffic[:, rank].tolist(),
        relay_plan=relay_plan,
        sparse=num_busy_pairs < context.dense_pair_threshold,
        gather_share=_gather_share(context, scheduler, decision),
        timing=context.timing,
        after_first_run=sample,
    )
    if context.config.measure:
        on_trial = is_on_trial(context, decision, units, unit_bytes)
        transfer.after_first_run = TransferMeasurement(
            transfer, device, planning_seconds, on_trial, bool(layer), stock_gathers
        )
    elif context.config.observe:
        context.verdict(ALL_TO_ALL).add_all_to_all(units, unit_bytes)
    return transfer


def _gather_share(context: GroupContext, scheduler: Scheduler, decision: RouteDecision) -> float:
    """Return what `GatherBackoff.record_gather` needs to know about this call."""
    must_keep_gathering = (
        decision.relays
        or context.recording.is_active
        or (context.steering and context.steering.has_pending_probes)
    )
    if must_keep_gathering:
        return 0.0
    is_tiny = decision.direct.loads.max(initial=0) <= context.config.min_bytes
    return math.inf if is_tiny else scheduler.costs.gather_seconds / decision.seconds
