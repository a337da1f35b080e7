"""The public planner: from one step's traffic to the share of each flow on each path.

`Planner` checks the input, applies a fixed policy or calls the solver, and returns a `Plan`. It
needs no torch and no process group.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from nimble_moe.config import SPREADING_ROUTES, Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.planning.bundles import (
    BundleTable,
    allocate_link_usage,
    build_bundles,
    get_waypoints,
    has_relay,
    link_loads,
    list_link_usage,
    path_range,
    should_split_each_flow,
)
from nimble_moe.planning.cuts import Cuts, find_cuts, tightest_cut_seconds
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.solver import DIRECT_SPLIT, solve
from nimble_moe.topology import Link, Topology

Path = tuple[int, ...]  # the ranks that traffic passes, from its source on


@dataclass(frozen=True, eq=False)
class Plan:
    """A split of one step's traffic over paths. Ranks are numbered within the group.

    Attributes:
        fabric: the group's links.
        routes: the bundles of flows and their paths, by which `shares` is indexed.
        demand: [sources, targets] float64 bytes. The targets are the ranks, followed by the nodes
            if tokens are sent once per node.
        shares: [bundles, paths] float64, each path's share of its bundle.
        direct: whether nothing is spread, so that all traffic takes its first path.
        live_rates: [links] float64, the rates that the caller gave, or None for the topology's.
        bound: seconds that no split can beat, or 0 if the solver did not run.
    """

    fabric: Fabric
    routes: BundleTable
    demand: np.ndarray
    shares: np.ndarray
    direct: bool
    live_rates: np.ndarray | None = None
    bound: float = 0.0

    @property
    def rates(self) -> np.ndarray:
        """[links] float64: the bytes a second that the plan assumes for each of `fabric.links`."""
        return self.fabric.rates if self.live_rates is None else self.live_rates

    @cached_property
    def loads(self) -> np.ndarray:
        """[links] float64: the bytes on each of `fabric.links`."""
        return link_loads(self.routes, self.shares, self.demand, len(self.fabric.links))

    @cached_property
    def seconds(self) -> float:
        """The time that the busiest link needs."""
        return float((self.loads / self.rates).max(initial=0))

    @property
    def busiest_link(self) -> Link | None:
        """The link that needs the longest, or None if no link carries anything."""
        return self.fabric.links[np.argmax(self.loads / self.rates)] if self.seconds else None

    def flows(self) -> list[tuple[Path, int]]:
        """List the bytes on each path.

        The path of traffic for a whole node ends on the GPU that copies it to its local peers. On
        pure rails, a path includes the GPU through which NCCL moves a send to another rail.

        Returns:
            (path, bytes) pairs, where a path is a tuple of ranks. They add up to the traffic,
            except for what a rank sends to itself.
        """
        flows = Counter[Path]()
        has_traffic = (self.routes.bundle_of >= 0) & (self.demand > 0)
        for source, target in np.argwhere(has_traffic).tolist():
            bundle = self.routes.bundle_of[source, target]
            ends = self.shares[bundle].cumsum()
            amounts = np.diff(np.rint(ends / ends[-1] * self.demand[source, target]), prepend=0)
            for path in np.flatnonzero(amounts).tolist():
                flows[self._ranks_on_path(source, target, path)] += int(amounts[path])
        return list(flows.items())

    def _ranks_on_path(self, source: int, target: int, path: int) -> Path:
        bundle = self.routes.bundle_of[source, target]
        destination = target if target < self.fabric.size else -1
        # The compiled function can be called only from compiled code.
        waypoints = get_waypoints.py_func(self.routes, bundle, path, destination)  # type: ignore[attr-defined]
        ranks = [source, *map(int, waypoints)]
        if destination >= 0:
            ranks.append(destination)
        return self._insert_proxies(tuple(dict.fromkeys(ranks)))

    def _insert_proxies(self, path: Path) -> Path:
        """On pure rails, add the GPU whose NIC carries each hop between nodes."""
        fabric = self.fabric
        if fabric.topology.network.kind != "rail":
            return path
        ranks = [path[0]]
        for sender, receiver in pairwise(path):
            if fabric.node_of[sender] != fabric.node_of[receiver]:
                ranks.append(fabric.proxy(sender, receiver))
            ranks.append(receiver)
        return tuple(dict.fromkeys(ranks))


class _SimpleSplits:
    """The bundles for one kind of traffic, and the splits of them that need no solver.

    Attributes:
        direct: the shares that put all traffic on its first path.
        fixed: the shares of the configured fixed policy, or else of the source's rail.
        previous: the shares of the last step that was solved.
    """

    def __init__(self, fabric: Fabric, per_node: bool, policy: str) -> None:
        split_each_flow = should_split_each_flow(fabric) or policy == "destination_rail"
        self.table = build_bundles(fabric, per_node, split_each_flow)
        self.direct = self._policy_shares(fabric, "direct")
        self.fixed = self._policy_shares(
            fabric, "source_rail" if policy in SPREADING_ROUTES else policy
        )
        self.previous = self.direct

    def _policy_shares(self, fabric: Fabric, policy: str) -> np.ndarray:
        """Put each bundle on the first rail pair of the policy's rail, or else its first path."""
        source, node, first_member, _, first_path, end_path = self.table.bundles.T
        chosen = first_path
        if policy not in ("direct", "one_hop"):
            rail_owner = source if policy == "source_rail" else self.table.members[first_member]
            waypoints = self.table.waypoints[source, node]
            egress, transit, ingress = waypoints.transpose(2, 0, 1)
            fits = (fabric.rail_of[waypoints] == fabric.rail_of[rail_owner][:, None, None]).all(2)
            fits &= (egress == transit) & (transit != ingress)  # a rail pair, with no detour
            fits &= np.arange(waypoints.shape[1]) < end_path[:, None]
            chosen = np.where(fits.any(1) & (first_path == 0), fits.argmax(1), first_path)
        shares = np.zeros((len(source), self.table.waypoints.shape[2]))
        shares[np.arange(len(source)), chosen] = 1
        return shares


