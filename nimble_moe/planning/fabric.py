"""The part of a topology that one process group may use. Ranks here are the group's own."""

from collections.abc import Sequence

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.topology import Link, Topology

Path = tuple[int, ...]


class Fabric:
    """A group's links, and the paths between its members. Only members relay."""

    def __init__(self, topology: Topology, ranks: Sequence[int] | None = None) -> None:
        self.topology = topology
        self.ranks = tuple(range(topology.ranks) if ranks is None else map(int, ranks))
        self.size = len(self.ranks)
        if not self.ranks or len(set(self.ranks) & set(range(topology.ranks))) != self.size:
            raise NimbleError(
                f"The ranks {list(self.ranks)} do not fit a topology of {topology.ranks} GPUs. "
                "Pass distinct global ranks, and a topology of the whole job."
            )
        hosts = [topology.node_of(rank) for rank in self.ranks]
        self.node_of = np.unique(hosts, return_inverse=True)[1]
        self.members: list[list[int]] = [
            np.flatnonzero(self.node_of == node).tolist() for node in range(len(set(hosts)))
        ]
        self._gpu = [topology.gpu_of(rank) for rank in self.ranks]
        self._rail = [topology.rail_of(rank) for rank in self.ranks]
        self._lanes: dict[tuple[int, int], list[tuple[int, int]]] = {}

        numbers: dict[Link, int] = {}
        self.crossed = [  # [sender][receiver]: indices into `links`
            [
                [numbers.setdefault(link, len(numbers)) for link in topology.links(a, b)]
                for b in self.ranks
            ]
            for a in self.ranks
        ]
        self.links = list(numbers)
        self.rates = np.array([link.rate for link in self.links], np.float64)

    def paths(self, source: int, destination: int) -> list[Path]:
        """Every way from one rank to another. The direct one is first."""
        if source == destination:
            return [(source,)]
        home, away = self.node_of[source], self.node_of[destination]
        paths: list[Path] = [(source, destination)]
        if home != away:
            for leave, arrive in self.lanes(home, away):
                leave, arrive = self._nearer(source, leave), self._nearer(destination, arrive)
                paths.append(_distinct((source, leave, arrive, destination)))
        elif self.topology.nvlink_kind == "mesh":  # on a switch a relay adds no capacity
            others = (rank for rank in self.members[home] if rank not in (source, destination))
            paths += [(source, relay, destination) for relay in others]
        return list(dict.fromkeys(paths))

    def paths_to_node(self, source: int, node: int) -> list[Path]:
        """Every way into another node, to any of its GPUs. The source's own rail is first."""
        lanes = sorted(self.lanes(self.node_of[source], node), key=lambda lane: lane[0] != source)
        paths = (_distinct((source, self._nearer(source, a), b)) for a, b in lanes)
        return list(dict.fromkeys(paths))

    def lanes(self, home: int, away: int) -> list[tuple[int, int]]:
        """The pairs of ranks that carry relayed traffic from one node to another.

        Each member faces the one in the same place on the other node, so the hop stays on one
        rail. Members that have none, as in a strided group, are paired off so that no NIC idles.
        """
        if (home, away) not in self._lanes:
            ours, theirs = self.members[home], self.members[away]
            lanes = [(a, b) for a in ours for b in theirs if self._gpu[a] == self._gpu[b]]
            left = [a for a in ours if all(a != lane[0] for lane in lanes)]
            right = [b for b in theirs if all(b != lane[1] for lane in lanes)]
            if left and right:
                spare = range(max(len(left), len(right)))
                lanes += [(left[i % len(left)], right[i % len(right)]) for i in spare]
            else:
                lanes += [(a, b) for a in left for b in theirs]
                lanes += [(a, b) for a in ours for b in right]
            self._lanes[home, away] = lanes
        return self._lanes[home, away]

    def same_rail(self, a: int, b: int) -> bool:
        return self._rail[a] == self._rail[b]

    def loads(self, sent: np.ndarray) -> np.ndarray:
        """What each link carries when rank a sends `sent[a, b]` straight to rank b."""
        loads = np.zeros(len(self.links))
        for a, b in np.argwhere(sent):
            loads[self.crossed[a][b]] += sent[a, b]
        return loads

    def _nearer(self, end: int, gateway: int) -> int:
        """A rank that shares the gateway's NIC needs no gateway."""
        return end if self.same_rail(end, gateway) else gateway


def _distinct(path: Path) -> Path:
    return tuple(dict.fromkeys(path))
