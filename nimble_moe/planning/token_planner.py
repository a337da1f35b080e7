"""The routes that one group's tokens can take, ranked by the cost model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.config import Config
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.planner import Plan, Planner
from nimble_moe.planning.rails import find_rails, lane_shares, widest_share
from nimble_moe.planning.routes import sends_per_node
from nimble_moe.planning.schedule import EVERYONE
from nimble_moe.planning.scheduler import NOMINAL_LINKS, LinkConditions, buffer_budget, improve
from nimble_moe.planning.token_costs import Prediction, RouteLoad, WindowLoad
from nimble_moe.planning.token_memory import BufferRows, TokenVolume, buffer_rows, fewest_chunks
from nimble_moe.planning.token_split import (
    DESTINATION_RAIL,
    EXPERTS,
    LOCAL_PEERS,
    ONE_HOP,
    OTHER_GPUS,
    OTHER_NODES,
    OUT_OF_RANGE,
    PLANNER,
    RAILS,
    ROUTES,
    SOURCE_RAIL,
    WINDOWS,
    BlockCounts,
    block_count,
    chunk_edges,
    split,
    split_by_plan,
)
from nimble_moe.topology import Topology

_CHUNKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FAR_FROM_THE_BOUND = 1.05  # the closed form's busiest link over the planner's
_HOPS = {ONE_HOP: 1, SOURCE_RAIL: 2, DESTINATION_RAIL: 2, RAILS: 3, PLANNER: 3}
_WINDOW_FILL = 0.9  # that chunks aim at, since their sizes are estimates
_MOST_WINDOW_ROWS = 1 << 22  # half of what the kernels can address
_NO_SPREADING = 1e9  # a slack that no source exceeds


class Candidate(NamedTuple):
    route: str  # one of ROUTES
    chunks: int

    def __str__(self) -> str:
        return f"{self.route} in {self.chunks} chunk{'s' * (self.chunks > 1)}"


class TokenPlanner:
    """What a group keeps for planning its dispatches. It needs no torch and talks to no rank."""

    def __init__(
        self,
        topology: Topology,
        ranks: Sequence[int] | None,
        config: Config,
        costs: Costs,
        knows_links: bool = True,
    ) -> None:
        self.config, self.costs, self._knows_links = config, costs, knows_links
        self.planner = Planner(topology, ranks, config)
        self.fabric: Fabric = self.planner.fabric
        self.rails, self.blocks = find_rails(self.fabric), block_count(self.fabric.size)
        self.by_node = sends_per_node(self.fabric)
        self.targets = self.fabric.size + len(self.fabric.members) * self.by_node
        # Says what a Fabric's links deliver now. A running job replaces it.
        self.conditions: Callable[[Fabric], LinkConditions] = lambda fabric: NOMINAL_LINKS
        self._shares_for = NOMINAL_LINKS, *self._lane_shares(self.fabric.rates)
        self.slack = float(config.hysteresis) if knows_links else _NO_SPREADING  # as in `split`
        self.window_bytes = 0  # of each rank's window, once the group has them

    def why_no_windows(self) -> str:
        """What keeps this group's tokens off the window route, or "" if nothing does."""
        if self.config.routes not in ("planned", "rails"):
            return f"routes={self.config.routes!r} fixes another route"
        return "no two of its ranks share a node" * (self.rails.members.shape[1] == 1)

    def routes(self) -> list[str]:
        """Those that the settings and the operator allow now. The planner's is last."""
        if self.conditions(self.fabric).direct:
            return self._collective_routes("direct")
        if self.window_bytes and self.config.nvlink == "window":
            return [WINDOWS]
        routes = self._collective_routes(self.config.routes) + [WINDOWS] * bool(self.window_bytes)
        return sorted(routes, key=PLANNER.__eq__)

    def _collective_routes(self, policy: str) -> list[str]:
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
        """The most rounds that a row takes on a route."""
        if route == WINDOWS:
            return 4 if self.by_node else 2
        return _HOPS[route] + (
            route == PLANNER and self.fabric.topology.network.kind == "dragonfly"
        )

    def sets_of(self, rank: int, experts: int) -> np.ndarray:
        """[experts + 1 + targets]: for each of a rank's lists, the sets that it is in, as bits."""
        node_of, size = self.fabric.node_of, self.fabric.size
        sets, others = np.zeros(self.targets, np.int32), np.arange(size) != rank
        sets[:size] = others << OTHER_GPUS | (others & (node_of == node_of[rank])) << LOCAL_PEERS
        sets[np.delete(self.rails.target_of, node_of[rank])] |= 1 << OTHER_NODES
        return np.concatenate([[1 << EXPERTS] * experts, [1 << OUT_OF_RANGE], sets], dtype=np.int32)

    def lists_needed(self, source: int, rank: int) -> np.ndarray:
        """The targets whose counts `rank` needs of `source`, on any route but the planner's."""
        rails = self.rails
        home, away = rails.node_of[source], rails.node_of[rank]
        if source == rank:
            return np.arange(self.targets)
        if home != away:
            return np.unique([*self.fabric.members[away], rails.target_of[away]])
        needed = [rank, *np.delete(rails.target_of, home)] if self.by_node else [rank]
        if self.window_bytes:
            needed += list(self.fabric.members[home])
        if self.config.routes == "destination_rail":
            near, far = np.delete(rails.lanes[home], home, axis=0).reshape(-1, 2).T
            needed += far[near == rank].tolist()
        return np.unique(needed)

    def lane_shares(self) -> tuple[np.ndarray, float]:
        """The closed form's shares at the links' present rates, and their `widest_share`."""
        now, then = self.conditions(self.fabric), self._shares_for[0]
        if now.rates is not then.rates or now.avoided is not then.avoided:
            self._shares_for = now, *self._lane_shares(now.rates_to_aim_at(self.fabric))
        return self._shares_for[1:]

    @cached_property
    def round_trip_planner(self) -> Planner:
        """Combine takes a dispatch's paths backwards, so a plan must suit both directions."""
        return Planner(self.fabric.topology.for_round_trips(), self.fabric.ranks, self.config)

    def _lane_shares(self, rates: np.ndarray) -> tuple[np.ndarray, float]:
        shares = lane_shares(self.fabric, self.rails, rates)
        return shares, widest_share(self.rails, shares)


