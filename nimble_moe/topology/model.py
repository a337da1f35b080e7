"""A cluster as the planner sees it: which links a send crosses, and how fast they are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology import reader
from nimble_moe.topology.rates import format_bytes


class Link(NamedTuple):
    """One direction of an NVLink or a NIC, as "node0.gpu1>gpu2" or "node1.nic0 in"."""

    name: str
    rate: float  # bytes a second
    network: bool


@dataclass(frozen=True)
class Topology:
    """Equal nodes on a non-blocking network. Build one with `load` or `from_dict`.

    Global rank r is GPU `r % gpus_per_node` of node `r // gpus_per_node`. A rail is a NIC with the
    GPUs that share it or, where NICs outnumber GPUs, a GPU with the NICs that it stripes over.
    """

    nodes: int
    gpus_per_node: int
    nvlink_kind: str
    nvlink_rate: float
    nics_per_node: int
    nic_rate: float
    overrides: tuple[tuple[str, float], ...] = ()

    @classmethod
    def load(cls, path_or_preset: str | os.PathLike[str], ranks: int | None = None) -> "Topology":
        """A preset ("h100", or "h100:4" for four nodes) or a JSON file.

        With `ranks`, the size of the job, a preset takes as many nodes as that needs, and a
        topology of another size is refused.
        """
        source = os.fspath(path_or_preset)
        try:
            topology = cls.from_dict(reader.read(source, ranks))
        except NimbleError as error:
            raise NimbleError(f"Topology {source!r}: {error}") from None
        if ranks is not None and ranks != topology.ranks:
            raise NimbleError(
                f"Topology {source!r} does not fit: it has {topology.ranks} GPUs "
                f"({topology.nodes} × {topology.gpus_per_node}) and the job has {ranks} ranks. "
                "Set NIMBLE_TOPOLOGY to a topology of the whole job."
            )
        return topology

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Topology":
        """From the contents of a topology file."""
        return cls(**reader.parse(document))

    def to_dict(self) -> dict[str, Any]:
        """The contents of a topology file that loads as this topology."""
        document: dict[str, Any] = {
            "version": reader.FORMAT_VERSION,
            "nodes": self.nodes,
            "gpus_per_node": self.gpus_per_node,
        }
        if self.nvlink_rate:
            document["nvlink"] = {"kind": self.nvlink_kind, "bandwidth": f"{self.nvlink_rate} B/s"}
        if self.nic_rate:
            document["nics"] = {"per_node": self.nics_per_node, "bandwidth": f"{self.nic_rate} B/s"}
        return document | {"links": {name: f"{rate} B/s" for name, rate in self.overrides}}

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def rails(self) -> int:
        return min(self.nics_per_node, self.gpus_per_node)

    def node_of(self, rank: int) -> int:
        return rank // self.gpus_per_node

    def gpu_of(self, rank: int) -> int:
        return rank % self.gpus_per_node

    def rail_of(self, rank: int) -> int:
        return self.gpu_of(rank) * self.rails // self.gpus_per_node

    def links(self, sender: int, receiver: int) -> tuple[Link, ...]:
        """The links that one send between two global ranks crosses."""
        if sender == receiver:
            return ()
        node, a, b = self.node_of(sender), self.gpu_of(sender), self.gpu_of(receiver)
        if node != self.node_of(receiver):
            return self.nic(sender, "out"), self.nic(receiver, "in")
        if self.nvlink_kind == "switch":
            return self._port(node, a, "out"), self._port(node, b, "in")
        rate = self._rates.get(f"node{node}.gpu{min(a, b)}-gpu{max(a, b)}", self.nvlink_rate)
        return (Link(f"node{node}.gpu{a}>gpu{b}", rate, network=False),)

    def scaled(self, factor: float) -> "Topology":
        """The same cluster with every link `factor` times as fast."""
        return replace(
            self,
            nvlink_rate=self.nvlink_rate * factor,
            nic_rate=self.nic_rate * factor,
            overrides=tuple((name, rate * factor) for name, rate in self.overrides),
        )

    def __str__(self) -> str:
        parts = [f"{self.nodes} × {self.gpus_per_node} GPUs"]
        if self.gpus_per_node > 1:
            parts.append(f"NVLink {self.nvlink_kind} at {format_bytes(self.nvlink_rate)}/s")
        if self.nodes > 1:
            nics = "1 NIC" if self.nics_per_node == 1 else f"{self.nics_per_node} NICs"
            parts.append(f"{nics} a node at {format_bytes(self.nic_rate)}/s")
        parts += [f"{name} at {format_bytes(rate)}/s" for name, rate in self.overrides]
        return ", ".join(parts)

    @cached_property
    def _rates(self) -> dict[str, float]:
        return dict(self.overrides)

    def _port(self, node: int, gpu: int, way: str) -> Link:
        name = f"node{node}.gpu{gpu}"
        return Link(f"{name} {way}", self._rates.get(name, self.nvlink_rate), network=False)

    def nic(self, rank: int, way: str) -> Link:
        """The rank's way "out" to the network, or "in" from it."""
        node, rail = f"node{self.node_of(rank)}", self.rail_of(rank)
        count = self.nics_per_node
        nics = [f"nic{nic}" for nic in range(count) if nic * self.rails // count == rail]
        # A GPU stripes evenly over its NICs, so the slowest sets the pace of them all.
        slowest = min(self._rates.get(f"{node}.{nic}", self.nic_rate) for nic in nics)
        return Link(f"{node}.{'+'.join(nics)} {way}", slowest * len(nics), network=True)
