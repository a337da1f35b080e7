"""Lists the routes that a group's tokens may take, and ranks them by the cost model.

`TokenPlanner` holds what a group keeps between dispatches. `TokenTraffic` is one dispatch: it
gives the pieces of any route, and the candidates that the route tuner should time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.bundles import sends_per_node
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import showing_progress
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.rails import find_rails, max_relay_share, rail_pair_shares
from nimble_moe.planning.route_names import (
    DESTINATION_RAIL,
    ONE_HOP,
    PLANNER,
    RAILS,
    ROUTES,
    SOURCE_RAIL,
    WINDOWS,
)
from nimble_moe.planning.schedule import ALL_RANKS
from nimble_moe.planning.scheduler import NOMINAL_LINKS, LinkConditions, buffer_budget, improve_plan
from nimble_moe.planning.token_blocks import (
    EXPERTS,
    LOCAL_PEERS,
    OTHER_GPUS,
    OTHER_NODES,
    OUT_OF_RANGE,
    BlockCounts,
    block_count,
    chunk_edges,
)
from nimble_moe.planning.token_costs import PredictedTimes, RouteLoad, RowBytes, WindowLoad
from nimble_moe.planning.token_memory import BufferRows, TokenVolume, buffer_rows, min_chunks
from nimble_moe.planning.token_split import split, split_by_plan
from nimble_moe.topology import Topology

_CHUNKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # the chunk counts that the cost model compares
# The planner's route is a candidate only if the others' busiest link is this much slower.
_MIN_PLANNER_GAIN = 1.05
_HOPS = {ONE_HOP: 1, SOURCE_RAIL: 2, DESTINATION_RAIL: 2, RAILS: 3, PLANNER: 3}
_WINDOW_FILL = 0.9  # the fraction of a window that chunks aim at, since their sizes are estimates
_MAX_WINDOW_ROWS = 1 << 22  # half of what the kernels can address
_NO_SPREADING = 1e9  # a slack that no source exceeds


class Candidate(NamedTuple):
    """One option for a dispatch, which the cost model ranks and the route tuner times.

    Attributes:
        route: one of ROUTES.
        chunks: the number of chunks. For an all-to-all of plain bytes, it is the number of rounds.
    """

    route: str
    chunks: int

    def __str__(self) -> str:
        return f"{self.route} in {self.chunks} {'chunks' if self.chunks > 1 else 'chunk'}"


class RailShares(NamedTuple):
    """The closed form's shares, under one set of link conditions."""

    shares: np.ndarray  # [from node, to node, rail pairs] float64
    max_relay_share: float  # the largest share that passes one GPU


