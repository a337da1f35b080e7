"""A lower bound on the time of any plan, from cuts of the network graph.

A *cut* is a set of links that some traffic cannot avoid, so that traffic needs at least its bytes
over the cut's total rate. There are three kinds, each for sending and for receiving:

- All that a node sends to other nodes leaves through its NICs.
- All that a GPU sends leaves through the GPU's links.
- All that a GPU sends to its local peers leaves through its links inside the node.

On most fabrics one of these cuts is the limit, so a plan that reaches the bound is optimal.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.jit import compiled, inner

_NODE, _RANK, _RANK_WITHIN_NODE = range(3)  # the kinds of cut
_OUT, _IN = range(2)  # their directions


class Cuts(NamedTuple):
    """The links of every cut, as int32 arrays.

    The cut of node or rank i has the number (kind * 2 + direction) * ranks + i.
    """

    first: np.ndarray  # [cuts + 1]: where each cut starts in `links`
    links: np.ndarray  # indices into `Fabric.links`
    node_of: np.ndarray  # [ranks]


def find_cuts(fabric: Fabric) -> Cuts:
    """List the links of a group's cuts."""
    padded = np.pad(fabric.crossed, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    same_node = fabric.node_of[:, None] == fabric.node_of
    cuts = _node_cuts(fabric, padded, same_node) + _rank_cuts(padded, same_node)
    cuts = [np.unique(links[links >= 0]) for links in cuts]
    first = np.cumsum([0, *map(len, cuts)])
    return Cuts(*(each.astype(np.int32) for each in (first, np.concatenate(cuts), fabric.node_of)))


def _node_cuts(fabric: Fabric, crossed: np.ndarray, same_node: np.ndarray) -> list[np.ndarray]:
    """A send leaves a node on its first link that is no single GPU's, and enters on its last."""
    is_shared = [link.network or ".trunk" in link.name for link in fabric.links]
    shared = np.array([*is_shared, False])[crossed]
    outgoing = _link_at(crossed, shared.argmax(2))
    incoming = _link_at(crossed[:, :, ::-1], shared[:, :, ::-1].argmax(2)).T
    cuts = []
    for links in (outgoing, incoming):
        cuts += [links[ranks][~same_node[ranks]] for ranks in fabric.members]
        cuts += [np.empty(0, np.int32)] * (fabric.size - len(fabric.members))  # unused numbers
    return cuts


def _rank_cuts(crossed: np.ndarray, same_node: np.ndarray) -> list[np.ndarray]:
    """A send leaves its sender on its first link, and reaches its receiver on its last."""
    outgoing = crossed[:, :, 0]
    incoming = _link_at(crossed, (crossed >= 0).sum(2) - 1).T
    ranks, directions = range(len(crossed)), (outgoing, incoming)
    with_any_rank = [links[rank] for links in directions for rank in ranks]
    within_node = [links[rank][same_node[rank]] for links in directions for rank in ranks]
    return with_any_rank + within_node


def _link_at(crossed: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return [senders, receivers]: the link at the given position of each send."""
    return np.take_along_axis(crossed, positions[:, :, None], 2)[:, :, 0]


@compiled
def tightest_cut_seconds(cuts: Cuts, demand: np.ndarray, rates: np.ndarray) -> float:
    """Return the time in which the tightest cut can carry `demand`. No split can be quicker."""
    return cut_bound(cuts, demand, rates, np.zeros((3, 2, len(demand))))


@inner
def cut_bound(cuts: Cuts, demand: np.ndarray, rates: np.ndarray, crossing: np.ndarray) -> float:
    """Return the tightest cut's seconds. `crossing` is scratch: zeros [3, 2, ranks]."""
    size = len(demand)
    _add_crossing_bytes(cuts.node_of, demand, crossing)
    bound = 0.0
    for index in range(len(cuts.first) - 1):
        rate = 0.0
        for i in range(cuts.first[index], cuts.first[index + 1]):
            rate += rates[cuts.links[i]]
        if rate > 0:
            kind, direction = index // (2 * size), index // size % 2
            bound = max(bound, crossing[kind, direction, index % size] / rate)
    return bound


@inner
def _add_crossing_bytes(node_of: np.ndarray, demand: np.ndarray, crossing: np.ndarray) -> None:
    """Fill `crossing[kind, direction, node or rank]` with the bytes that must cross each cut."""
    size = len(demand)
    once_per_node = demand.shape[1] > size
    for source in range(size):
        home = node_of[source]
        local = remote = 0.0
        for destination in range(size):
            amount = demand[source, destination] * (source != destination)
            crossing[_RANK, _IN, destination] += amount
            if node_of[destination] == home:
                local += amount
                crossing[_RANK_WITHIN_NODE, _IN, destination] += amount
            elif not once_per_node:
                remote += amount
                crossing[_NODE, _IN, node_of[destination]] += amount
        for node in range(demand.shape[1] - size):
            amount = demand[source, size + node] * (node != home)
            remote += amount
            crossing[_NODE, _IN, node] += amount
        crossing[_NODE, _OUT, home] += remote
        crossing[_RANK, _OUT, source] = local + remote
        crossing[_RANK_WITHIN_NODE, _OUT, source] = local
