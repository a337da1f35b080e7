"""One all-to-all's counts in, its schedule out: plan, price, and keep within the memory cap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from nimble_moe.config import AUTO_TAKES_WINDOWS, Config
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.layout import build_layout
from nimble_moe.planning.pipeline import MOST_ROUNDS, choose_pipeline
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.schedule import EVERYONE, Schedule, cut
from nimble_moe.topology import Topology

_LARGEST_WINDOW = 244 << 20  # under 256 MB, in the 2 MiB pages that CUDA maps
_NEGLIGIBLE_BUFFERS = 16 << 20  # bytes that are not worth another round
_NEXT_TO_NOTHING = 1e-6  # of a link's rate: less than a row's share


class LinkConditions(NamedTuple):
    """What a running job knows, and the topology does not."""

    rates: np.ndarray | None = None  # of `fabric.links`
    direct: bool = False  # spread nothing
    avoided: np.ndarray | None = None  # a mask of the links to leave empty, whatever their rates

    def rates_to_aim_at(self, fabric: Fabric) -> np.ndarray:
        rates = fabric.rates if self.rates is None else self.rates
        return (
            rates if self.avoided is None else np.where(self.avoided, _NEXT_TO_NOTHING, 1) * rates
        )


NOMINAL_LINKS = LinkConditions()


class RouteDecision(NamedTuple):
    schedule: Schedule | None  # None for one direct round
    direct: Plan  # the same traffic, not spread
    seconds: float  # predicted
    ahead: float = 0.0  # the part of them that combine and backward do not take again

    @property
    def relays(self) -> bool:
        return self.schedule is not None


class Scheduler:
    """Everything between a group's counts and its schedule. All ranks decide alike.

    With a `rank` of the group, schedules keep only the hops that concern it.
    """

    def __init__(
        self,
        topology: Topology,
        ranks: Sequence[int] | None,
        config: Config,
        costs: Costs,
        rank: int = EVERYONE,
    ) -> None:
        self.rank = rank
        self.planner = Planner(topology, ranks, config)
        self.fabric, self.config, self.costs = self.planner.fabric, config, costs
        # Fixed routes or rounds are an order. Otherwise the cost model has the last word.
        self._ordered = config.routes != "planned" or config.rounds > 0
        self._growth = 1e-9

    def for_bytes(self, units: np.ndarray, unit_bytes: int) -> Schedule | None:
        """The schedule for `units[s, d]` of plain data, or None if one direct round is better."""
        return self.decide_bytes(units, unit_bytes).schedule

    def decide_bytes(
        self,
        units: np.ndarray,
        unit_bytes: int,
        conditions: LinkConditions = NOMINAL_LINKS,
        rounds: int = 0,
    ) -> RouteDecision:
        """With `rounds`, a relayed schedule has so many, unless the settings fix another number."""
        traffic = units * unit_bytes
        direct = self.planner.direct(traffic, rates=conditions.rates)
        plain = RouteDecision(None, direct, direct.seconds + self.costs.round_seconds)
        # Planning is hopeless if it takes longer than even halving the transfer would save.
        hopeless = direct.seconds < 2 * self.overhead(direct) and not self._ordered
        if self.config.routes in ("direct", "one_hop") or conditions.direct or hopeless:
            return plain
        plan = improve(self.planner, direct, conditions)
        if plan.direct:
            return plain
        relayed = self.in_rounds(plan, direct, units, unit_bytes, self.config.rounds or rounds)
        return relayed if relayed and (self._ordered or relayed.seconds < plain.seconds) else plain

    def in_rounds(
        self, plan: Plan, direct: Plan, units: np.ndarray, unit_bytes: int, rounds: int
    ) -> RouteDecision | None:
        """A plan in so many rounds, or more if memory needs that. With 0 the cost model chooses.

        It is None if the finest rounds do not fit `relay_memory`.
        """
        stock_bytes = (units.sum(axis=0) + units.sum(axis=1)).max() * unit_bytes
        schedule = self._fit(
            plan, units, unit_bytes, buffer_budget(self.config, stock_bytes), rounds
        )
        if schedule.buffer_rows * unit_bytes > self.config.relay_memory:
            return None
        copied = schedule.rows.sum(axis=(0, 1)).max() * unit_bytes
        seconds = schedule.pipeline.seconds + copied / self.costs.copy_rate
        added = self.costs.added_by_a_round
        cutting = schedule.rounds * (added(plan.demand.size) - added(0))
        overhead = self.overhead(direct)
        return RouteDecision(schedule, direct, seconds + overhead, overhead + cutting)

    def overhead(self, plan: Plan) -> float:
        """The predicted time to gather the counts of such a plan and to make it."""
        return self.costs.gather_seconds + self.costs.plan_seconds(plan.demand.size)

    def _fit(
        self, plan: Plan, units: np.ndarray, unit_bytes: int, budget: int, rounds: int
    ) -> Schedule:
        """The quickest schedule whose buffers fit the budget, or the finest that there is."""
        # Buffers grow with the chunks. The last step says how fast, so one try is mostly enough.
        volume, finest = max(float(plan.demand.sum()), 1.0), 1 / MOST_ROUNDS
        largest = min(max(0.95 * budget / (self._growth * volume), finest), 1.0)
        while True:
            pipeline = choose_pipeline(plan, self.costs, rounds, largest)
            schedule = cut(plan, pipeline, units, self.rank)
            needed = schedule.buffer_rows * unit_bytes
            self._growth = max(needed, 1) / (pipeline.largest_chunk * volume)
            if needed <= budget or largest <= finest:
                return schedule
            largest = max(min(largest, pipeline.largest_chunk) * 0.97 * budget / needed, finest)


def window_size(config: Config) -> int:
    """The bytes of `relay_memory` that are set aside for a window, if the settings ask for one."""
    wanted = config.nvlink == "window" or (config.nvlink == "auto" and AUTO_TAKES_WINDOWS)
    return min(_LARGEST_WINDOW, -(-config.relay_memory // 2)) if wanted else 0


def buffer_budget(config: Config, stock_bytes: float) -> int:
    """Round buffers stay well under half of the stock path's send and receive buffers."""
    left = max(config.relay_memory - window_size(config), 1)
    return min(left, max(_NEGLIGIBLE_BUFFERS, int(0.4 * stock_bytes)))


def improve(planner: Planner, direct: Plan, conditions: LinkConditions) -> Plan:
    """`Planner.improve`, with the shunned links left empty."""
    if conditions.avoided is None:
        return planner.improve(direct)
    plan = planner.improve(replace(direct, live_rates=conditions.rates_to_aim_at(planner.fabric)))
    return replace(plan, live_rates=direct.live_rates, bound=0.0)


@cache
def warm_up() -> None:
    """Compile the planning code, or load it from numba's cache, so that no step waits for it."""
    topology = Topology.load("paper")
    config = Config(mode="exact", fp8=False, routes="planned", rounds=3, min_bytes=0)
    units = np.zeros((topology.ranks,) * 2, np.int64)
    units[0, -1] = 8
    schedule = Scheduler(topology, None, config, Costs(1.0, 1.0, 1.0)).for_bytes(units, 1)
    assert schedule is not None
    build_layout(schedule, 0)
    Planner(topology, config=replace(config, routes="direct"))
