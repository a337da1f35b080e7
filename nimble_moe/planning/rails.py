"""A group's nodes and the lanes between them, as arrays for the token split.

A *lane* is a pair of GPUs, one on each of two nodes and usually on one rail, whose NICs carry rows
from one node to the other. The GPU at its far end is the *gateway*, which delivers them.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.paths import nodes_by_shape, pair_off
from nimble_moe.planning.routes import sends_per_node


class Rails(NamedTuple):
    node_of: np.ndarray  # [ranks]
    nic_of: np.ndarray  # [ranks]
    members: np.ndarray  # [nodes, most GPUs of a node], padded with -1
    # [nodes]: the target whose list has a source's rows for that node. Targets are the ranks and
    # then the nodes. A node of one GPU needs no list of its own.
    target_of: np.ndarray
    lanes: np.ndarray  # [from node, to node, lanes, 2]: the ranks at both ends, padded with -1
    own_lane: np.ndarray  # [ranks, to node]: the lane that leaves through the rank's own NIC


def find_rails(fabric: Fabric) -> Rails:
    size, nodes = fabric.size, len(fabric.members)
    members = np.full((nodes, max(map(len, fabric.members))), -1, np.int64)
    for node, ranks in enumerate(fabric.members):
        members[node, : len(ranks)] = ranks
    has_list = ((members >= 0).sum(1) > 1) & sends_per_node(fabric)
    target_of = np.where(has_list, size + np.arange(nodes), members[:, 0])

    alike = nodes_by_shape(fabric)
    pairs = {(a, b): np.array(pair_off(a, b)) for a in alike for b in alike}
    lanes = np.full((nodes, nodes, max(map(len, pairs.values())), 2), -1, np.int64)
    own_lane = np.zeros((size, nodes), np.int64)
    for (ours, theirs), places in pairs.items():
        here, there = np.array(alike[ours]), np.array(alike[theirs])
        lanes[here[:, None], there, : len(places), 0] = members[here][:, None, places[:, 0]]
        lanes[here[:, None], there, : len(places), 1] = members[there][:, places[:, 1]]
        for place in range(len(ours)):
            own_lane[members[here, place, None], there] = np.argmax(places[:, 0] == place)
    return Rails(fabric.node_of, fabric.nic_of, members, target_of, lanes, own_lane)


def lane_shares(fabric: Fabric, rails: Rails, rates: np.ndarray) -> np.ndarray:
    """Each lane's share of the rows between two nodes, in proportion to its slower end.

    Args:
        fabric: the group.
        rails: its lanes.
        rates: [links] what `fabric.links` deliver now.

    Returns:
        [from node, to node, lanes] float64. Lanes that have one NIC in common share its rate.
    """
    rate_of: dict[str, float] = {}
    for link, rate in zip(fabric.links, rates.tolist(), strict=True):
        rate_of[link.cable] = min(rate, rate_of.get(link.cable, np.inf))
    topology, nic_rates = fabric.topology, np.ones(fabric.size)
    for i, rank in enumerate(fabric.ranks):
        if topology.node(topology.node_of(rank)).nics:
            nic_rates[i] = rate_of.get(topology.nic(rank, "out").cable, 1.0)
    exists, shares = rails.lanes[..., 0] >= 0, np.inf
    for ends in rails.lanes[..., 0], rails.lanes[..., 1]:
        users = _same(np.where(exists, rails.nic_of[ends], -1)).sum(3)
        shares = np.minimum(shares, nic_rates[ends] / users)
    # Whole numbers add up to the same bits in any order, and so on any CPU.
    whole = np.rint(shares / np.max(shares * exists, 2, keepdims=True) * 4096) * exists
    return whole / whole.sum(2, keepdims=True)


def widest_share(rails: Rails, shares: np.ndarray) -> float:
    """The most of the rows between two nodes that pass one GPU, unless it is alone on its node."""
    widest = 0.0
    for ends in rails.lanes[..., 0], rails.lanes[..., 1]:
        has_local_peers = (rails.members >= 0).sum(1)[rails.node_of[ends]] > 1
        through = (_same(ends) * shares[:, :, None]).sum(3)
        widest = max(widest, round(float((through * has_local_peers).max()), 6))
    return widest


def _same(labels: np.ndarray) -> np.ndarray:
    """[..., lanes, lanes]: which lanes have the same label."""
    return labels[..., None] == labels[..., None, :]
