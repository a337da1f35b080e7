"""The candidate paths from each rank to each node, found once for a group.

A path is stored as three *waypoints* between the source and the destination: the *egress* rank,
where traffic leaves the source's node; a *transit* rank on a third node; and the *ingress* rank,
where it enters the destination's node. An unused waypoint repeats the rank before it.

    kind of path         egress         transit                   ingress
    direct               source         source                    source
    relay inside a node  local peer     local peer                local peer
    rail pair            its near end   its near end              its far end
    dragonfly detour     its near end   a rank of a third group   its far end

A *rail pair* is two GPUs, on different nodes and usually on one rail, whose NICs carry traffic
between those nodes. Paths lead to a node and not to a GPU, which keeps the table small. Only
members of the group are waypoints.
"""

from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nimble_moe.planning.fabric import Fabric

MAX_RAIL_PAIRS = 18  # no GPU's NVLinks can feed more NICs than this
MAX_DETOURS = 16
# For each rank of a node, its NIC: (the index of its host within the node, its rail).
NodeShape = tuple[tuple[int, int], ...]


class PathTable(NamedTuple):
    """All candidate paths. Path 0 is direct. To another node, path 1 is the source's rail pair."""

    waypoints: np.ndarray  # [sources, nodes, paths, 3] int16: egress, transit and ingress
    counts: np.ndarray  # [sources, nodes] int16: how many of the paths are valid


_TABLES: WeakKeyDictionary[Fabric, PathTable] = WeakKeyDictionary()


def find_paths(fabric: Fabric) -> PathTable:
    """Return a group's candidate paths. They are kept for as long as the fabric lives."""
    if fabric not in _TABLES:
        _TABLES[fabric] = _build_path_table(fabric)
    return _TABLES[fabric]


def nodes_by_shape(fabric: Fabric) -> dict[NodeShape, list[int]]:
    """Group the nodes by shape, so that rail pairs are worked out once for each two shapes."""
    nodes: dict[NodeShape, list[int]] = {}
    for node, members in enumerate(fabric.members):
        hosts = np.unique(fabric.host_of[members], return_inverse=True)[1]
        shape = tuple(zip(hosts.tolist(), fabric.rail_of[members].tolist(), strict=True))
        nodes.setdefault(shape, []).append(node)
    return nodes


def match_rail_pairs(near: NodeShape, far: NodeShape) -> list[tuple[int, int]]:
    """Return the rail pairs between two nodes, as positions among each node's ranks.

    Each rank is paired with the rank that has the same NIC on the other node, so the hop stays on
    one rail. Ranks without such a partner, as in a strided group, are paired with other ranks so
    that no NIC idles.
    """
    near_by_nic, far_by_nic = _positions_by_nic(near), _positions_by_nic(far)
    pairs = [(a, far_by_nic[key]) for key, a in near_by_nic.items() if key in far_by_nic]
    near_spare = [a for key, a in near_by_nic.items() if key not in far_by_nic]
    far_spare = [b for key, b in far_by_nic.items() if key not in near_by_nic]
    if near_spare and far_spare:
        for i in range(max(len(near_spare), len(far_spare))):
            pairs.append((near_spare[i % len(near_spare)], far_spare[i % len(far_spare)]))
    else:
        pairs += [(a, b) for a in near_spare for b in range(len(far))]
        pairs += [(a, b) for a in range(len(near)) for b in far_spare]
    return pairs


def _positions_by_nic(shape: NodeShape) -> dict[tuple, int]:
    """Map (NIC, k) to the position of the k-th rank that uses the NIC."""
    users = Counter[tuple]()
    positions = {}
    for position, nic in enumerate(shape):
        positions[nic, users[nic]] = position
        users[nic] += 1
    return positions


def _build_path_table(fabric: Fabric) -> PathTable:
    is_dragonfly = fabric.topology.network.kind == "dragonfly"
    max_pairs = min(max(map(len, fabric.members)) ** 2, MAX_RAIL_PAIRS)
    max_paths = 1 + max_pairs + (MAX_DETOURS if is_dragonfly else 0)
    shape = fabric.size, len(fabric.members)
    paths = PathTable(np.empty((*shape, max_paths, 3), np.int16), np.ones(shape, np.int16))
    paths.waypoints[:] = np.arange(fabric.size)[:, None, None, None]  # all direct, to begin with
    _add_rail_pairs(fabric, paths)
    _add_local_relays(fabric, paths)
    if is_dragonfly:
        _add_detours(fabric, paths)
    return PathTable(paths.waypoints[:, :, : paths.counts.max()].copy(), paths.counts)