class TokenPlanner:
    """What a group keeps for planning its dispatches. It needs no torch, and no call is collective.

    Args:
        topology: the whole job's topology.
        ranks: the group's global ranks, or None for all.
        config: the settings.
        costs: the overheads that the cost model assumes.
        knows_links: whether the topology's links can be trusted. If not, nothing is spread.

    Attributes:
        planner: the group's planner for one direction.
        fabric: the group's links.
        rails: its nodes and rail pairs.
        blocks: the number of blocks in which each source counts its tokens.
        by_node: whether nodes are targets too, so that a token can be sent once per node.
        targets: the number of targets, which is also the number of each source's lists.
        slack: the argument of that name for `split`.
        conditions: returns the links' present state. A running job replaces this function.
        window_bytes: the size of each rank's window. It is 0 until the group sets up windows.

    Raises:
        NimbleError: as `Planner` does.
    """

    def __init__(
        self,
        topology: Topology,
        ranks: Sequence[int] | None,
        config: Config,
        costs: Costs,
        knows_links: bool = True,
    ) -> None:
        self.config = config
        self.costs = costs
        self._knows_links = knows_links
        self.planner = Planner(topology, ranks, config)
        self.fabric: Fabric = self.planner.fabric
        self.rails = find_rails(self.fabric)
        self.blocks = block_count(self.fabric.size)
        self.by_node = sends_per_node(self.fabric)
        self.targets = self.fabric.size + (len(self.fabric.members) if self.by_node else 0)
        self.slack = float(config.hysteresis) if knows_links else _NO_SPREADING
        self.conditions: Callable[[Fabric], LinkConditions] = lambda fabric: NOMINAL_LINKS
        self.window_bytes = 0
        self._update_rail_shares(NOMINAL_LINKS)

    def why_no_windows(self) -> str:
        """Return the reason why the group cannot take the window route, or "" if it can."""
        if self.config.routes not in ("planned", "rails"):
            return f"routes={self.config.routes!r} fixes another route"
        if self.rails.members.shape[1] == 1:
            return "no two of its ranks share a node"
        return ""

    def routes(self) -> list[str]:
        """Return the routes that the settings and link conditions allow. The planner's is last."""
        if self.conditions(self.fabric).direct:
            return self._collective_routes("direct")
        if self.window_bytes and self.config.nvlink == "window":
            return [WINDOWS]
        routes = self._collective_routes(self.config.routes) + [WINDOWS] * bool(self.window_bytes)
        return sorted(routes, key=PLANNER.__eq__)

    def _collective_routes(self, policy: str) -> list[str]:
        """Return the routes, other than windows, that a value of `Config.routes` allows."""
        if policy == "planned":
            spreading = [RAILS] * self.by_node + [PLANNER]
            return [ONE_HOP, *[SOURCE_RAIL] * self.by_node, *spreading * self._knows_links]
        if policy == "planner" and self._knows_links:
            return [PLANNER]
        once_per_node = self.config.mode == "dedup"
        if policy == "one_hop" or not self.by_node:
            return [ONE_HOP]
        if policy == "direct" or not self._knows_links:
            return [SOURCE_RAIL if once_per_node else ONE_HOP]
        return [{"source_rail": SOURCE_RAIL, "rails": RAILS}.get(policy, DESTINATION_RAIL)]

    def hops(self, route: str) -> int:
        """Return the most rounds that one row can take on a route."""
        if route == WINDOWS:
            return 4 if self.by_node else 2
        may_detour = route == PLANNER and self.fabric.topology.network.kind == "dragonfly"
        return _HOPS[route] + may_detour

    def summary_masks(self, rank: int, experts: int) -> np.ndarray:
        """Say which sets of a rank's summary each of its lists belongs to.

        Args:
            rank: the source.
            experts: the number of experts in the whole group.

        Returns:
            [experts + 1 + targets] int32 bit masks: for each expert's list, for the invalid ids,
            and for each target's list. Bit s stands for set s of token_blocks.py.
        """
        node_of, size = self.fabric.node_of, self.fabric.size
        is_other = np.arange(size) != rank
        is_local_peer = is_other & (node_of == node_of[rank])
        masks = np.zeros(self.targets, np.int32)
        masks[:size] = (is_other << OTHER_GPUS) | (is_local_peer << LOCAL_PEERS)
        masks[np.delete(self.rails.target_of, node_of[rank])] |= 1 << OTHER_NODES
        parts = [1 << EXPERTS] * experts, [1 << OUT_OF_RANGE], masks
        return np.concatenate(parts, dtype=np.int32)

    def lists_needed(self, source: int, rank: int) -> np.ndarray:
        """Say which counts a source must send to a rank, for any route but the planner's.

        Args:
            source: the rank that counted its tokens.
            rank: the rank that is to work out its pieces.

        Returns:
            The targets of the lists that `rank` needs, as sorted integers.
        """
        rails = self.rails
        source_node, rank_node = rails.node_of[source], rails.node_of[rank]
        if source == rank:
            return np.arange(self.targets)
        if source_node != rank_node:  # the rank may be the gateway for its node
            return np.unique([*self.fabric.members[rank_node], rails.target_of[rank_node]])
        needed = [rank]
        if self.by_node:  # it may relay its local peer's rows for other nodes
            needed += list(np.delete(rails.target_of, source_node))
        if self.window_bytes:  # it must know the layout of its local peer's window
            needed += list(self.fabric.members[source_node])
        if self.config.routes == "destination_rail":  # it relays for the GPUs on its rail
            near, far = np.delete(rails.pairs[source_node], source_node, axis=0).reshape(-1, 2).T
            needed += far[near == rank].tolist()
        return np.unique(needed)

    def rail_pair_shares(self) -> RailShares:
        """Return the closed form's shares for the links' present state."""
        now, before = self.conditions(self.fabric), self._share_conditions
        if now.rates is not before.rates or now.avoided is not before.avoided:
            self._update_rail_shares(now)
        return self._rail_shares

    @cached_property
    def round_trip_planner(self) -> Planner:
        """A planner whose plans suit both directions, since combine takes the paths backwards."""
        return Planner(self.fabric.topology.for_round_trips(), self.fabric.ranks, self.config)

    def _update_rail_shares(self, conditions: LinkConditions) -> None:
        shares = rail_pair_shares(self.fabric, self.rails, conditions.planning_rates(self.fabric))
        self._rail_shares = RailShares(shares, max_relay_share(self.rails, shares))
        self._share_conditions = conditions


