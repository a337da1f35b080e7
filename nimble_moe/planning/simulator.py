"""The predicted time of a workload, from the same scheduler and cost model that a real step uses.

A workload is a matrix of rows, which stands for one all-to-all, or a Routing, which stands for a
dispatch and its combine. The job's cost model proposes routes, and pricing.py stands in for the
clock with which the job would choose among them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.costs import GPU_COSTS, SLOWEST_INTRA_NODE_RATE, Costs
from nimble_moe.planning.optimum import MOST_RANKS, optimum
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.pricing import Breakdown, Pricing
from nimble_moe.planning.published import WORST_PEER_RATE
from nimble_moe.planning.routing_counts import count_routing, token_traffic
from nimble_moe.planning.schedule import cut
from nimble_moe.planning.scheduler import RouteDecision, Scheduler, window_size
from nimble_moe.planning.token_planner import Candidate, TokenPlanner
from nimble_moe.planning.token_split import ONE_HOP, PLANNER
from nimble_moe.planning.work import route_work, stock_work
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

Workload = np.ndarray | Routing
_WIDEST_ROW = 1 << 20

BEST_PEER, WORST_PEER, SLOW_NVLINK = "best_peer_rate", "worst_peer_rate", "slow_nvlink"
# What NCCL may deliver in a group that spans nodes. At best, one peer gets all that a NIC does.
SCENARIOS = {
    BEST_PEER: GPU_COSTS,
    WORST_PEER: replace(GPU_COSTS, peer_rate=WORST_PEER_RATE),
    SLOW_NVLINK: replace(GPU_COSTS, intra_node_rate=SLOWEST_INTRA_NODE_RATE),
}


def rows_of(workload: Workload) -> np.ndarray:
    """[S, D]: the rows that the stock path sends."""
    return workload.copies() if isinstance(workload, Routing) else workload


class Forecast(NamedTuple):
    seconds: float
    plan: Plan


class Estimate(NamedTuple):
    breakdown: Breakdown
    route: Candidate
    plan: Plan


class Simulator:
    """Steps under `config`, or on the stock path if that is None."""

    def __init__(self, topology: Topology, costs: Costs, config: Config | None) -> None:
        self.costs, self.config = costs, config
        self._scheduler = Scheduler(topology, None, config or Config(), costs, rank=0)
        self._tokens = TokenPlanner(topology, None, config or Config(), costs)
        if not self._tokens.why_no_windows():
            self._tokens.window_bytes = window_size(self._tokens.config)

    def step(self, workload: Workload, row_bytes: int) -> Forecast:
        (found,) = self.estimates(workload, row_bytes, [self.costs])
        return Forecast(found.breakdown.total, found.plan)

    def estimates(
        self, workload: Workload, row_bytes: int, scenarios: Sequence[Costs]
    ) -> list[Estimate]:
        """One step, on machines that have each of those costs. The job itself assumes `costs`."""
        machines = [Pricing(self._scheduler.fabric, each) for each in scenarios]
        if not isinstance(workload, Routing):
            options = self._transfer(workload, row_bytes, machines)
        elif self.config is None:
            options = [self._stock_round_trip(workload, row_bytes, machines)]
        else:
            options = self._round_trips(workload, row_bytes, machines)
        return [
            min(each, key=lambda option: option.breakdown.total)
            for each in zip(*options, strict=True)
        ]

    def _transfer(
        self, rows: np.ndarray, row_bytes: int, machines: list[Pricing]
    ) -> list[list[Estimate]]:
        """[routes, machines]. A group that keeps going direct stops gathering counts."""
        sent, config = rows * row_bytes, self.config
        plan = self._scheduler.planner.direct(sent)
        direct = [Estimate(each.all_to_all(sent), Candidate(ONE_HOP, 1), plan) for each in machines]
        if config is None or not (decision := self._scheduler.decide_bytes(rows, row_bytes)).relays:
            return [direct]
        is_tuned = config.guard and config.routes == "planned" and not config.rounds
        return [self._relayed(decision, rows, row_bytes, machines), *[direct] * is_tuned]

    def _relayed(
        self, decision: RouteDecision, rows: np.ndarray, row_bytes: int, machines: list[Pricing]
    ) -> list[Estimate]:
        """The job's own prediction, with its rounds slowed as much as their hops together are."""
        schedule, costs = decision.schedule, self.costs
        assert schedule is not None
        plan, rounds = schedule.plan, schedule.rounds
        links = schedule.pipeline.seconds - rounds * costs.added_by_a_round(plan.demand.size)
        memory = schedule.rows.sum(axis=(0, 1)).max() * row_bytes / costs.copy_rate
        latency = rounds * costs.round_seconds + costs.gather_seconds
        host = decision.seconds - links - memory - latency
        sent = cut(plan, choose_pipeline(plan, costs, rounds=1), rows).sent()
        at_full_rate = (plan.fabric.loads(sent) / plan.fabric.rates).max()
        breakdowns = (
            Breakdown(
                links * each.all_to_all(sent).links / at_full_rate,
                rounds * each.latency + each.costs.gather_seconds,
                memory,
                host,
            )
            for each in machines
        )
        return [Estimate(each, Candidate(PLANNER, rounds), plan) for each in breakdowns]

    def _stock_round_trip(
        self, routing: Routing, row_bytes: int, machines: list[Pricing]
    ) -> list[Estimate]:
        rows, planner = routing.copies(), self._scheduler.planner
        trip = stock_work(rows, _tokens(routing), routing.num_experts, row_bytes)
        plans = (planner.direct(each * row_bytes) for each in (rows, rows.T))
        route, plan = Candidate(ONE_HOP, 1), max(plans, key=lambda each: each.seconds)
        return [
            Estimate(each.round_trip(trip, each.costs.stock_host), route, plan) for each in machines
        ]

    def _round_trips(
        self, routing: Routing, row_bytes: int, machines: list[Pricing]
    ) -> list[list[Estimate]]:
        """[candidates, machines]. Without `guard`, a job times none and takes the likeliest."""
        planner, options = self._tokens, []
        traffic = token_traffic(planner, routing, row_bytes)
        candidates = traffic.candidates(traffic.routes())[: None if planner.config.guard else 1]
        ends = _tokens(routing), routing.copies().sum(axis=0)
        for route in dict.fromkeys(each.route for each in candidates):
            fewest = traffic.fewest_chunks(route)
            chunks = [max(each.chunks, fewest) for each in candidates if each.route == route]
            plan = planner.planner.direct(traffic.load(route).sent * row_bytes)
            planning = self.costs.plan_seconds(traffic.counts.at.size) * (route == PLANNER)
            for trip in route_work(traffic, route, chunks, *ends):
                times = (each.round_trip(trip, each.costs.host, planning) for each in machines)
                candidate = Candidate(route, trip[0].chunks)
                options.append([Estimate(each, candidate, plan) for each in times])
        return options