def _add_rail_pairs(fabric: Fabric, paths: PathTable) -> None:
    shapes = nodes_by_shape(fabric)
    for near, near_nodes in shapes.items():
        near_ranks = np.array([fabric.members[node] for node in near_nodes])
        for far, far_nodes in shapes.items():
            far_ranks = np.array([fabric.members[node] for node in far_nodes])
            pairs = match_rail_pairs(near, far)
            for source in range(len(near)):
                egress, ingress = np.array(_rail_pairs_for_source(pairs, near, source)).T
                sources, columns = near_ranks[:, source, None], slice(1, 1 + len(egress))
                paths.waypoints[sources, far_nodes, columns, :2] = near_ranks[:, None, egress, None]
                paths.waypoints[sources, far_nodes, columns, 2] = far_ranks[:, ingress]
                paths.counts[sources, far_nodes] = 1 + len(egress)


def _rail_pairs_for_source(
    pairs: list[tuple[int, int]], near: NodeShape, source: int
) -> list[tuple[int, int]]:
    """Put the source's pair first. A source that shares a pair's NIC is itself the near end."""
    own = [a for a, _ in pairs].index(source)
    usable = [(source if near[a] == near[source] else a, b) for a, b in _sample_evenly(pairs, own)]
    return list(dict.fromkeys(usable))


def _add_local_relays(fabric: Fabric, paths: PathTable) -> None:
    """Replace each rank's paths to its own node. Behind an NVSwitch, a relay adds no capacity."""
    topology = fabric.topology
    for node, members in enumerate(fabric.members):
        machine = topology.node(topology.node_of(fabric.ranks[members[0]]))
        relays_help = machine.nvlink_kind in ("mesh", "partial") and len(members) > 2
        for position, source in enumerate(members):
            relays = _sample_evenly(members, position)[1:] if relays_help else []
            paths.waypoints[source, node] = source
            paths.waypoints[source, node, 1 : 1 + len(relays)] = np.array(relays)[:, None]
            paths.counts[source, node] = 1 + len(relays)


def _add_detours(fabric: Fabric, paths: PathTable) -> None:
    """Add paths through third groups of a dragonfly, each a rail pair with a transit rank.

    Detours through different groups share no global link, and each stays on one rail.
    """
    topology = fabric.topology
    group_of = np.array([topology.network.group_of(topology.node_of(r)) for r in fabric.ranks])
    groups, group_of = np.unique(group_of, return_inverse=True)
    num_thirds = len(groups) - 2
    if num_thirds < 1:
        return
    num_rails = fabric.rail_of.max() + 1
    candidates = _transit_candidates(fabric, group_of)
    num_candidates = np.array([len(ranks) for ranks in candidates])
    first_candidate = num_candidates.cumsum() - num_candidates
    transit_ranks = np.concatenate(candidates)

    # These arrays have one entry for each source and each node in another group.
    group_of_node = group_of[[members[0] for members in fabric.members]]
    source, node = np.nonzero(group_of[:, None] != group_of_node)
    low, high = np.sort([group_of[source], group_of_node[node]], axis=0)
    num_pairs = paths.counts[source, node].astype(np.int64) - 1
    rotation = fabric.node_of[source] + node  # so that pairs of nodes prefer different detours
    for detour in range(MAX_DETOURS):
        third = (rotation + detour) % num_thirds
        third += third >= low  # skip the source's group and the destination's
        third += third >= high
        pair = (detour // num_thirds + detour % num_thirds) % num_pairs
        waypoints = paths.waypoints[source, node, 1 + pair]
        pool = third * num_rails + fabric.rail_of[waypoints[:, 0]]
        choice = (rotation + detour // num_thirds) % num_candidates[pool]
        waypoints[:, 1] = transit_ranks[first_candidate[pool] + choice]
        paths.waypoints[source, node, 1 + num_pairs + detour] = waypoints
    paths.counts[source, node] += np.minimum(num_pairs * num_thirds, MAX_DETOURS).astype(np.int16)


def _transit_candidates(fabric: Fabric, group_of: np.ndarray) -> list[np.ndarray]:
    """For each group and rail, list the group's ranks on the rail, or all if none is on it."""
    candidates = []
    for group in range(group_of.max() + 1):
        ranks = np.flatnonzero(group_of == group)
        for rail in range(fabric.rail_of.max() + 1):
            on_rail = ranks[fabric.rail_of[ranks] == rail]
            candidates.append(on_rail if len(on_rail) else ranks)
    return candidates


def _sample_evenly(items: list, first: int) -> list:
    """Take at most MAX_RAIL_PAIRS items, evenly spaced, starting at the index `first`."""
    count = min(len(items), MAX_RAIL_PAIRS)
    return [items[(first + i * len(items) // count) % len(items)] for i in range(count)]
