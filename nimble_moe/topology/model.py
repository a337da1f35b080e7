"""A cluster as the planner sees it: which links a send crosses, and how fast they are."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology import reader
from nimble_moe.topology.document import parse, write
from nimble_moe.topology.network import Network
from nimble_moe.topology.node import Node
from nimble_moe.topology.rates import format_bytes

_LONGEST_PATH = 300  # that an error shows whole


class Link(NamedTuple):
    """One direction of a link, as "node0.gpu1>gpu2", "node1.nic0 in" or "leaf2 up"."""

    name: str
    rate: float  # bytes a second
    network: bool

    @property
    def cable(self) -> str:
        """The name of both directions together, as in a topology file."""
        owner, dot, ends = self.name.split()[0].rpartition(".")
        return owner + dot + "-".join(sorted(ends.split(">"), key=lambda end: (len(end), end)))


@dataclass(frozen=True)
class Topology:
    """Nodes, and the network between them. Build one with `load` or `from_dict`.

    The first fields describe the usual node, as Node does. Ranks fill the nodes in order, unless
    `placement` says otherwise.
    """

    nodes: int
    gpus_per_node: int
    nvlink_kind: str
    nvlink_rate: float
    nics_per_node: int
    nic_rate: float
    overrides: tuple[tuple[str, float], ...] = ()
    details: tuple[Any, ...] = ()  # the usual node's further fields
    network: Network = field(default_factory=Network)
    domains: tuple[int, ...] = ()  # each node's, where NVLink switches span nodes
    taper: float = 1.0  # a node's GPUs against its NVLinks to the rest of its domain
    odd_nodes: tuple[tuple[int, Node], ...] = ()
    placement: tuple[tuple[int, int], ...] = ()  # each rank's node and GPU
    hosts: tuple[str, ...] = field(default=(), compare=False, repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)  # what was assumed

    @classmethod
    def load(
        cls,
        path_or_preset: str | os.PathLike[str],
        ranks: int | None = None,
        gpu: str | None = None,
    ) -> "Topology":
        """Read a preset or a file.

        Args:
            path_or_preset: a preset ("h100", or "h100:4" for four nodes), or a file: JSON, the
                output of `nvidia-smi topo -m`, or NCCL's XML.
            ranks: the size of the job. All but JSON take as many nodes as that needs, and a
                topology of another size is refused.
            gpu: the model that an nvidia-smi table shows, such as "gb200".

        Returns:
            The topology, with what had to be assumed in its `notes`.
        """
        source = os.fspath(path_or_preset)
        shown = repr(source) if len(source) <= _LONGEST_PATH else reprlib.repr(source)
        try:
            topology = cls.from_dict(reader.read(source, ranks, gpu))
        except NimbleError as error:
            raise NimbleError(f"Topology {shown}: {error}") from None
        if ranks is not None and ranks != topology.ranks:
            raise NimbleError(
                f"Topology {shown} does not fit: it has {topology.ranks} GPUs "
                f"({topology.nodes} × {topology.gpus_per_node}) and the job has {ranks} ranks. "
                "Set NIMBLE_TOPOLOGY to a topology of the whole job."
            )
        return topology

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Topology":
        """From the contents of a topology file."""
        return cls(**parse(document))

    def to_dict(self) -> dict[str, Any]:
        """The contents of a topology file that loads as this topology."""
        return write(self)

    # Where ranks are.

    @cached_property
    def usual_node(self) -> Node:
        sizes = self.gpus_per_node, self.nvlink_kind, self.nvlink_rate, self.nics_per_node
        return Node(*sizes, self.nic_rate, *self.details)

    def node(self, node: int) -> Node:
        return self._odd.get(node, self.usual_node)

    @property
    def ranks(self) -> int:
        return len(self._places) if self._places else self.nodes * self.gpus_per_node

    @property
    def rails(self) -> int:
        return min(self.nics_per_node, len(self.usual_node.rails))

    def node_of(self, rank: int) -> int:
        return self._places[rank][0] if self._places else rank // self.gpus_per_node

    def gpu_of(self, rank: int) -> int:
        return self._places[rank][1] if self._places else rank % self.gpus_per_node

    def ranks_on(self, node: int) -> list[int]:
        if self._places:
            return [rank for rank, place in enumerate(self._places) if place[0] == node]
        return list(range(node * self.gpus_per_node, (node + 1) * self.gpus_per_node))

    def rail_of(self, rank: int) -> int:
        """Rails match by position, or by their NIC's name where nodes have unequally many."""
        node = self.node(self.node_of(rank))
        nics = node.nics_of(self.gpu_of(rank))
        if self._rail_names and nics:
            return self._rail_names.index(node.nic_name(nics[0]))
        return node.rails.index(nics)

    def domain_of(self, rank: int) -> int:
        """Ranks of one domain need no NIC to reach each other."""
        return self.domains[self.node_of(rank)] if self.domains else self.node_of(rank)

    def island_of(self, rank: int) -> int:
        """An island is what planning treats as a node: a whole domain, unless that is tapered."""
        return self.domain_of(rank) if self.taper == 1 else self.node_of(rank)

    # What a send crosses.

    def links(self, sender: int, receiver: int) -> tuple[Link, ...]:
        """The links that one send between two global ranks crosses."""
        if self.domain_of(sender) == self.domain_of(receiver):
            return self.inside(sender, receiver)
        proxy = self.proxy(sender, self.rail_of(receiver), self.ranks_on(self.node_of(sender)))
        middle = self.between(self.leaf_of(proxy), self.leaf_of(receiver))
        return *self.inside(sender, proxy), *self.leaving(proxy), *middle, *self.arriving(receiver)

    def inside(self, sender: int, receiver: int) -> tuple[Link, ...]:
        """Between two ranks of one domain."""
        if sender == receiver:
            return ()
        node, other = self.node_of(sender), self.node_of(receiver)
        a, b = self.gpu_of(sender), self.gpu_of(receiver)
        if not self.has_nvlink(sender, receiver):
            return *self._pcie(sender, "out"), *self._pcie(receiver, "in")
        if self.node(node).nvlink_kind != "switch":
            usual = self.node(node).nvlink_between(a, b)
            rate = self._rates.get(f"node{node}.gpu{min(a, b)}-gpu{max(a, b)}", usual)
            return (Link(f"node{node}.gpu{a}>gpu{b}", rate, network=False),)
        tapered = node != other and self.taper > 1
        trunks = (self._trunk(node, "out"), self._trunk(other, "in")) if tapered else ()
        return self._port(node, a, "out"), *trunks, self._port(other, b, "in")

    def has_nvlink(self, a: int, b: int) -> bool:
        """For two ranks of one domain."""
        return self.node(self.node_of(a)).nvlink_between(self.gpu_of(a), self.gpu_of(b)) > 0

    def proxy(self, sender: int, rail: int, neighbours: Iterable[int]) -> int:
        """The rank, among those of the sender's node, whose NIC takes a send to that rail."""
        if not self.network.pxn or self.rail_of(sender) == rail:
            return sender
        on_rail = (rank for rank in neighbours if self.rail_of(rank) == rail)
        must = self.network.kind == "rail"
        return next((rank for rank in on_rail if must or self.has_nvlink(sender, rank)), sender)

    def leaving(self, rank: int) -> tuple[Link, ...]:
        return *self._pcie(rank, "out"), self.nic(rank, "out")

    def arriving(self, rank: int) -> tuple[Link, ...]:
        return self.nic(rank, "in"), *self._pcie(rank, "in")

    def nic(self, rank: int, way: str) -> Link:
        """The rank's way "out" to the network, or "in" from it."""
        name, node = f"node{self.node_of(rank)}", self.node(self.node_of(rank))
        nics = [f"nic{nic}" for nic in node.nics_of(self.gpu_of(rank))]
        # A GPU stripes evenly over its NICs, so the slowest sets the pace of them all.
        slowest = min(self._rates.get(f"{name}.{nic}", node.nic_rate) for nic in nics)
        return Link(f"{name}.{'+'.join(nics)} {way}", slowest * len(nics), network=True)

    def leaf_of(self, rank: int) -> str:
        return self.network.leaf_of(self.node_of(rank), self.rail_of(rank))

    def between(self, leaf: str, other: str) -> tuple[Link, ...]:
        """From one leaf switch, or dragonfly group, to another."""
        if leaf == other:
            return ()
        if self.network.kind == "dragonfly":
            link = Link(f"{leaf}>{other}", self.network.rate, network=True)
            return (link._replace(rate=self._rates.get(link.cable, link.rate)),)
        return self.uplink(leaf, "up"), self.uplink(other, "down")

    def uplink(self, leaf: str, way: str) -> Link:
        rails = [len(nics) for nics in self.usual_node.rails]
        nics = max(rails) if self.network.kind == "rail_spine" else sum(rails)
        below = (self.network.nodes_per_group or self.nodes) * nics * self.nic_rate
        rate = self._rates.get(leaf, below / self.network.oversubscription)
        return Link(f"{leaf} {way}", rate, network=True)

    def for_round_trips(self) -> "Topology":
        """The model for a schedule that also runs backwards, as combine and gradients do.

        Under PXN a direct send takes the receiver's rail, and so on its way back the sender's.
        Without PXN it is charged to both, which covers either direction.
        """
        kind = "flat" if self.network.kind == "rail" else self.network.kind
        return replace(self, network=replace(self.network, kind=kind, pxn=False))

    def of_ranks(self, ranks: Sequence[int]) -> "Topology":
        """The same cluster, for a job of only these ranks."""
        if list(ranks) == list(range(self.ranks)):
            return self
        return replace(self, placement=tuple((self.node_of(r), self.gpu_of(r)) for r in ranks))

    def scaled(self, factor: float) -> "Topology":
        """The same cluster with every link `factor` times as fast."""

        def faster(node: Node) -> Node:
            names = ("nvlink_rate", "nic_rate", "pcie_rate")
            return replace(node, **{name: getattr(node, name) * factor for name in names})

        return replace(
            self,
            nvlink_rate=self.nvlink_rate * factor,
            nic_rate=self.nic_rate * factor,
            details=self.details and astuple(faster(self.usual_node))[5:],
            overrides=tuple((name, rate * factor) for name, rate in self.overrides),
            network=replace(self.network, rate=self.network.rate * factor),
            odd_nodes=tuple((index, faster(node)) for index, node in self.odd_nodes),
        )

    def __str__(self) -> str:
        node, parts = self.usual_node, [f"{self.nodes} × {self.gpus_per_node} GPUs"]
        if node.gpus > 1 and node.nvlink_pairs:
            parts.append(f"NVLink {node.nvlink_kind} at {format_bytes(node.nvlink_rate)}/s")
        if self.domains:
            taper = f", tapered {self.taper:g}:1" if self.taper > 1 else ""
            parts.append(f"{len(set(self.domains))} NVLink domain(s){taper}")
        if node.pcie_rate:
            parts.append(f"PCIe at {format_bytes(node.pcie_rate)}/s")
        if self.nodes > 1 and node.nics:
            used = sum(map(len, node.rails))
            nics = "1 NIC" if used == 1 else f"{used} NICs"
            parts.append(f"{nics} a node at {format_bytes(node.nic_rate)}/s")
        if self.nodes > 1 and self.network.kind != "flat":
            parts.append(f"a {self.network.kind} network")
        parts += [f"{len(self.odd_nodes)} node(s) that differ"] * bool(self.odd_nodes)
        parts += [f"{name} at {format_bytes(rate)}/s" for name, rate in self.overrides[:4]]
        return ", ".join(parts + [f"{len(self.overrides) - 4} more"] * (len(self.overrides) > 4))

    @cached_property
    def _rates(self) -> dict[str, float]:
        return dict(self.overrides)

    @cached_property
    def _odd(self) -> dict[int, Node]:
        return dict(self.odd_nodes)

    @cached_property
    def _places(self) -> tuple[tuple[int, int], ...]:
        if self.placement or not self.odd_nodes:
            return self.placement
        return tuple((n, gpu) for n in range(self.nodes) for gpu in range(self.node(n).gpus))

    @cached_property
    def _rail_names(self) -> list[str]:
        nodes = [self.usual_node, *self._odd.values()]
        if len({len(node.rails) for node in nodes}) == 1:
            return []
        names = (node.nic_name(nics[0]) for node in nodes for nics in node.rails if nics)
        return list(dict.fromkeys(names))

    def _port(self, node: int, gpu: int, way: str) -> Link:
        name = f"node{node}.gpu{gpu}"
        return Link(f"{name} {way}", self._rates.get(name, self.node(node).nvlink_rate), False)

    def _trunk(self, node: int, way: str) -> Link:
        name, usual = f"node{node}.trunk", self.node(node).gpus * self.node(node).nvlink_rate
        return Link(f"{name} {way}", self._rates.get(name, usual / self.taper), network=False)

    def _pcie(self, rank: int, way: str) -> tuple[Link, ...]:
        node = self.node_of(rank)
        name, usual = f"node{node}.pcie{self.gpu_of(rank)}", self.node(node).pcie_rate
        return (Link(f"{name} {way}", self._rates.get(name, usual), False),) if usual else ()