def _tokens(routing: Routing) -> np.ndarray:
    return np.array([len(ids) for ids in routing.expert_ids])


def predict(
    topology: Topology, costs: Costs, config: Config | None, workload: Workload, row_bytes: int
) -> float:
    """The seconds of one step."""
    return Simulator(topology, costs, config).step(workload, row_bytes).seconds


def line_rate(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The stock path's seconds if nothing but its busiest link took time."""
    planner, traffic = Planner(topology), rows_of(workload) * row_bytes
    ways = (traffic, traffic.T) if isinstance(workload, Routing) else (traffic,)
    return sum(planner.direct(each).seconds for each in ways)


def bound(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The LP's seconds, with tokens sent once. No route among ours needs less time on the links.

    For more ranks than the LP can take, it is the planner's own lower bound.
    """
    tokens = TokenPlanner(topology, None, Config(routes="planned"), GPU_COSTS)
    planner, size = tokens.planner, topology.ranks
    if isinstance(workload, Routing):
        totals = count_routing(tokens, workload, dedup=True).totals() * row_bytes
        ways, traffic = 2, np.hsplit(totals, [size])[: 1 + tokens.by_node]
    else:
        ways, traffic = 1, [workload * row_bytes]
    plan = planner.plan(*traffic)
    return ways * (optimum(plan).seconds if topology.ranks <= MOST_RANKS else plan.bound)


def break_even(topology: Topology, costs: Costs, config: Config, workload: Workload) -> int | None:
    """The bytes of a row from which `config` beats the stock path, or None if it never does."""

    def wins(row_bytes: int) -> bool:
        ours, stock = (predict(topology, costs, c, workload, row_bytes) for c in (config, None))
        return ours < stock

    return bisect_left(range(_WIDEST_ROW), True, 1, key=wins) if wins(_WIDEST_ROW) else None