class TokenTraffic:
    """One dispatch. `pieces` for one rank need only its node's counts, and all else needs all."""

    def __init__(
        self,
        planner: TokenPlanner,
        counts: BlockCounts,
        volume: TokenVolume,
        row_bytes: tuple[int, int],
    ) -> None:
        self.planner, self.counts, self.volume = planner, counts, volume
        self.row_bytes = row_bytes  # on the wire, in a dispatch and in a combine
        stock_bytes = 2 * volume.copies * row_bytes[1] / planner.fabric.size
        self.room = buffer_budget(planner.config, stock_bytes) // max(row_bytes)  # arena rows
        self._loads: dict[str, RouteLoad] = {}

    def routes(self) -> list[str]:
        """The TokenPlanner's. Under `min_bytes`, only those that count as direct."""
        routes, config = self.planner.routes(), self.planner.config
        most = max(self.volume.from_gpu, self.volume.to_gpu)
        if len(routes) == 1 or most * self.row_bytes[1] > config.min_bytes:
            return routes
        return [ONE_HOP, *[SOURCE_RAIL] * (self.planner.by_node and config.mode == "dedup")]

    def buffer_rows(self, route: str) -> BufferRows:
        planner = self.planner
        widest = planner.lane_shares()[1] if route in (RAILS, PLANNER, WINDOWS) else 1.0
        return buffer_rows(self.volume, route, planner.rails.members.shape, widest)

    def fewest_chunks(self, route: str) -> int:
        """That keep the buffers within their budget."""
        ranks, blocks, room = self.planner.fabric.size, self.counts.blocks, float(self.room)
        if route == WINDOWS:
            room = _WINDOW_FILL * self.planner.window_bytes / max(self.row_bytes)
            room = min(room, _MOST_WINDOW_ROWS)
        return fewest_chunks(self.buffer_rows(route), ranks, blocks, room)

    def pieces(self, route: str, chunks: int, rank: int) -> np.ndarray:
        planner, counts = self.planner, self.counts
        edges = chunk_edges(planner.fabric.size, counts.blocks, chunks)
        if route == PLANNER:
            return split_by_plan(self.plan.routes, self.plan.shares, counts, edges)
        shares, slack = planner.lane_shares()[0], planner.slack
        return split(planner.rails, counts, edges, ROUTES.index(route), shares, slack, rank)

    @cached_property
    def plan(self) -> Plan:
        """The planner's split. It remembers the last one, so all ranks must ask alike."""
        planner, totals = self.planner.round_trip_planner, self.counts.totals() * self.row_bytes[1]
        size, conditions = planner.fabric.size, self.planner.conditions(planner.fabric)
        of_nodes = totals[:, size:] if self.planner.by_node else None
        return improve(
            planner, planner.direct(totals[:, :size], of_nodes, conditions.rates), conditions
        )

    def load(self, route: str) -> RouteLoad:
        if route not in self._loads:
            fabric, pieces = self.planner.fabric, self.pieces(route, 1, EVERYONE)
            rates = self.planner.conditions(fabric).rates
            rates = fabric.rates if rates is None else rates
            kind = WindowLoad if route == WINDOWS else RouteLoad
            self._loads[route] = kind.of(pieces, self.counts, self.planner.rails, fabric, rates)
        return self._loads[route]

    def predict(self, candidate: Candidate) -> Prediction:
        chunks = max(candidate.chunks, self.fewest_chunks(candidate.route))
        prediction = self.load(candidate.route).predict(chunks, self.row_bytes, self.planner.costs)
        if candidate.route != PLANNER:
            return prediction
        planning = self.planner.costs.plan_seconds(self.counts.at.size)
        return prediction._replace(there=prediction.there + planning)

    def candidates(self, routes: list[str]) -> list[Candidate]:
        """Those of `routes`, with chunk counts, that are worth timing. The likeliest is first."""
        found = [each for route in self._distinct([*routes]) for each in self._chunkings(route)]
        return sorted(found, key=lambda each: self.predict(each).total)

    def _distinct(self, routes: list[str]) -> list[str]:
        if {RAILS, SOURCE_RAIL} <= {*routes} and np.array_equal(
            self.load(RAILS).sent, self.load(SOURCE_RAIL).sent
        ):
            routes.remove(SOURCE_RAIL)  # the closed form stays on it while the sources are even
        if PLANNER in routes[1:]:
            closed = min(self._busiest_link(route) for route in routes[:-1])
            if closed <= _FAR_FROM_THE_BOUND * self._busiest_link(PLANNER):
                routes.pop()
        return routes

    def _busiest_link(self, route: str) -> float:
        return float(self.load(route).busy.sum(axis=1).max(axis=1).sum())

    def _chunkings(self, route: str) -> list[Candidate]:
        """The model's best number of chunks, and about half and twice as many."""
        if rounds := self.planner.config.rounds:
            return [Candidate(route, max(rounds - self.planner.hops(route) + 1, 1))]
        fewest, most = self.fewest_chunks(route), self.counts.blocks // 4
        allowed = [fewest, *(each for each in _CHUNKS if fewest < each <= most)]
        best = min(allowed, key=lambda chunks: self.predict(Candidate(route, chunks)).total)
        others = {max(best // 2, fewest), 2 * best if 2 * best <= most else best} - {best}
        return [Candidate(route, chunks) for chunks in (best, *sorted(others))]
