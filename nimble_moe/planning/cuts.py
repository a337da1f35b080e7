"""A lower bound on any plan's time, from sets of links that some traffic cannot avoid.

All that a node sends to others leaves through its NICs, and all that a GPU sends leaves through its
own links. The same holds for what they receive. On most fabrics one of these cuts is the limit, so
a plan that reaches the bound is known to be the best.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import inner


class Cuts(NamedTuple):
    """Cut (kind * 2 + direction) * ranks + i is of node or rank i, outwards and then inwards."""

    first: np.ndarray  # [cuts + 1]
    links: np.ndarray
    node_of: np.ndarray


_NODE, _RANK, _RANK_WITHIN_NODE = range(3)


def find_cuts(fabric: Fabric) -> Cuts:
    size, crossed, node_of = fabric.size, fabric.crossed, fabric.node_of
    padded = np.pad(crossed, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    last = np.take_along_axis(padded, (crossed >= 0).sum(2, keepdims=True) - 1, 2)[:, :, 0]
    ends = padded[:, :, 0], last.T  # a rank's first links, and its last
    same_node = node_of[:, None] == node_of

    # Between nodes, the first and last links that are no single GPU's, if there are any.
    shared = np.array([link.network or ".trunk" in link.name for link in fabric.links] + [False])
    marked = shared[padded]
    doors = [
        np.take_along_axis(each, np.argmax(mark, 2, keepdims=True), 2)[:, :, 0]
        for each, mark in ((padded, marked), (padded[:, :, ::-1], marked[:, :, ::-1]))
    ]
    cuts: list[np.ndarray] = []
    for door in (doors[0], doors[1].T):
        cuts += [door[ranks][~same_node[ranks]] for ranks in fabric.members]
        cuts += [np.empty(0, np.int32)] * (size - len(fabric.members))
    cuts += [end[rank] for end in ends for rank in range(size)]
    cuts += [end[rank][same_node[rank]] for end in ends for rank in range(size)]
    cuts = [np.unique(cut[cut >= 0]) for cut in cuts]
    first = np.cumsum([0, *map(len, cuts)])
    return Cuts(*(each.astype(np.int32) for each in (first, np.concatenate(cuts), node_of)))


@inner
def cut_bound(cuts: Cuts, demand: np.ndarray, rates: np.ndarray, through: np.ndarray) -> float:
    """Seconds. `through` is zeros [3, 2, ranks], for the bytes that must cross each cut."""
    size, node_of = len(demand), cuts.node_of
    sent_once = demand.shape[1] > size
    for source in range(size):
        home, near, far = node_of[source], 0.0, 0.0
        for destination in range(size):
            amount = demand[source, destination] * (source != destination)
            through[_RANK, 1, destination] += amount
            if node_of[destination] == home:
                near += amount
                through[_RANK_WITHIN_NODE, 1, destination] += amount
            elif not sent_once:
                far += amount
                through[_NODE, 1, node_of[destination]] += amount
        for node in range(demand.shape[1] - size):
            amount = demand[source, size + node] * (node != home)
            far += amount
            through[_NODE, 1, node] += amount
        through[_NODE, 0, home] += far
        through[_RANK, 0, source], through[_RANK_WITHIN_NODE, 0, source] = near + far, near
    bound = 0.0
    for cut in range(len(cuts.first) - 1):
        rate = 0.0
        for i in range(cuts.first[cut], cuts.first[cut + 1]):
            rate += rates[cuts.links[i]]
        if rate > 0:
            bound = max(bound, through[cut // (2 * size), cut // size % 2, cut % size] / rate)
    return bound
