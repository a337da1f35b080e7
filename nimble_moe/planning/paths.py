"""The ways from each rank towards each node, found once for a group.

A way names three ranks between the source and the destination: where the traffic *leaves* the
source's node, a rank of a third node that it goes *via*, and where it *enters* the destination's.
One that is not needed repeats the rank before it.

    direct               source, source, source
    relay within a node  relay, relay, relay
    lane                 a rank on some rail, the same again, the rank that it faces
    detour               the same, but via a third group of a dragonfly
"""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from nimble_moe.planning.fabric import Fabric

MOST_LANES = 18  # no GPU's NVLinks can feed more NICs than this
MOST_DETOURS = 16
Shape = tuple[tuple[int, int], ...]  # for each member of a node: its host's place there, and rail


class Ways(NamedTuple):
    ranks: np.ndarray  # [sources, nodes, ways, 3]. Direct is first, then the source's own lane.
    counts: np.ndarray  # [sources, nodes]

    def to(self, source: int, node: int) -> list[list[int]]:
        return self.ranks[source, node, : self.counts[source, node]].tolist()


def find_ways(fabric: "Fabric") -> Ways:
    nodes, network = len(fabric.members), fabric.topology.network
    lanes = min(max(map(len, fabric.members)) ** 2, MOST_LANES)
    width = 1 + lanes + MOST_DETOURS * (network.kind == "dragonfly")
    ways = Ways(
        np.empty((fabric.size, nodes, width, 3), np.int16), np.ones((fabric.size, nodes), np.int16)
    )
    ways.ranks[:] = np.arange(fabric.size)[:, None, None, None]
    _add_lanes(fabric, ways)
    _add_relays(fabric, ways)
    if network.kind == "dragonfly":
        _add_detours(fabric, ways)
    return Ways(ways.ranks[:, :, : ways.counts.max()].copy(), ways.counts)


def shape_of(fabric: "Fabric", node: int) -> Shape:
    members = fabric.members[node]
    hosts = np.unique(fabric.host_of[members], return_inverse=True)[1]
    return tuple(zip(hosts.tolist(), fabric.rail_of[members].tolist(), strict=True))


def pair_off(ours: Shape, theirs: Shape) -> list[tuple[int, int]]:
    """The lanes between two nodes, as places among their members.

    Each member faces the one in the same place on the other node, so the hop stays on one rail.
    Members that have none, as in a strided group, are paired off so that no NIC idles.
    """

    def places(shape: Shape) -> dict[tuple, int]:
        seen, found = Counter[tuple](), {}
        for place, nic in enumerate(shape):
            found[nic, seen[nic]] = place
            seen[nic] += 1
        return found

    here, there = places(ours), places(theirs)
    lanes = [(a, there[key]) for key, a in here.items() if key in there]
    left = [a for key, a in here.items() if key not in there]
    right = [b for key, b in there.items() if key not in here]
    if left and right:
        spare = range(max(len(left), len(right)))
        return lanes + [(left[i % len(left)], right[i % len(right)]) for i in spare]
    lanes += [(a, b) for a in left for b in range(len(theirs))]
    return lanes + [(a, b) for a in range(len(ours)) for b in right]


def nodes_by_shape(fabric: "Fabric") -> dict[Shape, list[int]]:
    """Nodes of one shape have the same lanes, so each pair of shapes is worked out once."""
    alike: dict[Shape, list[int]] = {}
    for node in range(len(fabric.members)):
        alike.setdefault(shape_of(fabric, node), []).append(node)
    return alike


def _add_lanes(fabric: "Fabric", ways: Ways) -> None:
    alike = nodes_by_shape(fabric)
    for ours, homes in alike.items():
        here = np.array([fabric.members[node] for node in homes])
        for theirs, aways in alike.items():
            there, lanes = (
                np.array([fabric.members[node] for node in aways]),
                pair_off(ours, theirs),
            )
            for source, nic in enumerate(ours):
                own = [a for a, _ in lanes].index(source)
                # A rank that shares the lane's NIC leaves through it by itself.
                mine = [(source if ours[a] == nic else a, b) for a, b in _from(lanes, own)]
                leave, enter = np.array(list(dict.fromkeys(mine))).T
                at = here[:, source, None], aways
                ways.ranks[(*at, slice(1, 1 + len(leave)), slice(2))] = here[:, None, leave, None]
                ways.ranks[(*at, slice(1, 1 + len(leave)), 2)] = there[:, enter]
                ways.counts[at] = 1 + len(leave)


def _add_relays(fabric: "Fabric", ways: Ways) -> None:
    topology = fabric.topology
    for node, members in enumerate(fabric.members):
        machine = topology.node(topology.node_of(fabric.ranks[members[0]]))
        useful = machine.nvlink_kind in ("mesh", "partial")  # on a switch a relay adds no capacity
        for place, source in enumerate(members):
            relays = _from(members, place)[1:] if useful and len(members) > 2 else []
            ways.ranks[source, node] = source
            ways.ranks[source, node, 1 : 1 + len(relays)] = np.array(relays)[:, None]
            ways.counts[source, node] = 1 + len(relays)


def _add_detours(fabric: "Fabric", ways: Ways) -> None:
    """Detours through different groups share no global link. Each keeps to one rail."""
    topology = fabric.topology
    group_of = np.array([topology.network.group_of(topology.node_of(r)) for r in fabric.ranks])
    groups, group_of = np.unique(group_of, return_inverse=True)
    if (thirds := len(groups) - 2) < 1:
        return
    # For each group and rail, the ranks that can pass traffic on: any, if none is on that rail.
    in_group = [np.flatnonzero(group_of == group) for group in range(len(groups))]
    rails = range(fabric.rail_of.max() + 1)
    on_rail = [ranks[fabric.rail_of[ranks] == rail] for ranks in in_group for rail in rails]
    stops = [each if len(each) else in_group[i // len(rails)] for i, each in enumerate(on_rail)]
    stop_count = np.array([len(each) for each in stops])
    first_stop, all_stops = stop_count.cumsum() - stop_count, np.concatenate(stops)

    group_of_node = group_of[[members[0] for members in fabric.members]]
    source, node = np.nonzero(group_of[:, None] != group_of_node)
    low, high = np.sort([group_of[source], group_of_node[node]], axis=0)
    lanes, turn = ways.counts[source, node].astype(np.int64) - 1, fabric.node_of[source] + node
    for detour in range(MOST_DETOURS):
        third = (turn + detour) % thirds
        third += third >= low
        third += third >= high
        lane = (detour // thirds + detour % thirds) % lanes
        way = ways.ranks[source, node, 1 + lane]
        among = third * len(rails) + fabric.rail_of[way[:, 0]]
        way[:, 1] = all_stops[first_stop[among] + (turn + detour // thirds) % stop_count[among]]
        ways.ranks[source, node, 1 + lanes + detour] = way
    ways.counts[source, node] += np.minimum(lanes * thirds, MOST_DETOURS).astype(np.int16)


def _from(items: list, first: int) -> list:
    """At most MOST_LANES of them, evenly spaced, beginning with that one."""
    count = min(len(items), MOST_LANES)
    return [items[(first + i * len(items) // count) % len(items)] for i in range(count)]
