"""The predicted time of a workload, from the same scheduler and cost model that a real step uses.

A workload is a matrix of rows, which stands for one all-to-all, or a Routing, which stands for a
dispatch and its combine.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.optimum import MOST_RANKS, optimum
from nimble_moe.planning.pipeline import Costs
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.routes import sends_per_node
from nimble_moe.planning.schedule import EVERYONE, Schedule, block_count
from nimble_moe.planning.scheduler import Scheduler, traffic_of
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

Workload = np.ndarray | Routing
_WIDEST_ROW = 1 << 20
_MOST_RANKS_BY_HOP = 128  # beyond which rounds are taken to be as even as planned
_AHEAD_BYTES = 10  # for each copy of a token: its weight, and its part of the manifest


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
        rank = EVERYONE if topology.ranks <= _MOST_RANKS_BY_HOP else 0
        self._one_way, self._round_trip = (
            Scheduler(each, None, config or Config(), costs, rank)
            for each in (topology, topology.for_round_trips())
        )

    def step(self, workload: Workload, row_bytes: int) -> Forecast:
        costs, rows = self.costs, rows_of(workload)
        direct = self._one_way.planner.direct(rows * row_bytes)
        if not isinstance(workload, Routing):
            schedule = self._one_way.for_bytes(rows, row_bytes) if self.config else None
            if schedule is None:  # a group that keeps going direct stops gathering counts
                return Forecast(direct.seconds + costs.round_seconds, direct)
            seconds = self._one_way.seconds(schedule, row_bytes) + self._one_way.overhead(direct)
            return Forecast(seconds, schedule.plan)
        if self.config is None:  # each way sorts its rows before and after; weights take a round
            back = self._one_way.planner.direct(rows.T * row_bytes)
            sorting = (rows.sum(0) + rows.sum(1)).max() * row_bytes / costs.copy_rate
            host = costs.gather_seconds + 3 * costs.round_seconds + 2 * sorting
            slower = max(direct, back, key=lambda plan: plan.seconds)
            return Forecast(host + direct.seconds + back.seconds, slower)
        scheduler = self._round_trip
        ends = _ends(scheduler.fabric, workload, self.config.mode == "dedup")
        schedule, _, there, once = scheduler.decide_tokens(ends, row_bytes, int(rows.sum()))
        assert schedule is not None
        seconds = 2 * there - once + direct.seconds * _AHEAD_BYTES / row_bytes
        if scheduler.rank == EVERYONE:
            added = costs.added_by_a_round(schedule.plan.demand.size, schedule.pipeline.waves)
            planned = schedule.pipeline.seconds - schedule.rounds * added
            seconds += self._on_links(schedule) * row_bytes - 2 * planned
        return Forecast(seconds, schedule.plan)

    def _on_links(self, schedule: Schedule) -> float:
        """Seconds for each byte of a row, there and back. Whole blocks make rounds uneven."""
        fabric, seconds = self._one_way.fabric, 0.0
        for t in range(schedule.rounds):
            sent = replace(schedule, hops=schedule.hops[schedule.hops["round"] == t]).sent()
            seconds += sum((fabric.loads(each) / fabric.rates).max() for each in (sent, sent.T))
        return float(seconds)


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
