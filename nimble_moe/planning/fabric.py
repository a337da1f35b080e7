"""The part of a topology that one process group may use. Ranks here are the group's own."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.planning import paths
from nimble_moe.topology import Link, Topology

Path = tuple[int, ...]
MOST_RANKS = 2048  # tables grow with the square


class Fabric:
    """A group's links, and the paths between its members. Only members relay.

    A node here is an island of the topology: a machine, or an NVLink domain that spans several.
    """

    def __init__(self, topology: Topology, ranks: Sequence[int] | None = None) -> None:
        self.topology = topology
        self.size = topology.ranks if ranks is None else len(ranks)
        check_size(self.size)
        self.ranks = tuple(range(self.size) if ranks is None else map(int, ranks))
        fitting = {rank for rank in self.ranks if 0 <= rank < topology.ranks}
        if not self.ranks or len(fitting) != self.size:
            raise NimbleError(
                f"The ranks {list(self.ranks)} do not fit a topology of {topology.ranks} GPUs. "
                "Pass distinct global ranks, and a topology of the whole job."
            )
        self.node_of = _numbered(map(topology.island_of, self.ranks))
        self.host_of = _numbered(map(topology.node_of, self.ranks))
        self.rail_of = np.array([topology.rail_of(rank) for rank in self.ranks])
        self.nic_of = _numbered(self.host_of * (self.rail_of.max() + 1) + self.rail_of)
        self.members = _by_number(self.node_of)

        self._numbers: dict[Link, int] = {}
        self.crossed = self._cross()  # [senders, receivers, few]: links, padded with -1
        self.links = list(self._numbers)
        self.rates = np.array([link.rate for link in self.links], np.float64)

    @cached_property
    def ways(self) -> paths.Ways:
        return paths.find_ways(self)

    def paths(self, source: int, destination: int) -> list[Path]:
        """Every way from one rank to another. The direct one is first."""
        if source == destination:
            return [(source,)]
        paths = []
        for leave, via, enter in self.ways.to(source, self.node_of[destination]):
            shares_a_nic = self.nic_of[enter] == self.nic_of[destination] and via != enter
            paths.append(_distinct(source, leave, via, *[enter] * (not shares_a_nic), destination))
        return list(dict.fromkeys(paths))

    def paths_to_node(self, source: int, node: int) -> list[Path]:
        """Every way into another node, to any of its GPUs. The source's own rail is first."""
        return list(
            dict.fromkeys(_distinct(source, *way) for way in self.ways.to(source, node)[1:])
        )

    def lanes(self, home: int, away: int) -> list[tuple[int, int]]:
        """The pairs of ranks that carry relayed traffic from one node to another."""
        ours, theirs = self.members[home], self.members[away]
        lanes = paths.pair_off(paths.shape_of(self, home), paths.shape_of(self, away))
        return [(ours[a], theirs[b]) for a, b in lanes]

    def same_rail(self, a: int, b: int) -> bool:
        return self.rail_of[a] == self.rail_of[b]

    def proxy(self, sender: int, receiver: int) -> int:
        """The member whose NIC takes a send between domains. NCCL's PXN may choose another."""
        return int(self._proxies[sender, self.rail_of[receiver]])

    def loads(self, sent: np.ndarray) -> np.ndarray:
        """What each link carries when rank a sends `sent[a, b]` straight to rank b."""
        amounts = np.broadcast_to(sent[:, :, None], self.crossed.shape).ravel()
        return np.bincount(self.crossed.ravel() + 1, amounts, len(self.links) + 1)[1:]

    def _cross(self) -> np.ndarray:
        """Topology.links for all pairs, put together from parts that are far fewer."""
        topology, ranks, everyone = self.topology, self.ranks, np.arange(self.size)
        domain_of = _numbered(map(topology.domain_of, ranks))
        near = domain_of[:, None] == domain_of
        pairs = np.argwhere(near).tolist()
        table = self._table(topology.inside(ranks[a], ranks[b]) for a, b in pairs)
        inside = np.full((self.size, self.size, table.shape[1]), -1, np.int32)
        inside[near] = table
        if near.all():
            return inside

        names, leaf_of = np.unique([topology.leaf_of(rank) for rank in ranks], return_inverse=True)
        between = self._table(
            topology.between(a, b) for a in names.tolist() for b in names.tolist()
        )
        proxy = self._proxies[:, self.rail_of]
        if topology.network.kind == "rail":
            for a, b in np.argwhere(~near & (self.rail_of[proxy] != self.rail_of))[:1]:
                raise NimbleError(
                    f"On pure rails, rank {ranks[a]} cannot reach rank {ranks[b]}: no rank of the "
                    "group on its node is on that rail. Give the group the same GPUs on each node."
                )
        parts = (
            inside[everyone[:, None], proxy],
            self._table(map(topology.leaving, ranks))[proxy],
            between[leaf_of[proxy] * len(names) + leaf_of],
            self._table(map(topology.arriving, ranks))[np.broadcast_to(everyone, proxy.shape)],
        )
        crossed = np.concatenate(parts, axis=2)
        crossed[near] = -1
        crossed[near, : table.shape[1]] = table
        for _ in range(crossed.shape[2]):  # move the padding to the end
            for k in range(crossed.shape[2] - 1):
                if (gap := (crossed[:, :, k] < 0) & (crossed[:, :, k + 1] >= 0)).any():
                    crossed[gap, k], crossed[gap, k + 1] = crossed[gap, k + 1], -1
        return crossed[:, :, (crossed >= 0).any(axis=(0, 1))].copy()

    @cached_property
    def _proxies(self) -> np.ndarray:
        """[senders, rails]"""
        local = {rank: index for index, rank in enumerate(self.ranks)}
        hosts = [[self.ranks[index] for index in host] for host in _by_number(self.host_of)]
        rails = range(self.rail_of.max() + 1)
        return np.array(
            [
                [local[self.topology.proxy(rank, rail, hosts[host])] for rail in rails]
                for rank, host in zip(self.ranks, self.host_of, strict=True)
            ]
        )

    def _table(self, sends: Iterable[tuple[Link, ...]]) -> np.ndarray:
        numbers = self._numbers
        rows = [[numbers.setdefault(link, len(numbers)) for link in links] for links in sends]
        width = max(map(len, rows))
        return np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)


def check_size(ranks: int) -> None:
    if ranks > MOST_RANKS:
        raise NimbleError(f"A group may have {MOST_RANKS} ranks, not {ranks}. Use a smaller one.")


def _numbered(labels: Iterable[int]) -> np.ndarray:
    return np.unique(list(labels), return_inverse=True)[1]


def _by_number(numbers: np.ndarray) -> list[list[int]]:
    return [np.flatnonzero(numbers == number).tolist() for number in range(numbers.max() + 1)]


def _distinct(*path: int) -> Path:
    return tuple(dict.fromkeys(path))
