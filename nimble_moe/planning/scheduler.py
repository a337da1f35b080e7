"""Takes one all-to-all of plain bytes from its counts to a schedule, or decides to go direct.

The scheduler runs the planner, picks a pipeline whose buffers fit the memory budget, and compares
the predicted time with that of one direct round. The link conditions and the memory budget that
are defined here serve dispatches of tokens too.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from nimble_moe.config import AUTO_TAKES_WINDOWS, Config
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import showing_progress
from nimble_moe.planning.layout import build_layout
from nimble_moe.planning.pipeline import MAX_ROUNDS, choose_pipeline
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.round_costs import stock_buffer_rows
from nimble_moe.planning.schedule import ALL_RANKS, Schedule, build_byte_schedule
from nimble_moe.topology import Topology

_MAX_WINDOW_BYTES = 244 << 20  # under 256 MB, in the 2 MiB pages that CUDA maps
_NEGLIGIBLE_BUFFER_BYTES = 16 << 20  # shrinking buffers below this is not worth another round
_AVOIDED_RATE_FACTOR = 1e-6  # so low that an avoided link's share is less than one row


class LinkConditions(NamedTuple):
    """What a running job knows about its links, and the topology does not.

    Attributes:
        rates: [links] float64, the bytes a second that `fabric.links` deliver now. None means the
            topology's rates.
        direct: whether spreading is switched off.
        avoided: [links] bool, the links to leave empty whatever their rates, or None.
    """

    rates: np.ndarray | None = None
    direct: bool = False
    avoided: np.ndarray | None = None

    def current_rates(self, fabric: Fabric) -> np.ndarray:
        """Return [links] float64: the measured rates if there are any, or else the topology's."""
        return fabric.rates if self.rates is None else self.rates

    def planning_rates(self, fabric: Fabric) -> np.ndarray:
        """Return [links] float64: the current rates, but next to nothing on avoided links."""
        rates = self.current_rates(fabric)
        if self.avoided is None:
            return rates
        return np.where(self.avoided, _AVOIDED_RATE_FACTOR, 1) * rates


NOMINAL_LINKS = LinkConditions()


class RouteDecision(NamedTuple):
    """How one all-to-all of plain bytes is to travel.

    Attributes:
        schedule: the relayed schedule, or None for one direct round.
        direct: the plan of the same traffic with no spreading.
        seconds: the predicted time of the all-to-all.
        setup_seconds: the part of `seconds` that goes into gathering, planning and scheduling.
            A combine or a backward pass reuses the schedule, and does not spend it again.
    """

    schedule: Schedule | None
    direct: Plan
    seconds: float
    setup_seconds: float = 0.0

    @property
    def relays(self) -> bool:
        """Whether the all-to-all follows a schedule, and is not one direct round."""
        return self.schedule is not None


