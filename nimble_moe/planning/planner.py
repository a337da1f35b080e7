"""From a step's traffic to the share of each flow on each path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from nimble_moe.config import SPREADING, Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.planning import routes as tables
from nimble_moe.planning.cuts import Cuts, find_cuts
from nimble_moe.planning.fabric import Fabric, Path
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.routes import Routes, build_routes, link_loads, needs_fine_routes, stops
from nimble_moe.planning.solver import solve
from nimble_moe.topology import Link, Topology


@dataclass(frozen=True, eq=False)
class Plan:
    """A split of one step's traffic over paths."""

    fabric: Fabric
    routes: Routes
    demand: np.ndarray  # [sources, targets] bytes, as float64
    shares: np.ndarray  # [bundles, ways]
    direct: bool  # all traffic is on its first way
    live_rates: np.ndarray | None = None
    bound: float = 0.0  # seconds that no split can beat, if the solver ran

    @property
    def rates(self) -> np.ndarray:
        """Those of `fabric.links` for which it was planned."""
        return self.fabric.rates if self.live_rates is None else self.live_rates

    @cached_property
    def loads(self) -> np.ndarray:
        """Bytes on each of `fabric.links`."""
        return link_loads(self.routes, self.shares, self.demand, len(self.fabric.links))

    @cached_property
    def seconds(self) -> float:
        """The time that the busiest link needs."""
        return float((self.loads / self.rates).max(initial=0))

    @property
    def busiest_link(self) -> Link | None:
        return self.fabric.links[np.argmax(self.loads / self.rates)] if self.seconds else None

    def flows(self) -> list[tuple[Path, int]]:
        """(path, bytes) pairs, which add up to the traffic. What a rank keeps is left out.

        The path of traffic for a whole node ends on the GPU that fans it out. On pure rails, paths
        include the GPU through which NCCL moves a send to another rail.
        """
        found, size = Counter[Path](), self.fabric.size
        for source, target in np.argwhere(
            (self.routes.bundle_of >= 0) & (self.demand > 0)
        ).tolist():
            bundle = self.routes.bundle_of[source, target]
            ends = self.shares[bundle].cumsum()
            parts = np.diff(np.rint(ends / ends[-1] * self.demand[source, target]), prepend=0)
            last = [target] * (target < size)
            for way in np.flatnonzero(parts):
                ranks = stops.py_func(self.routes, bundle, way, *last or [-1])  # type: ignore[attr-defined]
                found[self._wired(tuple(dict.fromkeys((source, *ranks, *last))))] += int(parts[way])
        return list(found.items())

    def _wired(self, path: Path) -> Path:
        fabric, wired = self.fabric, [path[0]]
        if fabric.topology.network.kind != "rail":
            return path
        for a, b in pairwise(path):
            wired += [fabric.proxy(a, b), b] if fabric.node_of[a] != fabric.node_of[b] else [b]
        return tuple(dict.fromkeys(wired))


class _Choices:
    """The routes for one kind of traffic, and the splits of them that need no solving."""

    def __init__(self, fabric: Fabric, per_node: bool, policy: str) -> None:
        fine = needs_fine_routes(fabric) or policy == "destination_rail"
        self.routes = build_routes(fabric, per_node, fine)
        self.direct = self._on_rail(fabric, "direct")
        self.fixed = self._on_rail(fabric, "source_rail" if policy in SPREADING else policy)
        self.simple = (self.direct, self.fixed, self.direct)

    def _on_rail(self, fabric: Fabric, policy: str) -> np.ndarray:
        """Each bundle wholly on the first lane that is on that rail, if there is one."""
        source, node, member, _, first, end = self.routes.bundles.T
        chosen, rail_of = first, fabric.rail_of
        if policy not in ("direct", "one_hop"):
            owner = source if policy == "source_rail" else self.routes.members[member]
            ways = self.routes.ways[source, node]
            fits = (rail_of[ways] == rail_of[owner][:, None, None]).all(2)
            fits &= (ways[:, :, 0] == ways[:, :, 1]) & (ways[:, :, 1] != ways[:, :, 2])  # a lane
            fits &= np.arange(ways.shape[1]) < end[:, None]
            chosen = np.where(fits.any(1) & (first == 0), fits.argmax(1), first)
        shares = np.zeros((len(source), self.routes.ways.shape[2]))
        shares[np.arange(len(source)), chosen] = 1
        return shares


