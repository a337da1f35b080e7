"""The predicted time of a workload, from the same scheduler and cost model that a real step uses.

A workload is a matrix of rows, which stands for one all-to-all, or a Routing, which stands for a
dispatch and its combine.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.optimum import MOST_RANKS, optimum
from nimble_moe.planning.pipeline import GPU_COSTS, Costs
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.routing_counts import count_routing, token_traffic
from nimble_moe.planning.scheduler import Scheduler
from nimble_moe.planning.token_costs import stock_round_trip
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

Workload = np.ndarray | Routing
_WIDEST_ROW = 1 << 20


def rows_of(workload: Workload) -> np.ndarray:
    """[S, D]: the rows that the stock path sends."""
    return workload.copies() if isinstance(workload, Routing) else workload


class Forecast(NamedTuple):
    seconds: float
    plan: Plan


class Simulator:
    """Steps under `config`, or on the stock path if that is None."""

    def __init__(self, topology: Topology, costs: Costs, config: Config | None) -> None:
        self.costs, self.config = costs, config
        self._scheduler = Scheduler(topology, None, config or Config(), costs, rank=0)
        self._tokens = TokenPlanner(topology, None, config or Config(), costs)

    def step(self, workload: Workload, row_bytes: int) -> Forecast:
        costs, rows, planner = self.costs, rows_of(workload), self._scheduler.planner
        if not isinstance(workload, Routing):
            if self.config is not None:  # a group that keeps going direct stops gathering counts
                schedule, direct, seconds, _ = self._scheduler.decide_bytes(rows, row_bytes)
                return Forecast(seconds, direct if schedule is None else schedule.plan)
            direct = planner.direct(rows * row_bytes)
            return Forecast(direct.seconds + costs.round_seconds, direct)
        if self.config is None:
            return Forecast(*stock_round_trip(planner, rows, row_bytes, costs))
        traffic = token_traffic(self._tokens, workload, row_bytes)
        best = traffic.candidates(traffic.routes())[0]
        ahead = costs.gather_seconds + costs.split_seconds(len(rows))
        plan = planner.direct(traffic.load(best.route).sent * row_bytes)
        return Forecast(ahead + traffic.predict(best).total, plan)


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
