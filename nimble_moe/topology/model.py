"""A cluster as the planner sees it: where ranks are, which links a send crosses, and their rates.

Links are computed on demand from a few numbers and are never stored, so a topology of thousands of
nodes is small, hashable and cheap to compare.
"""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document import parse
from nimble_moe.topology.document_writer import network_to_dict, node_to_dict
from nimble_moe.topology.network import Network
from nimble_moe.topology.node import Node
from nimble_moe.topology.rates import format_bytes, format_rate
from nimble_moe.topology.reader import read

_MAX_PATH_IN_ERROR = 300  # a longer path is abbreviated
_MAX_OVERRIDES_IN_SUMMARY = 4


class Link(NamedTuple):
    """One direction of a cable.

    Attributes:
        name: A name such as "node0.gpu1>gpu2", "node1.nic0 in" or "leaf2 up".
        rate: Bytes a second.
        network: True for a NIC or a link between network switches, False for NVLink and PCIe.
    """

    name: str
    rate: float
    network: bool

    @property
    def cable(self) -> str:
        """The name of both directions, as in a topology file: "node0.gpu1-gpu2", "node1.nic0"."""
        node, dot, ends = self.name.split()[0].rpartition(".")
        in_numeric_order = sorted(ends.split(">"), key=lambda end: (len(end), end))
        return node + dot + "-".join(in_numeric_order)