class TokenTraffic:
    """One dispatch's counts, and what follows from them on each route.

    `plan`, `load`, `predict`, `candidates` and the planner's route need all counts. The rest needs
    only the counts of an ordinary count gather.

    Args:
        planner: the group's token planner.
        counts: the gathered counts.
        volume: the dispatch's size, from `summarize_volume`.
        row_bytes: the sizes of its rows.

    Attributes:
        arena_budget: the rows that the arena should stay within.
    """

    def __init__(
        self,
        planner: TokenPlanner,
        counts: BlockCounts,
        volume: TokenVolume,
        row_bytes: RowBytes,
    ) -> None:
        self.planner = planner
        self.counts = counts
        self.volume = volume
        self.row_bytes = row_bytes
        stock_bytes = 2 * volume.copies * row_bytes.token / planner.fabric.size
        self.arena_budget = buffer_budget(planner.config, stock_bytes) // max(row_bytes)
        self._loads: dict[str, RouteLoad] = {}

    def routes(self) -> list[str]:
        """Return the group's routes. Up to `min_bytes`, only those that spread nothing remain."""
        routes, config = self.planner.routes(), self.planner.config
        max_rows = max(self.volume.max_from_gpu, self.volume.max_to_gpu)
        if len(routes) == 1 or max_rows * self.row_bytes.token > config.min_bytes:
            return routes
        if self.planner.by_node and config.mode == "dedup":
            return [ONE_HOP, SOURCE_RAIL]
        return [ONE_HOP]

    def buffer_rows(self, route: str) -> BufferRows:
        """Estimate the rows that the busiest rank sends and receives on a route."""
        planner = self.planner
        spreads = route in (RAILS, PLANNER, WINDOWS)
        relay_share = planner.rail_pair_shares().max_relay_share if spreads else 1.0
        return buffer_rows(self.volume, route, planner.rails.members.shape, relay_share)

    def min_chunks(self, route: str) -> int:
        """Return the fewest chunks that keep a route's arena, or its window, within budget."""
        budget = float(self.arena_budget)
        if route == WINDOWS:
            budget = _WINDOW_FILL * self.planner.window_bytes / max(self.row_bytes)
            budget = min(budget, _MAX_WINDOW_ROWS)
        ranks = self.planner.fabric.size
        return min_chunks(self.buffer_rows(route), ranks, self.counts.blocks, budget)

    def pieces(self, route: str, chunks: int, rank: int) -> np.ndarray:
        """Split the dispatch into pieces.

        Args:
            route: one of ROUTES.
            chunks: the number of chunks.
            rank: the rank whose pieces are wanted, or ALL_RANKS. Others' pieces may be included.

        Returns:
            [pieces, 8] int64, with the columns of token_split.py.
        """
        planner, counts = self.planner, self.counts
        edges = chunk_edges(planner.fabric.size, counts.blocks, chunks)
        if route == PLANNER:
            with showing_progress("the planner"):  # most jobs never get here, so it compiles late
                return split_by_plan(self.plan.routes, self.plan.shares, counts, edges)
        shares = planner.rail_pair_shares().shares
        return split(planner.rails, counts, edges, ROUTES.index(route), shares, planner.slack, rank)

    @cached_property
    def plan(self) -> Plan:
        """The planner's split. It depends on the last, so all ranks must ask in the same calls."""
        planner = self.planner.round_trip_planner
        return improve_plan(planner, self._direct_plan, self.planner.conditions(planner.fabric))

    @cached_property
    def _direct_plan(self) -> Plan:
        planner = self.planner.round_trip_planner
        size, conditions = planner.fabric.size, self.planner.conditions(planner.fabric)
        traffic = self.counts.totals() * self.row_bytes.token
        node_traffic = traffic[:, size:] if self.planner.by_node else None
        return planner.direct(traffic[:, :size], node_traffic, conditions.rates)

    def load(self, route: str) -> RouteLoad:
        """Return what the dispatch puts on the links and through memory on a route."""
        if route not in self._loads:
            fabric, rails = self.planner.fabric, self.planner.rails
            pieces = self.pieces(route, 1, ALL_RANKS)
            rates = self.planner.conditions(fabric).current_rates(fabric)
            load_class = WindowLoad if route == WINDOWS else RouteLoad
            self._loads[route] = load_class.from_pieces(pieces, self.counts, rails, fabric, rates)
        return self._loads[route]

    def planning_seconds(self, route: str) -> float:
        """Predict the host's time in the solver, which only the planner's route runs."""
        return self.planner.costs.plan_seconds(self.counts.at.size) if route == PLANNER else 0.0

    def predict(self, candidate: Candidate) -> PredictedTimes:
        """Predict a candidate's times, with more chunks than it names if memory needs them."""
        route = candidate.route
        chunks = max(candidate.chunks, self.min_chunks(route))
        times = self.load(route).predict(chunks, self.row_bytes, self.planner.costs)
        if planning := self.planning_seconds(route):
            return PredictedTimes(times.dispatch_seconds + planning, times.combine_seconds)
        return times

    def candidates(self, routes: list[str]) -> list[Candidate]:
        """Choose the routes and chunk counts that are worth timing.

        Args:
            routes: the allowed routes. The planner's must be last, if it is among them.

        Returns:
            The candidates, sorted by their predicted time.
        """
        useful = self._drop_redundant(routes)
        candidates = [each for route in useful for each in self._chunk_options(route)]
        return sorted(candidates, key=lambda each: self.predict(each).total)

    def _drop_redundant(self, routes: list[str]) -> list[str]:
        routes = list(routes)
        # While the sources are even, the closed form keeps all rows on the source's rail.
        if {RAILS, SOURCE_RAIL} <= {*routes} and np.array_equal(
            self.load(RAILS).sent, self.load(SOURCE_RAIL).sent
        ):
            routes.remove(SOURCE_RAIL)
        if PLANNER in routes[1:] and not self._planner_gains_over(routes[:-1]):
            routes.pop()
        return routes

    def _planner_gains_over(self, routes: list[str]) -> bool:
        """Say whether the planner's busiest link is clearly quicker than that of all `routes`."""
        to_beat = min(map(self._busiest_link_seconds, routes)) / _MIN_PLANNER_GAIN
        # Where the closed form is near the bound, the solver need not run, nor be compiled.
        one_way_bound = self.planner.round_trip_planner.lower_bound(self._direct_plan)
        if 2 * one_way_bound >= to_beat * self.row_bytes.token:
            return False
        return self._busiest_link_seconds(PLANNER) < to_beat

    def _busiest_link_seconds(self, route: str) -> float:
        """Return the busiest link's time in the dispatch plus the combine, for rows of one byte."""
        return float(self.load(route).link_seconds.sum(axis=1).max(axis=1).sum())

    def _chunk_options(self, route: str) -> list[Candidate]:
        """Return the model's best number of chunks, and about half and twice as many."""
        if rounds := self.planner.config.rounds:
            return [Candidate(route, max(rounds - self.planner.hops(route) + 1, 1))]
        low, high = self.min_chunks(route), self.counts.blocks // 4
        allowed = [low, *(chunks for chunks in _CHUNKS if low < chunks <= high)]
        best = min(allowed, key=lambda chunks: self.predict(Candidate(route, chunks)).total)
        others = {max(best // 2, low), 2 * best if 2 * best <= high else best} - {best}
        return [Candidate(route, chunks) for chunks in (best, *sorted(others))]
