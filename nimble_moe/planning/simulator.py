"""Predicts the time of a workload, with the same scheduler and cost model that a real step uses.

A workload is either a matrix of rows, which stands for one all-to-all, or a `Routing`, which stands
for a dispatch and its combine. As in a real job, the cost model proposes candidates and the
quickest one wins. Where the job would time them, machine_model.py gives their times. The backward
pass takes the route and the chunks of its forward pass.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.costs import (
    CPU_COSTS,
    GPU_COSTS,
    SLOWEST_INTRA_NODE_RATE,
    Costs,
    HostCosts,
)
from nimble_moe.planning.machine_model import MachineModel, TimeBreakdown
from nimble_moe.planning.optimum import MAX_LP_RANKS, optimum
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.published import WORST_PEER_RATE
from nimble_moe.planning.round_costs import slower_plan, stock_plans
from nimble_moe.planning.route_names import ONE_HOP, PLANNER, WINDOWS
from nimble_moe.planning.routing_counts import count_routing, token_traffic
from nimble_moe.planning.schedule import build_byte_schedule
from nimble_moe.planning.scheduler import RouteDecision, Scheduler, window_size
from nimble_moe.planning.token_memory import arena_rows
from nimble_moe.planning.token_planner import Candidate, TokenPlanner, TokenTraffic
from nimble_moe.planning.work import RoundTrip, route_work, stock_work
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

# The [senders, receivers] integer rows of one all-to-all, or the routing of a dispatch.
Workload = np.ndarray | Routing
_MAX_ROW_BYTES = 1 << 20  # where the search for a break-even point ends
_ONE_ROUND = Candidate(ONE_HOP, 1)
_WEIGHT_BYTES = 4  # of a routing weight's gradient, in fp32
_FP8_SCALE_GROUP = 128  # the values that share one byte of scale

BEST_PEER, WORST_PEER, SLOW_NVLINK = "best_peer_rate", "worst_peer_rate", "slow_nvlink"
# Reports differ on what NCCL delivers in a group that spans nodes, so each reading is a scenario.
# In the best one, a single peer gets a NIC's whole rate.
SCENARIOS = {
    BEST_PEER: GPU_COSTS,
    WORST_PEER: replace(GPU_COSTS, peer_rate=WORST_PEER_RATE),
    SLOW_NVLINK: replace(GPU_COSTS, intra_node_rate=SLOWEST_INTRA_NODE_RATE),
}
_MIN_REAL_LINK_RATE = 1e9  # bytes a second; if all links are slower, the topology is a testbed's


def built_in_scenarios(topology: Topology) -> dict[str, Costs]:
    """Return the costs of each scenario that is worth simulating on a topology.

    They are a GPU's, or a CPU's if the links are as slow as a testbed's. There are several only on
    real links, in a group that spans a network.
    """
    fastest = max(topology.nvlink_rate, topology.nic_rate, topology.usual_node.pcie_rate)
    if fastest < _MIN_REAL_LINK_RATE:
        return {BEST_PEER: CPU_COSTS}
    spans_network = len({topology.domain_of(rank) for rank in range(topology.ranks)}) > 1
    return SCENARIOS if spans_network else {BEST_PEER: GPU_COSTS}


def stock_rows(workload: Workload) -> np.ndarray:
    """Return [senders, receivers] integers: the rows that the stock path sends for a workload."""
    return workload.copies() if isinstance(workload, Routing) else workload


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


class Simulator:
    """Predicts the steps of a group that spans a whole topology.

    Like a real job, it remembers its last plan from one step to the next.

    Args:
        topology: the machines and their links.
        costs: the overheads that the simulated job assumes when it plans.
        config: the job's settings, or None for the stock path.
    """

    def __init__(self, topology: Topology, costs: Costs, config: Config | None) -> None:
        self.costs = costs
        self.config = config
        self._scheduler = Scheduler(topology, None, config or Config(), costs, rank=0)
        self._token_planner = TokenPlanner(topology, None, config or Config(), costs)
        if not self._token_planner.why_no_windows():
            self._token_planner.window_bytes = window_size(self._token_planner.config)

    def step(self, workload: Workload, row_bytes: int) -> StepEstimate:
        """Predict one step, on a machine whose costs are those that the job assumes."""
        return self.estimates(workload, row_bytes, [self.costs])[0]

    def estimates(
        self, workload: Workload, row_bytes: int, scenarios: Sequence[Costs]
    ) -> list[StepEstimate]:
        """Predict one step on several machines.

        Args:
            workload: the step's traffic.
            row_bytes: the bytes of a row.
            scenarios: each machine's true costs, which the job does not know.

        Returns:
            For each scenario, the estimate of the candidate that is quickest in it.
        """
        machines = [MachineModel(self._scheduler.fabric, costs) for costs in scenarios]
        if not isinstance(workload, Routing):
            options = self._all_to_all_options(workload, row_bytes, machines)
        elif self.config is None:
            options = [self._stock_dispatch(workload, row_bytes, machines)]
        else:
            options = self._dispatch_options(workload, row_bytes, machines)
        return [
            min(on_machine, key=lambda option: option.seconds)
            for on_machine in zip(*options, strict=True)
        ]

    def _all_to_all_options(
        self, rows: np.ndarray, row_bytes: int, machines: list[MachineModel]
    ) -> list[list[StepEstimate]]:
        """Return [candidates][machines]. A group that keeps going direct pays for no gather."""
        sent, config = rows * row_bytes, self.config
        plan = self._scheduler.planner.direct(sent)
        direct = [StepEstimate(machine.all_to_all(sent), _ONE_ROUND, plan) for machine in machines]
        if config is None or not (decision := self._scheduler.decide_bytes(rows, row_bytes)).relays:
            return [direct]
        relayed = self._relayed_all_to_all(decision, rows, row_bytes, machines)
        is_tuned = config.guard and config.routes == "planned" and not config.rounds
        return [relayed, direct] if is_tuned else [relayed]

    def _relayed_all_to_all(
        self,
        decision: RouteDecision,
        rows: np.ndarray,
        row_bytes: int,
        machines: list[MachineModel],
    ) -> list[StepEstimate]:
        """Break down the job's own prediction, and adjust its links and latency to each machine."""
        schedule, costs = decision.schedule, self.costs
        assert schedule is not None
        plan, rounds = schedule.plan, schedule.rounds
        links = schedule.pipeline.seconds - rounds * costs.round_overhead(plan.demand.size)
        memory = schedule.copy_seconds(row_bytes, costs)
        latency = rounds * costs.round_seconds + costs.gather_seconds
        host = decision.seconds - links - memory - latency
        # A machine slows the rounds by as much as it would slow one exchange of all their hops.
        sent = build_byte_schedule(plan, choose_pipeline(plan, costs, rounds=1), rows).sent()
        at_full_rate = (plan.fabric.loads(sent) / plan.fabric.rates).max()
        estimates = []
        for machine in machines:
            breakdown = TimeBreakdown(
                links=links * machine.all_to_all(sent).links / at_full_rate,
                latency=rounds * machine.latency + machine.costs.gather_seconds,
                memory=memory,
                host=host,
            )
            estimates.append(StepEstimate(breakdown, Candidate(PLANNER, rounds), plan))
        return estimates

    def _stock_dispatch(
        self, routing: Routing, row_bytes: int, machines: list[MachineModel]
    ) -> list[StepEstimate]:
        rows = routing.copies()
        trip = stock_work(rows, _tokens_per_rank(routing), routing.num_experts, row_bytes)
        plan = slower_plan(*stock_plans(self._scheduler.planner, rows, row_bytes))
        # With one expert on each rank, the receive buffer is itself the experts' rows.
        buffer_rows = rows.sum(1) + rows.sum(0) * (routing.num_experts > len(rows))
        return [
            StepEstimate(
                machine.round_trip(trip, machine.costs.stock_host),
                _ONE_ROUND,
                plan,
                _backward_seconds(machine, trip, machine.costs.stock_host),
                float(buffer_rows.max()) * row_bytes,
            )
            for machine in machines
        ]

    def _dispatch_options(
        self, routing: Routing, row_bytes: int, machines: list[MachineModel]
    ) -> list[list[StepEstimate]]:
        """Return [candidates][machines]."""
        planner = self._token_planner
        traffic = token_traffic(planner, routing, row_bytes)
        candidates = traffic.candidates(traffic.routes())
        if not planner.config.guard:  # the job times nothing, and trusts the cost model
            candidates = candidates[:1]
        tokens, copies = _tokens_per_rank(routing), routing.copies().sum(axis=0)
        choices_per_row = routing.expert_ids[0].shape[1] if planner.config.mode == "dedup" else 1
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
        return options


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


