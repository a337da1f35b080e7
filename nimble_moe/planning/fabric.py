"""The part of a topology that one process group may use, as arrays.

From here on, a rank is an index within the group and a link is an index into `Fabric.links`, so
that planning can work on arrays and never asks the topology about a single pair.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.topology import Link, Topology

MAX_GROUP_SIZE = 2048  # the tables grow with its square


class Fabric:
    """A group's links, and the links that a send between any two of its ranks crosses.

    A *node* here is an island of the topology: one machine, or an NVLink domain that spans several.
    A *host* is always one machine. Nodes, hosts and NICs are numbered from 0 within the group.

    Args:
        topology: the whole job's topology.
        ranks: the group's global ranks, in the group's order. None means all ranks.

    Attributes:
        size: the number of ranks in the group.
        node_of: [ranks] int64, each rank's node. `host_of`, `rail_of` and `nic_of` are alike.
        members: the ranks of each node.
        links: every link that some send within the group crosses.
        rates: [links] float64, the links' nominal rates in bytes a second.
        crossed: [senders, receivers, max links of a send] int32, the links of each send in order,
            padded at the end with -1.

    Raises:
        NimbleError: if the group is too large, its ranks repeat or lie outside the topology, or
            two of them cannot reach each other.
    """

    def __init__(self, topology: Topology, ranks: Sequence[int] | None = None) -> None:
        self.topology = topology
        self.size = topology.ranks if ranks is None else len(ranks)
        check_group_size(self.size)
        self.ranks = tuple(range(self.size) if ranks is None else map(int, ranks))
        valid = {rank for rank in self.ranks if 0 <= rank < topology.ranks}
        if not self.ranks or len(valid) != self.size:
            raise NimbleError(
                f"The ranks {list(self.ranks)} do not fit a topology of {topology.ranks} GPUs. "
                "Pass distinct global ranks, and a topology of the whole job."
            )
        self.node_of = _renumber(map(topology.island_of, self.ranks))
        self.host_of = _renumber(map(topology.node_of, self.ranks))
        self.rail_of = np.array([topology.rail_of(rank) for rank in self.ranks])
        self.nic_of = _renumber(self.host_of * (self.rail_of.max() + 1) + self.rail_of)
        self.members = _group_by_label(self.node_of)

        self._link_index: dict[Link, int] = {}
        self.crossed = self._find_crossed_links()
        self.links = list(self._link_index)
        self.rates = np.array([link.rate for link in self.links], np.float64)

    def proxy(self, sender: int, receiver: int) -> int:
        """Return the rank whose NIC carries a send between NVLink domains.

        With NCCL's PXN, that can be a local peer of the sender on the receiver's rail.
        """
        return int(self._proxies[sender, self.rail_of[receiver]])

    def loads(self, sent: np.ndarray) -> np.ndarray:
        """Add up what each link carries when no send is relayed.

        Args:
            sent: [senders, receivers], in bytes or in rows.

        Returns:
            [links] float64, in the same unit.
        """
        amounts = np.broadcast_to(sent[:, :, None], self.crossed.shape).ravel()
        return np.bincount(self.crossed.ravel() + 1, amounts, len(self.links) + 1)[1:]

    def _find_crossed_links(self) -> np.ndarray:
        """Tabulate `Topology.links` for all pairs, from parts that are far fewer than the pairs."""
        topology, ranks = self.topology, self.ranks
        domain_of = _renumber(map(topology.domain_of, ranks))
        same_domain = domain_of[:, None] == domain_of
        pairs = np.argwhere(same_domain).tolist()
        local_links = self._index_links(topology.inside(ranks[a], ranks[b]) for a, b in pairs)
        inside = np.full((self.size, self.size, local_links.shape[1]), -1, np.int32)
        inside[same_domain] = local_links
        if same_domain.all():
            return inside

        proxy = self._proxies[:, self.rail_of]
        if topology.network.kind == "rail":
            self._check_reachable(same_domain | (self.rail_of[proxy] == self.rail_of))
        crossed = self._links_across_network(inside, proxy)
        crossed[same_domain] = -1
        crossed[same_domain, : local_links.shape[1]] = local_links
        return _move_padding_to_end(crossed)

    def _links_across_network(self, inside: np.ndarray, proxy: np.ndarray) -> np.ndarray:
        """Join each send's four parts: to the proxy, up to its leaf, between leaves, and down."""
        topology, ranks, everyone = self.topology, self.ranks, np.arange(self.size)
        names, leaf_of = np.unique([topology.leaf_of(rank) for rank in ranks], return_inverse=True)
        leaves = names.tolist()
        between = self._index_links(topology.between(a, b) for a in leaves for b in leaves)
        leaving = self._index_links(map(topology.leaving, ranks))
        arriving = self._index_links(map(topology.arriving, ranks))
        parts = (
            inside[everyone[:, None], proxy],
            leaving[proxy],
            between[leaf_of[proxy] * len(leaves) + leaf_of],
            arriving[np.broadcast_to(everyone, proxy.shape)],
        )
        return np.concatenate(parts, axis=2)

    def _check_reachable(self, reachable: np.ndarray) -> None:
        if not reachable.all():
            sender, receiver = (self.ranks[rank] for rank in np.argwhere(~reachable)[0])
            raise NimbleError(
                f"On pure rails, rank {sender} cannot reach rank {receiver}: the group has no rank "
                "on the sender's node that is on the receiver's rail. Give the group the same GPUs "
                "on each node."
            )

    @cached_property
    def _proxies(self) -> np.ndarray:
        """[senders, rails]: the rank whose NIC carries a send to a receiver on that rail."""
        index_of = {rank: index for index, rank in enumerate(self.ranks)}
        hosts = [[self.ranks[index] for index in host] for host in _group_by_label(self.host_of)]
        rails = range(self.rail_of.max() + 1)
        return np.array(
            [
                [index_of[self.topology.proxy(rank, rail, hosts[host])] for rail in rails]
                for rank, host in zip(self.ranks, self.host_of, strict=True)
            ]
        )

    def _index_links(self, sends: Iterable[tuple[Link, ...]]) -> np.ndarray:
        """Return a row of link indices for each send, padded with -1. New links get an index."""
        index = self._link_index
        rows = [[index.setdefault(link, len(index)) for link in links] for links in sends]
        width = max(map(len, rows))
        return np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)


def check_group_size(ranks: int) -> None:
    """Refuse a group that is too large to plan for, before any table is built.

    Raises:
        NimbleError: if `ranks` is above MAX_GROUP_SIZE.
    """
    if ranks > MAX_GROUP_SIZE:
        raise NimbleError(
            f"A group may have {MAX_GROUP_SIZE} ranks, not {ranks}. Use a smaller one."
        )


def _renumber(labels: Iterable[int]) -> np.ndarray:
    """Replace the labels by 0, 1, 2 and so on, in the same order."""
    return np.unique(list(labels), return_inverse=True)[1]


def _group_by_label(labels: np.ndarray) -> list[list[int]]:
    return [np.flatnonzero(labels == label).tolist() for label in range(labels.max() + 1)]


def _move_padding_to_end(crossed: np.ndarray) -> np.ndarray:
    """Close the gaps between each send's links, and drop the columns that are then unused."""
    for _ in range(crossed.shape[2]):
        for k in range(crossed.shape[2] - 1):
            if (gap := (crossed[:, :, k] < 0) & (crossed[:, :, k + 1] >= 0)).any():
                crossed[gap, k] = crossed[gap, k + 1]
                crossed[gap, k + 1] = -1
    return crossed[:, :, (crossed >= 0).any(axis=(0, 1))].copy()
