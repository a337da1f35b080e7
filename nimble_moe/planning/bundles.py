"""A group's flows and paths, in a compact form that compiled code reads at each step.

A *flow* is all that one source has for one *target*. With W ranks, targets 0 to W-1 are the ranks.
When tokens are sent once per node, target W+n is node n: such traffic enters on any GPU of the
node, which copies each token to the GPUs that want it. A step's `demand` is [sources, targets]
bytes.

A *bundle* is a set of flows that are split over paths in the same proportions. It is either one
flow, or all that a source has for another node. The second kind serves tokens that are sent once
per node, and plain bytes in large groups. A plan is then an array `shares[bundle, path]`.

A table of the links on every path would be too large, so `list_link_usage` works them out on
demand.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.paths import find_paths

# The columns of `BundleTable.bundles`. A bundle's destinations are all on NODE, and are
# members[FIRST_MEMBER:END_MEMBER]. Its paths are FIRST_PATH to END_PATH - 1. Tokens that are sent
# once per node have no direct path, so their FIRST_PATH is 1.
SOURCE, NODE, FIRST_MEMBER, END_MEMBER, FIRST_PATH, END_PATH = range(6)

# A hop's *stage* is its position on the path. Every path has a *main* hop, which starts at the
# egress rank. At most one hop comes before it, and two after it.
NUM_STAGES = 4
# Compiled code passes int64(...) and not a plain constant or an int32, since numba would compile
# the function that it calls once more for each literal value and each type.
STAGE_BEFORE_MAIN, MAIN_STAGE = int64(0), int64(1)

# Up to these group sizes, each flow of plain bytes is a bundle by itself.
_MAX_UNBUNDLED_RANKS, _MAX_UNBUNDLED_RANKS_ON_PCIE = 32, 128


class BundleTable(NamedTuple):
    """A group's bundles, with all that is needed to find the links on their paths."""

    bundles: np.ndarray  # [bundles, 6] int32, with the columns above
    bundle_of: np.ndarray  # [sources, targets] int32, or -1 where the target has no flow to plan
    members: np.ndarray  # [ranks] int32: the ranks, sorted by node
    nic_of: np.ndarray  # [ranks] int32
    waypoints: np.ndarray  # `PathTable.waypoints`
    crossed: np.ndarray  # `Fabric.crossed`


class LinkUsage(NamedTuple):
    """A scratch list of the bytes that one bundle puts on links if it all takes one path.

    A link may be listed more than once.
    """

    link: np.ndarray  # int32
    amount: np.ndarray  # float64 bytes
    stage: np.ndarray  # int8: the stage of the hop that crosses the link


def sends_per_node(fabric: Fabric) -> bool:
    """Return whether sending once per node differs from sending once per GPU."""
    return 1 < len(fabric.members) < fabric.size


def should_split_each_flow(fabric: Fabric) -> bool:
    """Return whether each flow gets its own split. Bundling loses nothing while NICs limit."""
    pcie_can_limit = fabric.topology.usual_node.pcie_rate > 0
    return fabric.size <= (_MAX_UNBUNDLED_RANKS_ON_PCIE if pcie_can_limit else _MAX_UNBUNDLED_RANKS)


def build_bundles(fabric: Fabric, per_node: bool, split_each_flow: bool = True) -> BundleTable:
    """Group a fabric's flows into bundles.

    Args:
        fabric: the group.
        per_node: whether tokens are sent once per node, so that nodes are targets too.
        split_each_flow: whether each flow of plain bytes is a bundle by itself.
    """
    size, node_of, paths = fabric.size, fabric.node_of, find_paths(fabric)
    members = np.concatenate(fabric.members)
    node_sizes = np.bincount(node_of)
    is_remote = node_of[:, None] != np.arange(len(node_sizes))
    is_bundled = is_remote & (node_sizes > 1) & (per_node or not split_each_flow)
    bundle_of = np.full((size, size + len(node_sizes) * per_node), -1, np.int32)

    # First come the bundles of a single flow.
    source, target = np.nonzero(~is_bundled[:, node_of] & ~np.eye(size, dtype=bool))
    node, first = node_of[target], members.argsort()[target]
    first_path = np.zeros_like(node)
    single = np.column_stack(
        [source, node, first, first + 1, first_path, paths.counts[source, node]]
    )
    bundle_of[source, target] = np.arange(len(single))

    # Then come the bundles of all that a source has for one node.
    source, node = np.nonzero(is_bundled)
    end = node_sizes.cumsum()[node]
    first_path = np.full(len(node), int(per_node))
    by_node = np.column_stack(
        [source, node, end - node_sizes[node], end, first_path, paths.counts[source, node]]
    )
    bundle_of_node = np.full(is_bundled.shape, -1, np.int32)
    bundle_of_node[source, node] = len(single) + np.arange(len(by_node))
    if per_node:
        bundle_of[:, size:] = bundle_of_node
    else:
        np.maximum(bundle_of, bundle_of_node[:, node_of], out=bundle_of)

    return BundleTable(
        bundles=np.concatenate([single, by_node]).astype(np.int32),
        bundle_of=bundle_of,
        members=members.astype(np.int32),
        nic_of=fabric.nic_of.astype(np.int32),
        waypoints=paths.waypoints,
        crossed=fabric.crossed,
    )