def _tokens_per_rank(routing: Routing) -> np.ndarray:
    return np.array([len(ids) for ids in routing.expert_ids])


def predict(
    topology: Topology, costs: Costs, config: Config | None, workload: Workload, row_bytes: int
) -> float:
    """Return the seconds of one step on a new `Simulator`, which explains the arguments."""
    return Simulator(topology, costs, config).step(workload, row_bytes).seconds


def line_rate(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """Predict the stock path's time if nothing but its busiest link took any.

    Args:
        topology: the machines and their links.
        workload: the step's traffic.
        row_bytes: the bytes of a row.

    Returns:
        The seconds of the all-to-all, or of the dispatch and its combine.
    """
    planner = Planner(topology)
    if isinstance(workload, Routing):
        return sum(plan.seconds for plan in stock_plans(planner, workload.copies(), row_bytes))
    return planner.direct(workload * row_bytes).seconds


def bound(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """Find the least time on the links that any of nimble-moe's routes can need.

    Args:
        topology: the machines and their links.
        workload: the step's traffic. Tokens are taken to be sent once per node and GPU.
        row_bytes: the bytes of a row.

    Returns:
        The LP's optimum in seconds. Above MAX_LP_RANKS, it is the planner's lower bound instead.
    """
    token_planner = TokenPlanner(topology, None, Config(routes="planned"), GPU_COSTS)
    planner, size = token_planner.planner, topology.ranks
    if isinstance(workload, Routing):
        traffic = count_routing(token_planner, workload, dedup=True).totals() * row_bytes
        plan = planner.plan(traffic[:, :size], traffic[:, size:] if token_planner.by_node else None)
        directions = 2
    else:
        plan = planner.plan(workload * row_bytes)
        directions = 1
    return directions * (optimum(plan).seconds if size <= MAX_LP_RANKS else plan.bound)


def break_even(topology: Topology, costs: Costs, config: Config, workload: Workload) -> int | None:
    """Find the row size from which nimble-moe beats the stock path.

    Args:
        topology: the machines and their links.
        costs: their overheads.
        config: nimble-moe's settings.
        workload: the step's traffic.

    Returns:
        The bytes of a row, or None if the stock path wins even with rows of 1 MiB.
    """

    def wins(row_bytes: int) -> bool:
        nimble, stock = (predict(topology, costs, c, workload, row_bytes) for c in (config, None))
        return nimble < stock

    return bisect_left(range(_MAX_ROW_BYTES), True, 1, key=wins) if wins(_MAX_ROW_BYTES) else None
