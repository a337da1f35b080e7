"""The predicted time of a workload, from the same scheduler and cost model that a real step uses.

A workload is a matrix of rows, which stands for one all-to-all, or a Routing, which stands for a
dispatch and its combine.
"""

from bisect import bisect_left

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.optimum import optimum
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.planner import Planner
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


def predict(
    topology: Topology, costs: Costs, config: Config | None, workload: Workload, row_bytes: int
) -> float:
    """Seconds under `config`, or on the stock path if that is None."""
    rows = rows_of(workload)
    scheduler = Scheduler(topology, None, config or Config(), costs)
    direct = scheduler.planner.direct(rows * row_bytes)
    stock = direct.seconds + costs.round_seconds
    if not isinstance(workload, Routing):
        schedule = scheduler.for_bytes(rows, row_bytes) if config else None
        if schedule is None:  # a group that keeps going direct stops gathering counts
            return stock
        return scheduler.seconds(schedule, row_bytes) + scheduler.overhead(direct)
    if config is None:  # each way sorts its rows before and after; weights take a round
        sorting = (rows.sum(0) + rows.sum(1)).max() * row_bytes / costs.copy_rate
        return 2 * (stock + sorting) + costs.gather_seconds + costs.round_seconds
    ends = _ends(topology, workload, config.mode == "dedup")
    schedule = scheduler.for_tokens(ends, row_bytes, int(rows.sum()))
    ahead = scheduler.overhead(schedule.plan) + _TABLES_SECONDS
    ahead += 2 * costs.round_seconds  # manifests and weights
    return ahead + 2 * scheduler.seconds(schedule, row_bytes)


def line_rate(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The stock path's seconds if nothing but its busiest link took time."""
    ways = 2 if isinstance(workload, Routing) else 1
    return ways * Planner(topology).direct(rows_of(workload) * row_bytes).seconds


def bound(topology: Topology, workload: Workload, row_bytes: int) -> float:
    """The LP's seconds, with tokens sent once. No route among ours needs less time on the links."""
    planner = Planner(topology)
    if not isinstance(workload, Routing):
        return optimum(planner.direct(workload * row_bytes)).seconds
    traffic = traffic_of(_ends(topology, workload, dedup=True), row_bytes)
    return 2 * optimum(planner.direct(*traffic)).seconds


def break_even(topology: Topology, costs: Costs, config: Config, workload: Workload) -> int | None:
    """The bytes of a row from which `config` beats the stock path, or None if it never does."""

    def wins(row_bytes: int) -> bool:
        ours, stock = (predict(topology, costs, c, workload, row_bytes) for c in (config, None))
        return ours < stock

    return bisect_left(range(_WIDEST_ROW), True, 1, key=wins) if wins(_WIDEST_ROW) else None


def _ends(topology: Topology, routing: Routing, dedup: bool) -> np.ndarray:
    """The counts that the ranks would gather."""
    ranks = np.arange(topology.ranks)
    per_node = dedup and 1 < topology.nodes < topology.ranks
    blocks = block_count(topology.ranks, topology.ranks + topology.nodes * per_node)
    groupings = [ranks, ranks // topology.gpus_per_node][: 1 + per_node]
    return np.hstack([routing.ends(groups, blocks, dedup) for groups in groupings])