class Planner:
    """Splits one group's traffic over paths, so that the busiest link finishes early.

    No call is collective. A planner remembers its last split, so ranks that must agree on a plan
    must plan the same sequence of steps.

    Args:
        topology: the whole job's topology.
        ranks: the group's global ranks, or None for all. Every other rank number, in traffic
            matrices and in plans, counts within the group.
        config: gives `routes`, `min_bytes` and `hysteresis`. None means `Config()`.

    Attributes:
        fabric: the group's links.

    Raises:
        NimbleError: if the group is too large, its ranks repeat or lie outside the topology, or
            two of them cannot reach each other.
    """

    def __init__(
        self, topology: Topology, ranks: Sequence[int] | None = None, config: Config | None = None
    ) -> None:
        self.fabric, self._cuts = _fabric_and_cuts(
            topology, None if ranks is None else tuple(ranks)
        )
        self.config = config or default_config()
        self._splits: dict[bool, _SimpleSplits] = {}  # by whether tokens are sent once per node
        self.direct(np.zeros((self.fabric.size,) * 2, np.int64))  # so that no step builds tables

    def plan(
        self,
        traffic: ArrayLike,
        node_traffic: ArrayLike | None = None,
        rates: np.ndarray | None = None,
    ) -> Plan:
        """Find the split that minimises the busiest link's time, or apply the fixed policy.

        Args:
            traffic: [ranks, ranks] integers, the bytes from each source to each destination.
            node_traffic: [ranks, nodes] integers, for tokens that are sent once per node: the
                bytes of the distinct tokens that each source has for each of the group's nodes.
            rates: [links], the bytes a second that `fabric.links` deliver now. None means the
                topology's rates.

        Returns:
            The plan.

        Raises:
            NimbleError: if an argument has the wrong shape, a byte count is negative or not an
                integer, or a rate is not positive.
        """
        return self.improve(self.direct(traffic, node_traffic, rates))

    def improve(self, plain: Plan) -> Plan:
        """Do the same as `plan`, for a caller that has already looked at the direct plan.

        Args:
            plain: a plan from this planner's `direct`.

        Returns:
            A plan for the same traffic and rates.
        """
        config, table, demand, live_rates = (
            self.config,
            plain.routes,
            plain.demand,
            plain.live_rates,
        )
        splits = self._splits[demand.shape[1] > self.fabric.size]
        if config.routes not in SPREADING_ROUTES:
            is_direct = not _relays_any_traffic(table, splits.fixed, demand)
            return Plan(self.fabric, table, demand, splits.fixed, is_direct, live_rates)
        simple = splits.direct, splits.fixed, splits.previous
        hysteresis = float(config.hysteresis)
        winner, shares, bound = solve(
            table, self._cuts, simple, demand, plain.rates, config.min_bytes, hysteresis
        )
        splits.previous = shares
        return Plan(self.fabric, table, demand, shares, winner == DIRECT_SPLIT, live_rates, bound)

    def direct(
        self,
        traffic: ArrayLike,
        node_traffic: ArrayLike | None = None,
        rates: np.ndarray | None = None,
    ) -> Plan:
        """Describe the traffic with no spreading, as a baseline.

        Args:
            traffic: as for `plan`. Each flow goes straight to its destination.
            node_traffic: as for `plan`. Each flow takes its source's rail.
            rates: as for `plan`.

        Returns:
            The direct plan. The planner's memory of its last split does not change.

        Raises:
            NimbleError: as `plan` does.
        """
        size, per_node = self.fabric.size, node_traffic is not None
        demand = _as_demand(traffic, "traffic", (size, size))
        if node_traffic is not None:
            to_nodes = _as_demand(node_traffic, "node_traffic", (size, len(self.fabric.members)))
            demand = np.concatenate([demand, to_nodes], axis=1)
        if rates is not None:
            rates = np.array(rates, np.float64)
            if rates.shape != self.fabric.rates.shape or not (rates > 0).all():
                raise NimbleError("rates needs a positive number for each of fabric.links.")
        if per_node not in self._splits:
            self._splits[per_node] = _SimpleSplits(self.fabric, per_node, self.config.routes)
        splits = self._splits[per_node]
        return Plan(self.fabric, splits.table, demand, splits.direct, True, rates)

    def lower_bound(self, plan: Plan) -> float:
        """Find a time that no split of a plan's traffic can beat, without running the solver.

        Args:
            plan: a plan from this planner.

        Returns:
            Seconds, at the plan's rates.
        """
        return tightest_cut_seconds(self._cuts, plan.demand, plan.rates)


@lru_cache(maxsize=4)
def _fabric_and_cuts(topology: Topology, ranks: tuple[int, ...] | None) -> tuple[Fabric, Cuts]:
    """Planners share these, since they never change and take seconds for a thousand ranks."""
    fabric = Fabric(topology, ranks)
    return fabric, find_cuts(fabric)


def _as_demand(matrix: ArrayLike, name: str, shape: tuple[int, int]) -> np.ndarray:
    """Check a matrix of byte counts, and convert it for the compiled code."""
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
def _relays_any_traffic(table: BundleTable, shares: np.ndarray, demand: np.ndarray) -> bool:
    """Check a fixed policy. A rail pair from the source to the destination itself is no relay."""
    usage = allocate_link_usage(table)
    for bundle in range(len(shares)):
        first, end = path_range(table, bundle)
        for path in range(first + 1, end):
            if shares[bundle, path] > 0:
                count = list_link_usage(table, demand, bundle, path, usage)
                if has_relay(usage, count):
                    return True
    return False