@inner
def get_waypoints(
    table: BundleTable, bundle: int, path: int, destination: int
) -> tuple[int, int, int]:
    """Return a path's egress, transit and ingress ranks for one destination (-1: a whole node)."""
    source, node = int64(table.bundles[bundle, SOURCE]), table.bundles[bundle, NODE]
    ranks = table.waypoints[source, node, path]
    egress, transit, ingress = int64(ranks[0]), int64(ranks[1]), int64(ranks[2])
    if egress == destination:  # a rank is no relay for its own traffic
        return source, source, source
    if (
        destination >= 0
        and transit != ingress
        and table.nic_of[ingress] == table.nic_of[destination]
    ):
        return egress, transit, destination  # it shares the ingress rank's NIC, and needs no relay
    return egress, transit, ingress


@compiled
def allocate_link_usage(table: BundleTable) -> LinkUsage:
    """Allocate a LinkUsage that is long enough for any bundle on any path."""
    length = (3 + 2 * len(table.members)) * table.crossed.shape[2]
    return LinkUsage(np.empty(length, np.int32), np.empty(length), np.empty(length, np.int8))


@inner
def _append_hop(
    crossed: np.ndarray,
    usage: LinkUsage,
    count: int,
    sender: int,
    receiver: int,
    amount: float,
    stage: int,
) -> int:
    """Append one hop's links to the `count` entries of `usage`, and return the new count."""
    for k in range(crossed.shape[2]):
        link = crossed[sender, receiver, k]
        if link < 0:
            break
        usage.link[count] = link
        usage.amount[count] = amount
        usage.stage[count] = stage
        count += 1
    return count


@inner
def list_link_usage(
    table: BundleTable, demand: np.ndarray, bundle: int, path: int, usage: LinkUsage
) -> int:
    """Fill `usage` as if the whole bundle took this path. Return the number of entries."""
    row, crossed, nic_of = table.bundles[bundle], table.crossed, table.nic_of
    source = int64(row[SOURCE])
    once_per_node = row[FIRST_PATH] > 0
    is_single = row[END_MEMBER] - row[FIRST_MEMBER] == 1
    only_destination = int64(table.members[row[FIRST_MEMBER]] if is_single else -1)
    egress, transit, ingress = get_waypoints(table, bundle, path, only_destination)
    arrival_stage = MAIN_STAGE + (transit != egress)  # of the hop into the destination's node

    # The last hop differs for each destination.
    count = int64(0)
    egress_bytes = ingress_bytes = 0.0
    for member in range(row[FIRST_MEMBER], row[END_MEMBER]):
        destination = int64(table.members[member])
        amount = demand[source, destination]
        if amount == 0:
            continue
        egress_bytes += amount
        if transit == ingress or (not once_per_node and nic_of[ingress] == nic_of[destination]):
            sender, stage = transit, arrival_stage
        else:
            sender, stage = ingress, arrival_stage + 1
            ingress_bytes += amount
        count = _append_hop(crossed, usage, count, sender, destination, amount, stage)

    # The hops before it are common to all destinations. A hop to the same rank has no links.
    if once_per_node:
        egress_bytes = ingress_bytes = demand[source, len(table.members) + row[NODE]]
    if egress_bytes > 0:
        count = _append_hop(crossed, usage, count, source, egress, egress_bytes, STAGE_BEFORE_MAIN)
        count = _append_hop(crossed, usage, count, egress, transit, egress_bytes, MAIN_STAGE)
    if ingress_bytes > 0:
        count = _append_hop(crossed, usage, count, transit, ingress, ingress_bytes, arrival_stage)
    return count


@inner
def has_relay(usage: LinkUsage, count: int) -> bool:
    """Return whether the first `count` entries of `usage` have any hop besides the main one."""
    found = False
    for i in range(count):
        found |= usage.stage[i] != MAIN_STAGE
    return found


@compiled
def link_loads(
    routes: BundleTable, shares: np.ndarray, demand: np.ndarray, links: int
) -> np.ndarray:
    """Add up the bytes that a split puts on each link.

    Args:
        routes: the group's bundles and their paths, as in `Plan.routes`.
        shares: [bundles, paths] float64, each path's share of its bundle.
        demand: [sources, targets] float64 bytes.
        links: the number of the fabric's links.

    Returns:
        [links] float64 bytes.
    """
    loads = np.zeros(links)
    add_loads(routes, shares, demand, allocate_link_usage(routes), loads)
    return loads


@inner
def add_loads(
    table: BundleTable, shares: np.ndarray, demand: np.ndarray, usage: LinkUsage, loads: np.ndarray
) -> None:
    """Add the bytes that a split puts on each link to `loads`. `usage` is scratch."""
    for bundle in range(len(shares)):
        for path in range(int64(table.bundles[bundle, END_PATH])):
            share = shares[bundle, path]
            if share > 0:
                for i in range(list_link_usage(table, demand, bundle, path, usage)):
                    loads[usage.link[i]] += share * usage.amount[i]
            if share == 1:
                break


@inner
def path_range(table: BundleTable, bundle: int) -> tuple[int, int]:
    """Return a bundle's first path, and the index after its last."""
    return int64(table.bundles[bundle, FIRST_PATH]), int64(table.bundles[bundle, END_PATH])
