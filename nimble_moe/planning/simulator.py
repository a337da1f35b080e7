"""The predicted time of a workload, from the same scheduler and cost model that a real step uses.

A workload is a matrix of rows, which stands for one all-to-all, or a Routing, which stands for a
dispatch and its combine.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.optimum import MOST_RANKS, optimum
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.routes import sends_per_node
from nimble_moe.planning.schedule import block_count
from nimble_moe.planning.scheduler import Scheduler, traffic_of
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

Workload = np.ndarray | Routing
_WIDEST_ROW = 1 << 20
_TABLES_SECONDS = 500e-6  # the host's time to draw up a dispatch's tables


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

    def step(self, workload: Workload, row_bytes: int) -> Forecast:
        scheduler, costs, config, rows = self._scheduler, self.costs, self.config, rows_of(workload)
        direct = scheduler.planner.direct(rows * row_bytes)
        stock = direct.seconds + costs.round_seconds
        if not isinstance(workload, Routing):
            schedule = scheduler.for_bytes(rows, row_bytes) if config else None
            if schedule is None:  # a group that keeps going direct stops gathering counts
                return Forecast(stock, direct)
            seconds = scheduler.seconds(schedule, row_bytes) + scheduler.overhead(direct)
            return Forecast(seconds, schedule.plan)
        if config is None:  # each way sorts its rows before and after; weights take a round
            sorting = (rows.sum(0) + rows.sum(1)).max() * row_bytes / costs.copy_rate
            ahead = costs.gather_seconds + costs.round_seconds
            return Forecast(ahead + 2 * (stock + sorting), direct)
        ends = _ends(scheduler.fabric, workload, config.mode == "dedup")
        schedule = scheduler.for_tokens(ends, row_bytes, int(rows.sum()))
        ahead = scheduler.overhead(schedule.plan) + _TABLES_SECONDS
        ahead += 2 * costs.round_seconds  # manifests and weights
        return Forecast(ahead + 2 * scheduler.seconds(schedule, row_bytes), schedule.plan)


def predict(
    topology: Topology, costs: Costs, config: Config | None, workload: Workload, row_bytes: int
) -> float:
    """The seconds of one step."""
    return Simulator(topology, costs, config).step(workload, row_bytes).seconds


def line_rate(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The stock path's seconds if nothing but its busiest link took time."""
    ways = 2 if isinstance(workload, Routing) else 1
    return ways * Planner(topology).direct(rows_of(workload) * row_bytes).seconds


def bound(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The LP's seconds, with tokens sent once. No route among ours needs less time on the links.

    For more ranks than the LP can take, it is the planner's own lower bound.
    """
    planner = Planner(topology, config=Config(routes="planned"))
    if isinstance(workload, Routing):
        ways, traffic = 2, traffic_of(_ends(planner.fabric, workload, dedup=True), row_bytes)
    else:
        ways, traffic = 1, (workload * row_bytes,)
    plan = planner.plan(*traffic)
    return ways * (optimum(plan).seconds if topology.ranks <= MOST_RANKS else plan.bound)


def break_even(topology: Topology, costs: Costs, config: Config, workload: Workload) -> int | None:
    """The bytes of a row from which `config` beats the stock path, or None if it never does."""

    def wins(row_bytes: int) -> bool:
        ours, stock = (predict(topology, costs, c, workload, row_bytes) for c in (config, None))
        return ours < stock

    return bisect_left(range(_WIDEST_ROW), True, 1, key=wins) if wins(_WIDEST_ROW) else None


def _ends(fabric: Fabric, routing: Routing, dedup: bool) -> np.ndarray:
    """The counts that the ranks would gather."""
    per_node = dedup and sends_per_node(fabric)
    blocks = block_count(fabric.size, fabric.size + len(fabric.members) * per_node)
    groupings = [np.arange(fabric.size), fabric.node_of][: 1 + per_node]
    return np.hstack([routing.ends(groups, blocks, dedup) for groups in groupings])