class Planner:
    """Plans for one group: `ranks` are its global ranks, and all else counts within the group.

    A planner remembers its last split, so ranks that are to agree must plan the same sequence.
    """

    def __init__(
        self, topology: Topology, ranks: Sequence[int] | None = None, config: Config | None = None
    ) -> None:
        self.fabric, self._cuts = _surveyed(topology, None if ranks is None else tuple(ranks))
        self.config = config or default_config()
        self._choices: dict[bool, _Choices] = {}
        self.plan(np.zeros((self.fabric.size,) * 2, np.int64))  # so that no step builds or compiles

    def plan(
        self,
        traffic: ArrayLike,
        node_traffic: ArrayLike | None = None,
        rates: np.ndarray | None = None,
    ) -> Plan:
        """The split of `traffic[s, d]` bytes that least loads the busiest link.

        For tokens that are sent once per node, `node_traffic[s, n]` gives the bytes of the
        distinct tokens that s has for the group's n-th node. `rates` are what `fabric.links`
        deliver now, in bytes a second.
        """
        return self.improve(self.direct(traffic, node_traffic, rates))

    def improve(self, plain: Plan) -> Plan:
        """`plan`, for the traffic and the rates of what `direct` returned."""
        fabric, config, demand, rates = self.fabric, self.config, plain.demand, plain.live_rates
        choices, routes = self._choices[demand.shape[1] > fabric.size], plain.routes
        if config.routes not in SPREADING:
            direct = not _diverts(routes, choices.fixed, demand)
            return Plan(fabric, routes, demand, choices.fixed, direct, rates)
        winner, shares, bound = solve(
            routes, self._cuts, choices.simple, demand, plain.rates,
            config.min_bytes, float(config.hysteresis),
        )  # fmt: skip
        choices.simple = (choices.direct, choices.fixed, shares)
        return Plan(fabric, routes, demand, shares, winner == 0, rates, bound)

    def direct(
        self,
        traffic: ArrayLike,
        node_traffic: ArrayLike | None = None,
        rates: np.ndarray | None = None,
    ) -> Plan:
        """The same traffic with no spreading: each pair, or each source's own rail, on its own."""
        size, per_node = self.fabric.size, node_traffic is not None
        demand = _bytes(traffic, "traffic", (size, size))
        if node_traffic is not None:
            shape = (size, len(self.fabric.members))
            demand = np.concatenate([demand, _bytes(node_traffic, "node_traffic", shape)], axis=1)
        if rates is not None:
            rates = np.array(rates, np.float64)
            if rates.shape != self.fabric.rates.shape or not (rates > 0).all():
                raise NimbleError("rates needs a positive number for each of fabric.links.")
        if per_node not in self._choices:
            self._choices[per_node] = _Choices(self.fabric, per_node, self.config.routes)
        choices = self._choices[per_node]
        return Plan(self.fabric, choices.routes, demand, choices.direct, True, rates)


@lru_cache(maxsize=4)
def _surveyed(topology: Topology, ranks: tuple[int, ...] | None) -> tuple[Fabric, Cuts]:
    """These take seconds for a thousand ranks, and planners never change them."""
    fabric = Fabric(topology, ranks)
    return fabric, find_cuts(fabric)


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


@compiled
def _diverts(routes: Routes, shares: np.ndarray, demand: np.ndarray) -> bool:
    """Whether a fixed policy relays anything. A lane between two ranks of one rail does not."""
    uses = tables.make_uses(routes)
    for bundle in range(len(shares)):
        for way in range(routes.bundles[bundle, tables.FIRST_WAY] + 1, shares.shape[1]):
            if shares[bundle, way] > 0:
                for use in range(tables.list_uses(routes, demand, bundle, way, uses)):
                    if uses.stage[use] != 1:
                        return True
    return False
