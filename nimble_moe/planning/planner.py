"""From a step's traffic to the share of each flow on each path."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.planning.fabric import Fabric, Path
from nimble_moe.planning.routes import Routes, build_routes
from nimble_moe.planning.solver import balance, link_loads
from nimble_moe.topology import Topology


@dataclass(frozen=True, eq=False)
class Plan:
    """A split of one step's traffic over paths."""

    fabric: Fabric
    routes: Routes
    demand: np.ndarray  # [sources, targets] bytes, as float64
    shares: np.ndarray  # [routes]
    direct: bool  # all traffic is on its flow's first route

    @cached_property
    def loads(self) -> np.ndarray:
        """Bytes on each of `fabric.links`."""
        return link_loads(self.routes, self.shares, self.demand.ravel(), len(self.fabric.links))

    @cached_property
    def seconds(self) -> float:
        """The time that the busiest link needs."""
        return float((self.loads / self.fabric.rates).max(initial=0))

    def flows(self) -> list[tuple[Path, int]]:
        """(path, bytes) pairs, which add up to the traffic. What a rank keeps is left out.

        The path of traffic for a whole node ends on the GPU that fans it out.
        """
        found = []
        first_route = self.routes.first_route
        for flow, amount in enumerate(self.demand.ravel()):
            routes = range(first_route[flow], first_route[flow + 1])
            if amount and routes:
                ends = np.cumsum(self.shares[routes])
                parts = np.diff(np.rint(ends / ends[-1] * amount), prepend=0)
                paths = map(self.routes.path_of, routes)
                found += [(path, int(part)) for path, part in zip(paths, parts, strict=True)]
        return [(path, part) for path, part in found if part and len(path) > 1]


class Planner:
    """Plans for one group: `ranks` are its global ranks, and all else counts within the group.

    A planner remembers its last split, so ranks that are to agree must plan the same sequence.
    """

    def __init__(
        self, topology: Topology, ranks: Sequence[int] | None = None, config: Config | None = None
    ) -> None:
        self.fabric = Fabric(topology, ranks)
        self.config = config or default_config()
        self._routes: dict[bool, Routes] = {}
        self._fixed: dict[tuple[bool, str], np.ndarray] = {}
        self._last: dict[bool, np.ndarray] = {}

    def plan(self, traffic: ArrayLike, node_traffic: ArrayLike | None = None) -> Plan:
        """The split of `traffic[s, d]` bytes that least loads the busiest link.

        For tokens that are sent once per node, `node_traffic[s, n]` gives the bytes of the
        distinct tokens that s has for the group's n-th node.
        """
        direct = self.direct(traffic, node_traffic)
        fabric, routes, demand = self.fabric, direct.routes, direct.demand
        per_node = node_traffic is not None

        def split(shares: np.ndarray) -> Plan:
            diverted = routes.flow_of[shares != direct.shares]
            return Plan(fabric, routes, demand, shares, not demand.ravel()[diverted].any())

        if self.config.routes != "planned":
            return split(self._policy(per_node, self.config.routes))
        if direct.loads.max(initial=0) <= self.config.min_bytes:
            return direct
        best = split(balance(routes, direct.shares, demand.ravel(), fabric.rates))
        # Simpler routes fill their pipeline sooner, and unchanged ones do not flap.
        simpler = [] if per_node else [self._policy(per_node, "source_rail")]
        preferred = map(split, [*simpler, self._last.get(per_node, direct.shares)])
        good_enough = best.seconds * (1 + self.config.hysteresis)
        candidates = chain([direct], preferred, [best])
        chosen = next(plan for plan in candidates if plan.seconds <= good_enough)
        self._last[per_node] = chosen.shares
        return chosen

    def direct(self, traffic: ArrayLike, node_traffic: ArrayLike | None = None) -> Plan:
        """The same traffic with no spreading: each pair, or each source's own rail, on its own."""
        size, per_node = self.fabric.size, node_traffic is not None
        demand = _bytes(traffic, "traffic", (size, size))
        if node_traffic is not None:
            shape = (size, len(self.fabric.members))
            demand = np.hstack([demand, _bytes(node_traffic, "node_traffic", shape)])
        if per_node not in self._routes:
            self._routes[per_node] = build_routes(self.fabric, per_node)
        shares = self._policy(per_node, "direct")
        return Plan(self.fabric, self._routes[per_node], demand, shares, direct=True)

    def _policy(self, per_node: bool, policy: str) -> np.ndarray:
        """The shares of a policy that puts each flow wholly on one route."""
        if (per_node, policy) not in self._fixed:
            routes = self._routes[per_node]
            first, end = routes.first_route[:-1], routes.first_route[1:]
            chosen = first[first < end]
            if policy != "direct":
                options = map(range, chosen, end[first < end])
                chosen = np.array([self._on_rail(routes, among, policy) for among in options])
            shares = np.zeros(len(routes.path))
            shares[chosen] = 1
            self._fixed[per_node, policy] = shares
        return self._fixed[per_node, policy]

    def _on_rail(self, routes: Routes, options: range, policy: str) -> int:
        """The first option that crosses the network on the source's or the destination's rail."""
        ends = routes.path_of(options[0])
        if self.fabric.node_of[ends[0]] != self.fabric.node_of[ends[-1]]:
            owner = ends[0] if policy == "source_rail" else ends[-1]
            for route in options:
                crossing = routes.path_of(route)[routes.before[route] :][:2]
                if all(self.fabric.same_rail(owner, rank) for rank in crossing):
                    return route
        return options[0]


def _bytes(matrix: ArrayLike, name: str, shape: tuple[int, int]) -> np.ndarray:
    matrix = np.asarray(matrix)
    if matrix.shape != shape:
        raise NimbleError(
            f"{name} has shape {matrix.shape}, but a group of {shape[0]} ranks needs {shape}. "
            "For part of a topology, pass its ranks to Planner."
        )
    if matrix.dtype.kind not in "iu" or matrix.min() < 0:
        raise NimbleError(f"{name} must hold byte counts: integers, none of them negative.")
    return matrix.astype(np.float64, order="C")