class Scheduler:
    """Decides how each of a group's all-to-alls of plain bytes travels.

    No call is collective. A scheduler remembers its last step, so all ranks reach the same
    decisions only if they make the same sequence of calls.

    Args:
        topology: the whole job's topology.
        ranks: the group's global ranks, or None for all.
        config: the settings.
        costs: the overheads that the cost model assumes.
        rank: schedules keep only the hops that concern this rank of the group. ALL_RANKS keeps all.

    Raises:
        NimbleError: as `Planner` does.
    """

    def __init__(
        self,
        topology: Topology,
        ranks: Sequence[int] | None,
        config: Config,
        costs: Costs,
        rank: int = ALL_RANKS,
    ) -> None:
        self.rank = rank
        self.config = config
        self.costs = costs
        self.planner = Planner(topology, ranks, config)
        self.fabric = self.planner.fabric
        # Settings that fix the routes or the rounds overrule the cost model.
        self._is_forced = config.routes != "planned" or config.rounds > 0
        # The arena's bytes over the largest chunk's, in the last schedule.
        self._arena_per_chunk_byte = 1e-9

    def schedule_bytes(self, units: np.ndarray, unit_bytes: int) -> Schedule | None:
        """Return the schedule of `decide_bytes` on healthy links, or None for one direct round."""
        return self.decide_bytes(units, unit_bytes).schedule

    def decide_bytes(
        self,
        units: np.ndarray,
        unit_bytes: int,
        conditions: LinkConditions = NOMINAL_LINKS,
        rounds: int = 0,
    ) -> RouteDecision:
        """Choose between one direct round and a relayed schedule.

        Args:
            units: [sources, destinations] integers, the rows of each flow.
            unit_bytes: the bytes of a row.
            conditions: the links' present state.
            rounds: the number of rounds for a relayed schedule, or 0 to let the cost model choose.
                `Config.rounds` takes precedence.

        Returns:
            The decision, with its predicted time.
        """
        direct = self.planner.direct(units * unit_bytes, rates=conditions.rates)
        one_round = RouteDecision(None, direct, direct.seconds + self.costs.round_seconds)
        # Do not plan if that takes longer than even halving the transfer would save.
        too_short = direct.seconds < 2 * self._planning_seconds(direct) and not self._is_forced
        if self.config.routes in ("direct", "one_hop") or conditions.direct or too_short:
            return one_round
        plan = improve_plan(self.planner, direct, conditions)
        if plan.direct:
            return one_round
        rounds = self.config.rounds or rounds
        relayed = self.schedule_in_rounds(plan, direct, units, unit_bytes, rounds)
        if relayed and (self._is_forced or relayed.seconds < one_round.seconds):
            return relayed
        return one_round

    def schedule_in_rounds(
        self, plan: Plan, direct: Plan, units: np.ndarray, unit_bytes: int, rounds: int
    ) -> RouteDecision | None:
        """Schedule a plan within the memory budget, and predict its time.

        Args:
            plan: the split to carry out.
            direct: the plan of the same traffic with no spreading.
            units: [sources, destinations] integers, the rows of each flow.
            unit_bytes: the bytes of a row.
            rounds: the number of rounds, which is raised if the buffers need that. With 0, the
                cost model chooses.

        Returns:
            The decision to relay, or None if even the smallest chunks exceed `relay_memory`.
        """
        costs = self.costs
        budget = buffer_budget(self.config, stock_buffer_rows(units) * unit_bytes)
        schedule = self._fit_to_budget(plan, units, unit_bytes, budget, rounds)
        if schedule.buffer_rows * unit_bytes > self.config.relay_memory:
            return None
        transfer = schedule.pipeline.seconds + schedule.copy_seconds(unit_bytes, costs)
        planning = self._planning_seconds(direct)
        # The pipeline's time includes scheduling, which is the part that grows with the flows.
        per_round = costs.round_overhead(plan.demand.size) - costs.round_overhead(0)
        scheduling = schedule.rounds * per_round
        return RouteDecision(schedule, direct, transfer + planning, planning + scheduling)

    def _planning_seconds(self, plan: Plan) -> float:
        """Predict the time to gather the counts and run the planner."""
        return self.costs.gather_seconds + self.costs.plan_seconds(plan.demand.size)

    def _fit_to_budget(
        self, plan: Plan, units: np.ndarray, unit_bytes: int, budget: int, rounds: int
    ) -> Schedule:
        """Return the quickest schedule whose arena fits, or else the one with the most rounds."""
        # The arena grows with the chunks. The last step's ratio usually makes the first try fit.
        volume = max(float(plan.demand.sum()), 1.0)
        min_chunk = 1 / MAX_ROUNDS
        max_chunk = min(max(0.95 * budget / (self._arena_per_chunk_byte * volume), min_chunk), 1.0)
        while True:
            pipeline = choose_pipeline(plan, self.costs, rounds, max_chunk)
            schedule = build_byte_schedule(plan, pipeline, units, self.rank)
            needed = schedule.buffer_rows * unit_bytes
            self._arena_per_chunk_byte = max(needed, 1) / (pipeline.largest_chunk * volume)
            if needed <= budget or max_chunk <= min_chunk:
                return schedule
            max_chunk = min(max_chunk, pipeline.largest_chunk) * 0.97 * budget / needed
            max_chunk = max(max_chunk, min_chunk)


def window_size(config: Config) -> int:
    """Return the bytes of `relay_memory` that are set aside for a window, or 0 for no window."""
    wanted = config.nvlink == "window" or (config.nvlink == "auto" and AUTO_TAKES_WINDOWS)
    return min(_MAX_WINDOW_BYTES, (config.relay_memory + 1) // 2) if wanted else 0


def buffer_budget(config: Config, stock_bytes: float) -> int:
    """Return the bytes that an arena should stay within.

    Args:
        config: gives `relay_memory`, of which a window takes its part first.
        stock_bytes: the stock path's send and receive buffers. The arena stays well under half.
    """
    available = max(config.relay_memory - window_size(config), 1)
    return min(available, max(_NEGLIGIBLE_BUFFER_BYTES, int(0.4 * stock_bytes)))


def improve_plan(planner: Planner, direct: Plan, conditions: LinkConditions) -> Plan:
    """Call `Planner.improve` so that avoided links stay empty. The result has the true rates."""
    if conditions.avoided is None:
        return planner.improve(direct)
    plan = planner.improve(replace(direct, live_rates=conditions.planning_rates(planner.fabric)))
    return replace(plan, live_rates=direct.live_rates, bound=0.0)


@cache
def warm_up() -> None:
    """Compile all that plans an all-to-all of plain bytes, or load it from numba's cache."""
    topology = Topology.load("paper")
    config = Config(
        mode="exact",
        fp8=False,
        spare_experts=0,
        routes="planned",
        rounds=3,
        min_bytes=0,
        measure=False,
    )
    units = np.zeros((topology.ranks,) * 2, np.int64)
    units[0, -1] = 8
    with showing_progress("the planner"):
        schedule = Scheduler(topology, None, config, Costs(1.0, 1.0, 1.0)).schedule_bytes(units, 1)
        assert schedule is not None
        build_layout(schedule, 0)
        Planner(topology, config=replace(config, routes="direct")).plan(units)
