"""A group's routes, in a form that compiled code reads on each step and that stays small.

A *flow* is all that one source has for one target. With W ranks, targets 0..W-1 are ranks. When
tokens are sent once per node, target W+n is node n: its traffic enters on any GPU of that node,
which fans each token out to the GPUs that want it. The demand of a step is [source, target].

A *bundle* is the flows that are split alike over the ways to their node. It is one flow, or all
that a source has for another node: always for tokens sent once, and in large groups for plain bytes
too. A plan is shares [bundle, way]. The links that those load are worked out when they are needed.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner

STAGES = 4  # a hop before the main one, the main one, and two after it
SOURCE, NODE, FIRST_MEMBER, END_MEMBER, FIRST_WAY, END_WAY = range(6)
_FINE_RANKS, _FINE_RANKS_WITHOUT_NVLINK = 32, 128


class Routes(NamedTuple):
    bundles: np.ndarray  # [bundles, 6]. Those of tokens sent once have no direct way: theirs is 1.
    bundle_of: np.ndarray  # [sources, targets], or -1
    members: np.ndarray  # [ranks], in the order of their nodes
    nic_of: np.ndarray  # [ranks]
    ways: np.ndarray  # Ways.ranks
    crossed: np.ndarray  # Fabric.crossed


class Uses(NamedTuple):
    """Room to list what one way of one bundle puts on links. A link may be listed twice."""

    link: np.ndarray
    amount: np.ndarray
    stage: np.ndarray  # the round, counted from the one before the main hop's


def sends_per_node(fabric: Fabric) -> bool:
    """Whether sending once per node differs from sending once per GPU."""
    return 1 < len(fabric.members) < fabric.size


def needs_fine_routes(fabric: Fabric) -> bool:
    """Whether to split each flow on its own. Bundles lose nothing while NICs are the limit."""
    slow_inside = fabric.topology.usual_node.pcie_rate > 0
    return fabric.size <= (_FINE_RANKS_WITHOUT_NVLINK if slow_inside else _FINE_RANKS)


def build_routes(fabric: Fabric, per_node: bool, fine: bool = True) -> Routes:
    size, node_of, counts = fabric.size, fabric.node_of, fabric.ways.counts
    members, sizes = np.concatenate(fabric.members), np.bincount(node_of)
    place, first = members.argsort(), sizes.cumsum() - sizes
    bundled = (node_of[:, None] != np.arange(len(sizes))) & (sizes > 1) & (per_node or not fine)

    source, target = np.nonzero(~bundled[:, node_of] & ~np.eye(size, dtype=bool))
    node, at = node_of[target], place[target]
    single = np.column_stack([source, node, at, at + 1, 0 * at, counts[source, node]])
    bundle_of = np.full((size, size + len(sizes) * per_node), -1, np.int32)
    bundle_of[source, target] = np.arange(len(single))

    source, node = np.nonzero(bundled)
    at, skip = first[node], np.full(len(node), int(per_node))
    whole = np.column_stack([source, node, at, at + sizes[node], skip, counts[source, node]])
    numbers = np.full(bundled.shape, -1, np.int32)
    numbers[source, node] = len(single) + np.arange(len(whole))
    if per_node:
        bundle_of[:, size:] = numbers
    else:
        np.maximum(bundle_of, numbers[:, node_of], out=bundle_of)
    tables = (np.concatenate([single, whole]), bundle_of, members, fabric.nic_of)
    return Routes._make(
        [*(each.astype(np.int32) for each in tables), fabric.ways.ranks, fabric.crossed]
    )


@inner
def stops(routes: Routes, bundle: int, way: int, destination: int) -> tuple[int, int, int]:
    """The way's three ranks for one destination, or for the whole node if that is -1."""
    source, node = routes.bundles[bundle, SOURCE], routes.bundles[bundle, NODE]
    ranks = routes.ways[source, node, way]
    leave, via, enter = int(ranks[0]), int(ranks[1]), int(ranks[2])
    if leave == destination:  # no relay for itself
        return int(source), int(source), int(source)
    if destination >= 0 and via != enter and routes.nic_of[enter] == routes.nic_of[destination]:
        return leave, via, destination
    return leave, via, enter


@compiled
def make_uses(routes: Routes) -> Uses:
    most = (3 + 2 * len(routes.members)) * routes.crossed.shape[2]
    return Uses(np.empty(most, np.int32), np.empty(most), np.empty(most, np.int8))


@inner
def _hop(crossed: np.ndarray, uses: Uses, n: int, a: int, b: int, amount: float, stage: int) -> int:
    for k in range(crossed.shape[2]):
        if crossed[a, b, k] < 0:
            break
        uses.link[n], uses.amount[n], uses.stage[n] = crossed[a, b, k], amount, stage
        n += 1
    return n


@inner
def list_uses(routes: Routes, demand: np.ndarray, bundle: int, way: int, uses: Uses) -> int:
    """Fill `uses` as if the whole bundle took this way. Returns their number."""
    row, crossed = routes.bundles[bundle], routes.crossed
    source, sent_once = row[SOURCE], row[FIRST_WAY] > 0
    alone = row[END_MEMBER] - row[FIRST_MEMBER] == 1
    leave, via, enter = stops(
        routes, bundle, way, routes.members[row[FIRST_MEMBER]] if alone else -1
    )
    arrival = 1 + (via != leave)
    n, leaving, entering = 0, 0.0, 0.0
    for member in range(row[FIRST_MEMBER], row[END_MEMBER]):
        destination = routes.members[member]
        amount = demand[source, destination]
        if amount == 0:
            continue
        leaving += amount
        if via == enter or (not sent_once and routes.nic_of[enter] == routes.nic_of[destination]):
            n = _hop(crossed, uses, n, via, destination, amount, arrival)
        else:
            n = _hop(crossed, uses, n, enter, destination, amount, arrival + 1)
            entering += amount
    if sent_once:
        leaving = entering = demand[source, len(routes.members) + row[NODE]]
    if leaving > 0:
        n = _hop(crossed, uses, n, source, leave, leaving, 0)
        n = _hop(crossed, uses, n, leave, via, leaving, 1)
    if entering > 0:
        n = _hop(crossed, uses, n, via, enter, entering, arrival)
    return n


@compiled
def link_loads(routes: Routes, shares: np.ndarray, demand: np.ndarray, links: int) -> np.ndarray:
    """Bytes on each link when each way has its share of its bundle."""
    loads, uses = np.zeros(links), make_uses(routes)
    add_loads(routes, shares, demand, uses, loads)
    return loads


@inner
def add_loads(
    routes: Routes, shares: np.ndarray, demand: np.ndarray, uses: Uses, loads: np.ndarray
) -> None:
    for bundle in range(len(shares)):
        for way in range(routes.bundles[bundle, END_WAY]):
            share = shares[bundle, way]
            if share > 0:
                for use in range(list_uses(routes, demand, bundle, way, uses)):
                    loads[uses.link[use]] += share * uses.amount[use]
            if share == 1:
                break
