"""One step's counts in, its schedule out: plan, price, and keep within the memory cap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.layout import lay_out
from nimble_moe.planning.pipeline import MOST_ROUNDS, Costs, choose_pipeline
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.schedule import EVERYONE, Schedule, cut
from nimble_moe.topology import Topology

_NEGLIGIBLE_BUFFERS = 16 << 20  # bytes that are not worth another round
_NEXT_TO_NOTHING = 1e-6  # of a link's rate: less than a row's share


class Conditions(NamedTuple):
    """What a running job knows, and the topology does not."""

    rates: np.ndarray | None = None  # of `fabric.links`
    direct: bool = False  # spread nothing
    shunned: np.ndarray | None = None  # a mask of the links to leave empty, whatever their rates


AS_BUILT = Conditions()


class Decision(NamedTuple):
    schedule: Schedule | None  # None for one direct round of plain bytes
    direct: Plan  # the same traffic, not spread
    seconds: float  # predicted
    ahead: float = 0.0  # the part of them that combine and backward do not take again

    @property
    def relays(self) -> bool:
        return self.schedule is not None and not self.schedule.plan.direct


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
        self._growth: dict[tuple[bool, bool], float] = {}

    def for_bytes(self, units: np.ndarray, unit_bytes: int) -> Schedule | None:
        """The schedule for `units[s, d]` of plain data, or None if one direct round is better."""
        return self.decide_bytes(units, unit_bytes).schedule

    def for_tokens(self, ends: np.ndarray, row_bytes: int, copies: int) -> Schedule:
        """The schedule for tokens counted per block, as `cut` takes them.

        `copies` is the number of rows that a stock dispatch would send, over all ranks.
        """
        schedule = self.decide_tokens(ends, row_bytes, copies).schedule
        assert schedule is not None
        return schedule

    def decide_bytes(
        self, units: np.ndarray, unit_bytes: int, conditions: Conditions = AS_BUILT
    ) -> Decision:
        traffic = units * unit_bytes
        direct = self.planner.direct(traffic, rates=conditions.rates)
        plain = Decision(None, direct, direct.seconds + self.costs.round_seconds)
        if self.config.routes == "direct":
            return plain
        plan = self._plan(direct, conditions)
        if plan.direct:
            return plain
        ends = np.stack([np.zeros_like(units), units], axis=2)
        budget = self._budget((traffic.sum(axis=0) + traffic.sum(axis=1)).max())
        schedule = self._fit(plan, ends, unit_bytes, budget, waves=False)
        fits = schedule.buffer_rows * unit_bytes <= self.config.relay_memory
        seconds = self.seconds(schedule, unit_bytes) + self.overhead(direct)
        pays = self._ordered or seconds < plain.seconds
        once = self.overhead(direct) + self._cutting(schedule)
        return Decision(schedule, direct, seconds, once) if fits and pays else plain

    def decide_tokens(
        self, ends: np.ndarray, row_bytes: int, copies: int, conditions: Conditions = AS_BUILT
    ) -> Decision:
        traffic = traffic_of(ends, row_bytes)
        direct = self.planner.direct(*traffic, rates=conditions.rates)  # type: ignore[misc]
        plan = self._plan(direct, conditions)
        budget = self._budget(2 * copies * row_bytes / self.fabric.size)
        schedule = self._fit(plan, ends, row_bytes, budget, waves=True)

        def worse(one: Schedule) -> tuple[int, float]:
            excess = max(one.buffer_rows * row_bytes - self.config.relay_memory, 0)
            return excess, self.seconds(one, row_bytes)

        if not (plan.direct or self._ordered) and worse(schedule) > (0, direct.seconds):
            plain = self._fit(direct, ends, row_bytes, budget, waves=True)
            schedule = min(plain, schedule, key=worse)
        ahead = self.overhead(direct) + self.costs.tables_seconds(direct.demand.size)
        ahead += 2 * self.costs.round_seconds  # manifests and weights
        once = ahead + self._cutting(schedule)
        return Decision(schedule, direct, self.seconds(schedule, row_bytes) + ahead, once)

    def seconds(self, schedule: Schedule, row_bytes: int) -> float:
        """The predicted time of a schedule: links, launches and copies."""
        copied = schedule.rows.sum(axis=(0, 1)).max() * row_bytes
        return schedule.pipeline.seconds + copied / self.costs.copy_rate

    def overhead(self, plan: Plan) -> float:
        """The predicted time to gather the counts of such a plan and to make it."""
        return self.costs.gather_seconds + self.costs.plan_seconds(plan.demand.size)

    def _cutting(self, schedule: Schedule) -> float:
        """The part of its rounds' cost that is paid when it is made, and not when it runs."""
        added, flows = self.costs.added_by_a_round, schedule.plan.demand.size
        return schedule.rounds * (added(flows, schedule.pipeline.waves) - added(0))

    def _budget(self, stock_bytes: float) -> int:
        """Round buffers stay well under half of the stock path's send and receive buffers."""
        return min(self.config.relay_memory, max(_NEGLIGIBLE_BUFFERS, int(0.4 * stock_bytes)))

    def _plan(self, direct: Plan, conditions: Conditions) -> Plan:
        """Plan, unless that takes longer than even halving the transfer would save."""
        hopeless = direct.seconds < 2 * self.overhead(direct)
        if conditions.direct or (hopeless and not self._ordered):
            return direct
        if conditions.shunned is None:
            return self.planner.improve(direct)
        aim = np.where(conditions.shunned, _NEXT_TO_NOTHING, 1) * direct.rates
        plan = self.planner.improve(replace(direct, live_rates=aim))
        return replace(plan, live_rates=direct.live_rates, bound=0.0)

    def _fit(
        self, plan: Plan, ends: np.ndarray, row_bytes: int, budget: int, waves: bool
    ) -> Schedule:
        """The quickest schedule whose buffers fit the budget, or the finest that there is."""
        # Waves get no thinner than one block of one source.
        finest = 1 / min(MOST_ROUNDS, (ends.shape[2] - 1) * len(ends) if waves else MOST_ROUNDS)
        # Buffers grow with the chunks. The last step says how fast, so one try is mostly enough.
        volume, kind = max(float(plan.demand.sum()), 1.0), (waves, plan.direct)
        largest = min(max(0.95 * budget / (self._growth.get(kind, 1e-9) * volume), finest), 1.0)
        while True:
            pipeline = choose_pipeline(plan, self.costs, waves, self.config.rounds, largest)
            schedule = cut(plan, pipeline, ends, self.rank)
            needed = schedule.buffer_rows * row_bytes
            self._growth[kind] = max(needed, 1) / (pipeline.largest_chunk * volume)
            if needed <= budget or largest <= finest:
                return schedule
            largest = max(min(largest, pipeline.largest_chunk) * 0.97 * budget / needed, finest)


def traffic_of(ends: np.ndarray, row_bytes: int) -> tuple[np.ndarray, ...]:
    """Counts per block as the planner's arguments: bytes for each rank and, if counted, node."""
    totals, size = ends[:, :, -1] * row_bytes, len(ends)
    return (totals[:, :size], totals[:, size:]) if totals.shape[1] > size else (totals,)


@cache
def warm_up() -> None:
    """Compile the planning code, or load it from numba's cache, so that no step waits for it."""
    topology = Topology.load("paper")
    config = Config(mode="exact", fp8=False, routes="planned", rounds=3, min_bytes=0)
    scheduler = Scheduler(topology, None, config, Costs(1.0, 1.0, 1.0))
    ends = np.zeros((topology.ranks, topology.ranks, 2), np.int64)
    ends[0, -1, 1] = 8
    lay_out(scheduler.for_tokens(ends, 1, 8), 0)
    Planner(topology, config=replace(config, routes="direct"))
