"""A group's nodes and the rail pairs between them, as arrays for the token split.

A *rail pair* is two GPUs, on different nodes and usually on one rail, whose NICs carry rows from
one node to the other. The GPU at the far end is the *gateway*: it delivers the rows to the GPUs of
its node that want them.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.bundles import sends_per_node
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.paths import match_rail_pairs, nodes_by_shape

NEAR_END, FAR_END = range(2)  # the last axis of `Rails.pairs`


class Rails(NamedTuple):
    """A group's nodes and rail pairs. All arrays are int64.

    Attributes:
        node_of: [ranks], each rank's node.
        nic_of: [ranks], each rank's NIC.
        members: [nodes, max GPUs of a node], each node's ranks, padded with -1.
        target_of: [nodes], the target whose list holds a source's rows for the node. A node of one
            GPU needs no list besides that GPU's.
        pairs: [from node, to node, rail pairs, 2], the ranks at both ends, padded with -1.
        own_pair: [ranks, to node], the rail pair that leaves through the rank's NIC.
    """

    node_of: np.ndarray
    nic_of: np.ndarray
    members: np.ndarray
    target_of: np.ndarray
    pairs: np.ndarray
    own_pair: np.ndarray


def find_rails(fabric: Fabric) -> Rails:
    """Tabulate a group's nodes and rail pairs."""
    size, nodes = fabric.size, len(fabric.members)
    members = np.full((nodes, max(map(len, fabric.members))), -1, np.int64)
    for node, ranks in enumerate(fabric.members):
        members[node, : len(ranks)] = ranks
    has_list = ((members >= 0).sum(1) > 1) & sends_per_node(fabric)
    target_of = np.where(has_list, size + np.arange(nodes), members[:, 0])

    shapes = nodes_by_shape(fabric)
    matches = {(a, b): np.array(match_rail_pairs(a, b)) for a in shapes for b in shapes}
    pairs = np.full((nodes, nodes, max(map(len, matches.values())), 2), -1, np.int64)
    own_pair = np.zeros((size, nodes), np.int64)
    for (near_shape, far_shape), positions in matches.items():
        near_nodes, far_nodes = np.array(shapes[near_shape]), np.array(shapes[far_shape])
        near, far = positions.T
        cells = near_nodes[:, None], far_nodes, slice(len(positions))
        pairs[(*cells, NEAR_END)] = members[near_nodes][:, None, near]
        pairs[(*cells, FAR_END)] = members[far_nodes][:, far]
        for position in range(len(near_shape)):
            own_pair[members[near_nodes, position, None], far_nodes] = np.argmax(near == position)
    return Rails(fabric.node_of, fabric.nic_of, members, target_of, pairs, own_pair)


def rail_pair_shares(fabric: Fabric, rails: Rails, rates: np.ndarray) -> np.ndarray:
    """Give each rail pair a share of the rows between two nodes, in proportion to its slower NIC.

    Args:
        fabric: the group.
        rails: its rail pairs.
        rates: [links] float64, what `fabric.links` deliver now.

    Returns:
        [from node, to node, rail pairs] float64. Pairs that have a NIC in common share its rate.
    """
    nic_rates = _nic_rates(fabric, rates)
    exists = rails.pairs[..., NEAR_END] >= 0
    pair_rates = np.full(exists.shape, np.inf)
    for ends in rails.pairs[..., NEAR_END], rails.pairs[..., FAR_END]:
        pairs_on_nic = _same_label(np.where(exists, rails.nic_of[ends], -1)).sum(3)
        pair_rates = np.minimum(pair_rates, nic_rates[ends] / pairs_on_nic)
    # Whole numbers add up to the same bits in any order, and so on any CPU.
    weights = np.rint(pair_rates / np.max(pair_rates * exists, 2, keepdims=True) * 4096) * exists
    return weights / weights.sum(2, keepdims=True)


def max_relay_share(rails: Rails, shares: np.ndarray) -> float:
    """Return the largest share of the rows between two nodes that passes one GPU.

    A GPU that is alone on its node relays nothing, and does not count.
    """
    largest = 0.0
    for ends in rails.pairs[..., NEAR_END], rails.pairs[..., FAR_END]:
        has_local_peers = (rails.members >= 0).sum(1)[rails.node_of[ends]] > 1
        through_gpu = (_same_label(ends) * shares[:, :, None]).sum(3)
        largest = max(largest, round(float((through_gpu * has_local_peers).max()), 6))
    return largest


def _nic_rates(fabric: Fabric, rates: np.ndarray) -> np.ndarray:
    """Return [ranks]: the slower direction's rate of each rank's NIC, or 1 if it uses none."""
    cable_rates: dict[str, float] = {}
    for link, rate in zip(fabric.links, rates.tolist(), strict=True):
        cable_rates[link.cable] = min(rate, cable_rates.get(link.cable, np.inf))
    topology = fabric.topology
    nic_rates = np.ones(fabric.size)
    for i, rank in enumerate(fabric.ranks):
        if topology.node(topology.node_of(rank)).nics:
            nic_rates[i] = cable_rates.get(topology.nic(rank, "out").cable, 1.0)
    return nic_rates


def _same_label(labels: np.ndarray) -> np.ndarray:
    """Return [..., rail pairs, rail pairs] bool: which two pairs have the same label."""
    return labels[..., None] == labels[..., None, :]