@dataclass(frozen=True)
class Topology:
    """A cluster's nodes and the network between them. Build one with `load` or `from_dict`.

    Most or all nodes are equal, and the fields describe that *usual node*. Methods take global
    ranks. Rates are bytes a second in one direction.

    An *NVLink domain* is a set of GPUs that reach each other without a NIC. It is one node, unless
    NVLink switches span several nodes, as in a GB200 NVL72.

    Attributes:
        nodes: The number of nodes.
        gpus_per_node: The number of GPUs in the usual node.
        nvlink_kind: "mesh", "switch", "partial", "none" or "unknown". See `Node`.
        nvlink_rate: The rate of a pair ("mesh"), a GPU ("switch") or one NVLink ("partial").
        nics_per_node: The number of NICs in the usual node.
        nic_rate: The rate of one NIC.
        overrides: Sorted (cable name, rate) pairs, for cables that differ from the usual rate.
        details: The usual node's remaining fields (`Node.details`), or () if all have their
            defaults. Read them through `usual_node`.
        network: The switches between nodes.
        domains: The NVLink domain of each node, or () if NVLink does not span nodes.
        taper: The total NVLink rate of a node's GPUs, divided by the rate of its *trunk*, which is
            its connection to the rest of its domain. With 1 the trunk is not modelled.
        odd_nodes: (index, Node) pairs for the nodes that differ from the usual node.
        placement: The (node, GPU) of each rank, or () if ranks fill the nodes in order.
        hosts: The host name of each node, or () if unknown.
        notes: Sentences for the user about what had to be assumed.
    """

    nodes: int
    gpus_per_node: int
    nvlink_kind: str
    nvlink_rate: float
    nics_per_node: int
    nic_rate: float
    overrides: tuple[tuple[str, float], ...] = ()
    details: tuple[Any, ...] = ()
    network: Network = field(default_factory=Network)
    domains: tuple[int, ...] = ()
    taper: float = 1.0
    odd_nodes: tuple[tuple[int, Node], ...] = ()
    placement: tuple[tuple[int, int], ...] = ()
    hosts: tuple[str, ...] = field(default=(), compare=False, repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    # Loading and saving.

    @classmethod
    def load(
        cls,
        path_or_preset: str | os.PathLike[str],
        ranks: int | None = None,
        gpu: str | None = None,
    ) -> "Topology":
        """Read a preset or a file.

        Args:
            path_or_preset: A preset ("h100", or "h100:4" for four nodes), or the path of a file
                with JSON, the output of `nvidia-smi topo -m`, or NCCL's XML.
            ranks: The job's world size. Every source but JSON is given as many nodes as the job
                needs, unless it has a suffix such as ":4".
            gpu: The GPU model that an nvidia-smi table shows, such as "gb200".

        Returns:
            The topology. Its `notes` say what had to be assumed.

        Raises:
            NimbleError: If the source is missing or invalid, or does not have `ranks` GPUs.
        """
        source = os.fspath(path_or_preset)
        shown = repr(source) if len(source) <= _MAX_PATH_IN_ERROR else reprlib.repr(source)
        try:
            topology = cls.from_dict(read(source, ranks, gpu))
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
        """Build a topology from the parsed JSON of a topology file.

        Args:
            document: A dict with the keys that docs/topology.md lists.

        Returns:
            The topology.

        Raises:
            NimbleError: If a key or a value is invalid.
        """
        return cls(**parse(document))

    def to_dict(self) -> dict[str, Any]:
        """Describe this topology as the contents of a topology file.

        Returns:
            A dict for `json.dump` or `from_dict`. It has the oldest format version that can express
            the topology, so that older releases can read as many files as possible.
        """
        added_in_version_2: dict[str, Any] = {}
        if self.domains:
            domains = {"of_node": list(self.domains), "taper": self.taper}
            added_in_version_2["nvlink_domains"] = domains
        if self.network != Network():
            added_in_version_2["network"] = network_to_dict(self.network)
        if self.odd_nodes:
            odd_nodes = {str(index): node_to_dict(node) for index, node in self.odd_nodes}
            added_in_version_2["odd_nodes"] = odd_nodes
        if self.placement:
            added_in_version_2["ranks"] = [f"node{node}.gpu{gpu}" for node, gpu in self.placement]
        if self.hosts:
            added_in_version_2["hosts"] = list(self.hosts)
        if self.notes:
            added_in_version_2["notes"] = list(self.notes)
        is_simple_node = not self.details and self.nvlink_kind in ("mesh", "switch")
        return {
            "version": 1 if is_simple_node and not added_in_version_2 else 2,
            "nodes": self.nodes,
            **node_to_dict(self.usual_node),
            "links": {name: format_rate(rate) for name, rate in self.overrides},
            **added_in_version_2,
        }

    # Where ranks are.

    @cached_property
    def usual_node(self) -> Node:
        """The description of every node that is not in `odd_nodes`."""
        return Node(
            self.gpus_per_node,
            self.nvlink_kind,
            self.nvlink_rate,
            self.nics_per_node,
            self.nic_rate,
            *self.details,
        )

    def node(self, node: int) -> Node:
        """Return the description of the node with this index."""
        return self._odd_nodes_by_index.get(node, self.usual_node)

    @property
    def ranks(self) -> int:
        """The number of ranks."""
        return len(self._rank_table) if self._rank_table else self.nodes * self.gpus_per_node

    @property
    def rails(self) -> int:
        """The number of rails in the usual node, which is 0 if it has no NICs."""
        return min(self.nics_per_node, len(self.usual_node.rails))

    def node_of(self, rank: int) -> int:
        """Return the index of a rank's node."""
        return self._rank_table[rank][0] if self._rank_table else rank // self.gpus_per_node

    def gpu_of(self, rank: int) -> int:
        """Return the index of a rank's GPU within its node."""
        return self._rank_table[rank][1] if self._rank_table else rank % self.gpus_per_node

    def ranks_on(self, node: int) -> list[int]:
        """Return the ranks of the node with this index, in ascending order."""
        if self._rank_table:
            return [rank for rank, (index, _) in enumerate(self._rank_table) if index == node]
        return list(range(node * self.gpus_per_node, (node + 1) * self.gpus_per_node))

    def rail_of(self, rank: int) -> int:
        """Return the index of a rank's rail, which is comparable across nodes.

        Rails are matched by their position in the node. If nodes have different numbers of rails,
        they are matched by the name of their first NIC instead.
        """
        node = self.node(self.node_of(rank))
        nics = node.nics_of(self.gpu_of(rank))
        if self._rail_names and nics:
            return self._rail_names.index(node.nic_name(nics[0]))
        return node.rails.index(nics)

    def domain_of(self, rank: int) -> int:
        """Return the number of a rank's NVLink domain."""
        return self.domains[self.node_of(rank)] if self.domains else self.node_of(rank)

    def island_of(self, rank: int) -> int:
        """Return the number of a rank's *island*, the unit that planning treats as one node.

        An island is a whole NVLink domain, or one node if domains are tapered.
        """
        return self.domain_of(rank) if self.taper == 1 else self.node_of(rank)

    # Which links a send crosses.

    def links(self, sender: int, receiver: int) -> tuple[Link, ...]:
        """List the links that one NCCL send crosses, including the NVLink hop of PXN.

        Args:
            sender: The sending rank.
            receiver: The receiving rank.

        Returns:
            The links in order from sender to receiver. There are none if the two are equal.
        """
        if self.domain_of(sender) == self.domain_of(receiver):
            return self.inside(sender, receiver)
        proxy = self.proxy(sender, self.rail_of(receiver), self.ranks_on(self.node_of(sender)))
        middle = self.between(self.leaf_of(proxy), self.leaf_of(receiver))
        return *self.inside(sender, proxy), *self.leaving(proxy), *middle, *self.arriving(receiver)

    def inside(self, sender: int, receiver: int) -> tuple[Link, ...]:
        """Return the NVLink or PCIe links of a send between two ranks of one NVLink domain."""
        if sender == receiver:
            return ()
        if not self.has_nvlink(sender, receiver):
            return *self._pcie(sender, "out"), *self._pcie(receiver, "in")
        node, receiver_node = self.node_of(sender), self.node_of(receiver)
        a, b = self.gpu_of(sender), self.gpu_of(receiver)
        if self.node(node).nvlink_kind != "switch":
            cable = f"node{node}.gpu{min(a, b)}-gpu{max(a, b)}"
            rate = self._rates.get(cable, self.node(node).nvlink_between(a, b))
            return (Link(f"node{node}.gpu{a}>gpu{b}", rate, network=False),)
        first = self._switch_port(node, a, "out")
        last = self._switch_port(receiver_node, b, "in")
        if node != receiver_node and self.taper > 1:
            return first, self._trunk(node, "out"), self._trunk(receiver_node, "in"), last
        return first, last

    def has_nvlink(self, a: int, b: int) -> bool:
        """Return whether NVLink connects two ranks. They must be in the same NVLink domain."""
        return self.node(self.node_of(a)).nvlink_between(self.gpu_of(a), self.gpu_of(b)) > 0

    def proxy(self, sender: int, rail: int, neighbours: Iterable[int]) -> int:
        """Find the rank whose NIC carries a send to another node.

        Args:
            sender: The sending rank.
            rail: The receiver's rail.
            neighbours: The ranks of the sender's node that PXN may use.

        Returns:
            With PXN, the first of `neighbours` that is on `rail` and has NVLink to the sender (on
            a "rail" network, PCIe serves too). Otherwise the sender itself.
        """
        if not self.network.pxn or self.rail_of(sender) == rail:
            return sender
        needs_proxy = self.network.kind == "rail"
        for rank in neighbours:
            if self.rail_of(rank) == rail and (needs_proxy or self.has_nvlink(sender, rank)):
                return rank
        return sender

    def leaving(self, rank: int) -> tuple[Link, ...]:
        """Return the links from a rank to the network: its PCIe slot, if modelled, and its NIC."""
        return *self._pcie(rank, "out"), self.nic(rank, "out")

    def arriving(self, rank: int) -> tuple[Link, ...]:
        """Return the links from the network to a rank: its NIC and, if modelled, its PCIe slot."""
        return self.nic(rank, "in"), *self._pcie(rank, "in")

    def nic(self, rank: int, way: str) -> Link:
        """Describe a rank's NICs as one link.

        Args:
            rank: The rank.
            way: The direction: "out" to the network, or "in" from it.

        Returns:
            A link with a name such as "node0.nic2 out", or "node0.nic0+nic1 out" for several NICs.
        """
        index = self.node_of(rank)
        node = self.node(index)
        nics = [f"nic{nic}" for nic in node.nics_of(self.gpu_of(rank))]
        # A GPU stripes evenly over its NICs, so all run at the rate of the slowest.
        slowest = min(self._rates.get(f"node{index}.{nic}", node.nic_rate) for nic in nics)
        return Link(f"node{index}.{'+'.join(nics)} {way}", slowest * len(nics), network=True)

    def leaf_of(self, rank: int) -> str:
        """Name the leaf switch or dragonfly group of a rank's NIC, or return "" if it has none."""
        return self.network.leaf_of(self.node_of(rank), self.rail_of(rank))

    def between(self, leaf: str, other: str) -> tuple[Link, ...]:
        """Return the links from the switch `leaf` to the switch `other`, named as by `leaf_of`."""
        if leaf == other:
            return ()
        if self.network.kind == "dragonfly":
            link = Link(f"{leaf}>{other}", self.network.rate, network=True)
            return (link._replace(rate=self._rates.get(link.cable, link.rate)),)
        return self.uplink(leaf, "up"), self.uplink(other, "down")

    def uplink(self, leaf: str, way: str) -> Link:
        """Return the link between a leaf switch and the spine. `way` is "up" or "down"."""
        rail_sizes = [len(nics) for nics in self.usual_node.rails]
        nics_per_node = max(rail_sizes) if self.network.kind == "rail_spine" else sum(rail_sizes)
        num_nodes = self.network.nodes_per_group or self.nodes
        total_nic_rate = num_nodes * nics_per_node * self.nic_rate
        rate = self._rates.get(leaf, total_nic_rate / self.network.oversubscription)
        return Link(f"{leaf} {way}", rate, network=True)

    # Variants of a topology.

    def for_round_trips(self) -> "Topology":
        """Return the topology for planning a schedule that combine or backward runs in reverse.

        With PXN, a direct send uses the receiver's rail, so its reverse uses the sender's rail. The
        result has PXN off, which charges the send to both rails and so covers either direction.
        """
        kind = "flat" if self.network.kind == "rail" else self.network.kind
        return replace(self, network=replace(self.network, kind=kind, pxn=False))

    def of_ranks(self, ranks: Sequence[int]) -> "Topology":
        """Restrict the topology to some of its ranks.

        Args:
            ranks: The global ranks to keep.

        Returns:
            The same cluster, in which rank i is on the GPU of `ranks[i]`.
        """
        if list(ranks) == list(range(self.ranks)):
            return self
        return replace(self, placement=tuple((self.node_of(r), self.gpu_of(r)) for r in ranks))

    def scaled(self, factor: float) -> "Topology":
        """Return the same cluster with every link `factor` times as fast."""

        def scale(node: Node) -> Node:
            return replace(
                node,
                nvlink_rate=node.nvlink_rate * factor,
                nic_rate=node.nic_rate * factor,
                pcie_rate=node.pcie_rate * factor,
            )

        return replace(
            self,
            nvlink_rate=self.nvlink_rate * factor,
            nic_rate=self.nic_rate * factor,
            details=scale(self.usual_node).details if self.details else (),
            overrides=tuple((name, rate * factor) for name, rate in self.overrides),
            network=replace(self.network, rate=self.network.rate * factor),
            odd_nodes=tuple((index, scale(node)) for index, node in self.odd_nodes),
        )

    def __str__(self) -> str:
        """Summarise the topology in one line."""
        node = self.usual_node
        parts = [f"{self.nodes} × {self.gpus_per_node} GPUs"]
        if node.gpus > 1 and node.nvlink_pairs:
            parts.append(f"NVLink {node.nvlink_kind} at {format_bytes(node.nvlink_rate)}/s")
        if self.domains:
            taper = f", tapered {self.taper:g}:1" if self.taper > 1 else ""
            parts.append(f"{len(set(self.domains))} NVLink domain(s){taper}")
        if node.pcie_rate:
            parts.append(f"PCIe at {format_bytes(node.pcie_rate)}/s")
        if self.nodes > 1 and node.nics:
            num_used = sum(map(len, node.rails))
            nics = "1 NIC" if num_used == 1 else f"{num_used} NICs"
            parts.append(f"{nics} a node at {format_bytes(node.nic_rate)}/s")
        if self.nodes > 1 and self.network.kind != "flat":
            parts.append(f"a {self.network.kind} network")
        if self.odd_nodes:
            parts.append(f"{len(self.odd_nodes)} node(s) that differ")
        for name, rate in self.overrides[:_MAX_OVERRIDES_IN_SUMMARY]:
            parts.append(f"{name} at {format_bytes(rate)}/s")
        if len(self.overrides) > _MAX_OVERRIDES_IN_SUMMARY:
            parts.append(f"{len(self.overrides) - _MAX_OVERRIDES_IN_SUMMARY} more")
        return ", ".join(parts)

    @cached_property
    def _rates(self) -> dict[str, float]:
        """`overrides` as a dict."""
        return dict(self.overrides)

    @cached_property
    def _odd_nodes_by_index(self) -> dict[int, Node]:
        return dict(self.odd_nodes)

    @cached_property
    def _rank_table(self) -> tuple[tuple[int, int], ...]:
        """The (node, GPU) of each rank, or () if division by `gpus_per_node` gives them."""
        if self.placement or not self.odd_nodes:
            return self.placement
        return tuple((n, gpu) for n in range(self.nodes) for gpu in range(self.node(n).gpus))

    @cached_property
    def _rail_names(self) -> list[str]:
        """The name of each rail's first NIC, or [] if rails are matched by position."""
        nodes = [self.usual_node, *self._odd_nodes_by_index.values()]
        if len({len(node.rails) for node in nodes}) == 1:
            return []
        names = (node.nic_name(nics[0]) for node in nodes for nics in node.rails if nics)
        return list(dict.fromkeys(names))

    def _switch_port(self, node: int, gpu: int, direction: str) -> Link:
        """Return the link between a GPU and its NVSwitch."""
        return self._local_link(f"node{node}.gpu{gpu}", direction, self.node(node).nvlink_rate)

    def _trunk(self, node: int, direction: str) -> Link:
        """Return the link between a node and the rest of its tapered NVLink domain."""
        untapered_rate = self.node(node).gpus * self.node(node).nvlink_rate
        return self._local_link(f"node{node}.trunk", direction, untapered_rate / self.taper)

    def _pcie(self, rank: int, direction: str) -> tuple[Link, ...]:
        """Return the link of a rank's PCIe slot, or no link if PCIe is not modelled."""
        node = self.node_of(rank)
        rate = self.node(node).pcie_rate
        if not rate:
            return ()
        return (self._local_link(f"node{node}.pcie{self.gpu_of(rank)}", direction, rate),)

    def _local_link(self, cable: str, direction: str, usual_rate: float) -> Link:
        """Return one direction of an NVLink or PCIe cable, at its overridden rate if it has one."""
        return Link(f"{cable} {direction}", self._rates.get(cable, usual_rate), network=False)
