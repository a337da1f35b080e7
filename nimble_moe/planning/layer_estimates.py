"""Predicts one MoE layer's exchanges, forward and backward, with nimble-moe and on the stock path.

Both `nimble-moe simulate` and the verdict of an observing job get their times from here. The
backward pass takes the route and the chunks of its forward pass.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.costs import (
    HostCosts,
)
from nimble_moe.planning.machine_model import MachineModel, TimeBreakdown
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.round_costs import slower_plan, stock_plans
from nimble_moe.planning.route_names import ONE_HOP, WINDOWS
from nimble_moe.planning.token_memory import arena_rows
from nimble_moe.planning.token_planner import Candidate, TokenTraffic
from nimble_moe.planning.work import RoundTrip, route_work, stock_work

ONE_ROUND = Candidate(ONE_HOP, 1)
_WEIGHT_BYTES = 4  # of a routing weight's gradient, in fp32
_FP8_SCALE_GROUP = 128  # the values that share one byte of scale


class StockLoad(NamedTuple):
    """What the stock path sends in one dispatch.

    Attributes:
        rows: [sources, destinations], the copies of tokens.
        tokens: [ranks], each rank's tokens.
        num_experts: the experts of the whole group.
        top_k: the experts that each token chooses.
    """

    rows: np.ndarray
    tokens: np.ndarray
    num_experts: int
    top_k: int


class StepEstimate(NamedTuple):
    """The simulator's result for one step on one machine.

    Attributes:
        breakdown: the step's time, by what it waits for.
        route: the route and the number of chunks that the step takes.
        plan: its load on the links.
        backward_seconds: the time of both exchanges of a dispatch's backward pass.
        buffer_bytes: a dispatch's send and receive buffers on the busiest rank, which it needs
            besides the tokens and the experts' rows. This and the last are 0 for an all-to-all.
    """

    breakdown: TimeBreakdown
    route: Candidate
    plan: Plan
    backward_seconds: float = 0.0
    buffer_bytes: float = 0.0

    @property
    def seconds(self) -> float:
        """The time of the whole step, without its backward pass."""
        return self.breakdown.total


def stock_estimates(
    planner: Planner, load: StockLoad, row_bytes: int, machines: list[MachineModel]
) -> list[StepEstimate]:
    """Predict a layer's exchanges on the stock path.

    Args:
        planner: any planner of the group. Its state does not change.
        load: what the stock path sends.
        row_bytes: the bytes of one token.
        machines: the machines to simulate.

    Returns:
        An estimate for each machine.
    """
    rows, tokens, num_experts, _ = load
    trip = stock_work(rows, tokens, num_experts, row_bytes)
    plan = slower_plan(*stock_plans(planner, rows, row_bytes))
    # With one expert on each rank, the receive buffer is itself the experts' rows.
    buffer_rows = rows.sum(1) + rows.sum(0) * (num_experts > len(rows))
    return [
        StepEstimate(
            machine.round_trip(trip, machine.costs.stock_host),
            ONE_ROUND,
            plan,
            _backward_seconds(machine, trip, machine.costs.stock_host),
            float(buffer_rows.max()) * row_bytes,
        )
        for machine in machines
    ]


def dispatch_estimates(
    traffic: TokenTraffic, load: StockLoad, machines: list[MachineModel]
) -> list[StepEstimate]:
    """Predict a layer's exchanges with nimble-moe.

    Args:
        traffic: the dispatch, with all counts. Its planner may keep a plan for its next call.
        load: what the stock path would send.
        machines: the machines to simulate.

    Returns:
        For each machine, the estimate of the candidate whose forward pass is quickest on it.
    """
    planner, row_bytes = traffic.planner, traffic.row_bytes.token
    tokens, copies, top_k = load.tokens, load.rows.sum(axis=0), load.top_k
    candidates = traffic.candidates(traffic.routes())
    if not planner.config.guard:  # the job times nothing, and trusts the cost model
        candidates = candidates[:1]
    choices_per_row = top_k if planner.config.mode == "dedup" else 1
    options = []
    for route in dict.fromkeys(each.route for each in candidates):
        min_chunks = traffic.min_chunks(route)
        chunks = [max(each.chunks, min_chunks) for each in candidates if each.route == route]
        plan = planner.planner.direct(traffic.load(route).sent * row_bytes)
        planning = traffic.planning_seconds(route)
        for trip in route_work(traffic, route, chunks, tokens, copies):
            candidate = Candidate(route, trip.dispatch.chunks)
            forward = _with_fp8(trip, tokens + copies) if planner.config.fp8 else trip
            backward = _backward_trip(trip, choices_per_row)
            buffer_bytes = _buffer_bytes(traffic, candidate)
            estimates = [
                StepEstimate(
                    machine.round_trip(forward, machine.costs.host, planning),
                    candidate,
                    plan,
                    _backward_seconds(machine, backward, machine.costs.host),
                    buffer_bytes,
                )
                for machine in machines
            ]
            options.append(estimates)
    return quickest(options)


def quickest(options: list[list[StepEstimate]]) -> list[StepEstimate]:
    """Return the quickest of [candidates][machines] for each machine."""
    return [min(each, key=lambda option: option.seconds) for each in zip(*options, strict=True)]


def fp8_payload_bytes(hidden: int) -> int:
    """Return the bytes of a token in fp8, as the kernels' `fp8_row_bytes` does, without torch."""
    num_scales = -(-hidden // _FP8_SCALE_GROUP)
    return -(-(hidden + num_scales) // 16) * 16


def _with_fp8(trip: RoundTrip, bf16_rows: np.ndarray) -> RoundTrip:
    """Quantise a dispatch of bf16 tokens. `bf16_rows` [ranks] are still read or written whole."""
    dispatch, token_bytes = trip.dispatch, trip.combine.row_bytes
    wire_bytes = dispatch.row_bytes - token_bytes + fp8_payload_bytes(-(-token_bytes // 2))
    touched = dispatch.touched + bf16_rows * (dispatch.row_bytes / wire_bytes - 1)
    return trip._replace(dispatch=replace(dispatch, row_bytes=wire_bytes, touched=touched))


def _backward_trip(trip: RoundTrip, choices_per_row: int) -> RoundTrip:
    """Gradients go out with no routing, and come back with the gradients of the weights."""
    token_bytes = trip.combine.row_bytes
    return RoundTrip(
        replace(trip.dispatch, row_bytes=token_bytes),
        replace(trip.combine, row_bytes=token_bytes + _WEIGHT_BYTES * choices_per_row),
    )


def _backward_seconds(machine: MachineModel, trip: RoundTrip, host: HostCosts) -> float:
    """Time a round trip that reuses the forward pass's tables, with no gather and no set-up."""
    no_setup = host._replace(setup_fixed=0.0, setup_per_rank=0.0, setup_per_rank_and_chunk=0.0)
    return machine.round_trip(trip, no_setup).total - machine.costs.gather_seconds


def _buffer_bytes(traffic: TokenTraffic, candidate: Candidate) -> float:
    """Return a rank's window, if it has one, plus the arena that a job would estimate."""
    planner, (route, chunks) = traffic.planner, candidate
    if route == WINDOWS:
        return planner.window_bytes
    rows = arena_rows(traffic.buffer_rows(route), planner.fabric.size, planner.blocks, chunks)
    return planner.window_bytes + rows * max(traffic.row_bytes)
