"""Predicts the time of a workload, with the same scheduler and cost model that a real step uses.

A workload is either a matrix of rows, which stands for one all-to-all, or a `Routing`, which stands
for a dispatch and its combine. As in a real job, the cost model proposes candidates and the
quickest one wins. Where the job would time them, machine_model.py gives their times.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.costs import (
    CPU_COSTS,
    GPU_COSTS,
    SLOWEST_INTRA_NODE_RATE,
    Costs,
)
from nimble_moe.planning.layer_estimates import (
    ONE_ROUND,
    StepEstimate,
    StockLoad,
    dispatch_estimates,
    quickest,
    stock_estimates,
)
from nimble_moe.planning.machine_model import MachineModel, TimeBreakdown
from nimble_moe.planning.optimum import MAX_LP_RANKS, optimum
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.published import WORST_PEER_RATE
from nimble_moe.planning.round_costs import stock_plans
from nimble_moe.planning.route_names import PLANNER
from nimble_moe.planning.routing_counts import count_routing, token_traffic
from nimble_moe.planning.schedule import build_byte_schedule
from nimble_moe.planning.scheduler import RouteDecision, Scheduler, window_size
from nimble_moe.planning.token_planner import Candidate, TokenPlanner
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

# The [senders, receivers] integer rows of one all-to-all, or the routing of a dispatch.
Workload = np.ndarray | Routing
_MAX_ROW_BYTES = 1 << 20  # where the search for a break-even point ends

BEST_PEER, WORST_PEER, SLOW_NVLINK = "best_peer_rate", "worst_peer_rate", "slow_nvlink"
# Reports differ on what NCCL delivers in a group that spans nodes, so each reading is a scenario.
# In the best one, a single peer gets a NIC's whole rate.
SCENARIOS = {
    BEST_PEER: GPU_COSTS,
    WORST_PEER: replace(GPU_COSTS, peer_rate=WORST_PEER_RATE),
    SLOW_NVLINK: replace(GPU_COSTS, intra_node_rate=SLOWEST_INTRA_NODE_RATE),
}
CLEAR_GAIN = 1.15  # a smaller gain is within the simulator's error on published times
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
            return quickest(self._all_to_all_options(workload, row_bytes, machines))
        tokens, top_k = _tokens_per_rank(workload), workload.expert_ids[0].shape[1]
        load = StockLoad(workload.copies(), tokens, workload.num_experts, top_k)
        if self.config is None:
            return stock_estimates(self._scheduler.planner, load, row_bytes, machines)
        traffic = token_traffic(self._token_planner, workload, row_bytes)
        return dispatch_estimates(traffic, load, machines)

    def _all_to_all_options(
        self, rows: np.ndarray, row_bytes: int, machines: list[MachineModel]
    ) -> list[list[StepEstimate]]:
        """Return [candidates][machines]. A group that keeps going direct pays for no gather."""
        sent, config = rows * row_bytes, self.config
        plan = self._scheduler.planner.direct(sent)
        direct = [StepEstimate(machine.all_to_all(sent), ONE_ROUND, plan) for machine in machines]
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
