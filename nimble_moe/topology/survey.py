"""What is known of one machine, from NVML, `nvidia-smi topo -m` or NCCL's XML, and what follows.

No source tells everything. Each gap is filled with the choice that cannot promise too much, and
gets a note.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document import FORMAT_VERSION, MOST_PER_NODE, write_node
from nimble_moe.topology.node import Node, deal
from nimble_moe.topology.rates import format_bytes, write_rate

_PCIE_RATE = 25e9  # generation 4, sixteen lanes
_NIC_RATE = 12.5e9  # 100 Gb/s


@dataclass(frozen=True)
class Gpu:
    nearness: tuple[int, ...]  # to each NIC. More is nearer.
    switch_links: int = 0
    peer_links: dict[int, int] = field(default_factory=dict)  # to other GPUs, by their index


@dataclass(frozen=True)
class Nic:
    name: str
    rate: float = 0.0  # 0 if it is not known
    unused_because: str = ""


@dataclass(frozen=True)
class Survey:
    gpus: list[Gpu]
    nics: list[Nic]
    link_rate: float  # of one NVLink, or 0 if the source does not tell of NVLink
    pcie_rate: float = 0.0
    usual_nic_rate: float = _NIC_RATE
    notes: tuple[str, ...] = ()

    def cluster(self, nodes: int) -> dict[str, Any]:
        """A topology document of so many such machines."""
        node, links, notes = self.node(needs_nics=nodes > 1)
        return {
            "version": FORMAT_VERSION,
            "nodes": nodes,
            **write_node(node),
            "links": {
                f"node{n}.{name}": rate for n in range(nodes) for name, rate in links.items()
            },
            "network": {"pxn": True},
            "notes": [*notes, NETWORK_NOTE] if nodes > 1 else notes,
        }

    def node(self, needs_nics: bool) -> tuple[Node, dict[str, str], list[str]]:
        """The node, the rates of links that differ from its usual ones, and what was assumed."""
        if not self.gpus:
            raise NimbleError("It lists no GPU.")
        if max(len(self.gpus), len(self.nics)) > MOST_PER_NODE:
            raise NimbleError(f"A node may have at most {MOST_PER_NODE} GPUs, and as many NICs.")
        links: dict[str, float] = {}
        notes = list(self.notes)
        node = self._with_nics(self._nvlink(links, notes), links, notes, needs_nics)
        return node, {name: write_rate(rate) for name, rate in links.items()}, notes

    def _nvlink(self, links: dict[str, float], notes: list[str]) -> Node:
        count, rate = len(self.gpus), self.link_rate
        if all(gpu.switch_links for gpu in self.gpus):
            ports = {f"gpu{i}": gpu.switch_links * rate for i, gpu in enumerate(self.gpus)}
            return Node(count, "switch", _usual(ports, links), 0, 0.0)
        pairs = [
            (a, b, wires)
            for a, gpu in enumerate(self.gpus)
            for b, wires in sorted(gpu.peer_links.items())
            if a < b
        ]
        if pairs and len(pairs) == count * (count - 1) // 2:
            rates = {f"gpu{a}-gpu{b}": wires * rate for a, b, wires in pairs}
            return Node(count, "mesh", _usual(rates, links), 0, 0.0)
        if not self.pcie_rate:
            notes.append(f"PCIe is assumed to carry {format_bytes(_PCIE_RATE)}/s.")
        if not rate:
            notes.append("Nothing is said of NVLink, so GPUs are assumed to talk over PCIe.")
        kind, rate = ("partial", rate) if pairs else ("none" if rate else "unknown", 0.0)
        return Node(count, kind, rate, 0, 0.0, tuple(pairs), self.pcie_rate or _PCIE_RATE)

    def _with_nics(
        self, node: Node, links: dict[str, float], notes: list[str], needed: bool
    ) -> Node:
        notes += [
            f"{n.name} is left out: {n.unused_because}." for n in self.nics if n.unused_because
        ]
        usable = [i for i, nic in enumerate(self.nics) if not nic.unused_because]
        if not usable and needed:
            notes.append("No RDMA NIC is usable, so all GPUs are assumed to share one of 100 Gb/s.")
            return replace(node, nics=1, nic_rate=_NIC_RATE)
        if not usable:
            return node
        of_gpu = self._rails(usable)
        rates = {f"nic{i}": self.nics[i].rate for i in sorted(set().union(*of_gpu))}
        if not all(rates.values()):
            notes.append(f"NICs are assumed to carry {write_rate(self.usual_nic_rate, True)}.")
        rate = _usual({name: rate or self.usual_nic_rate for name, rate in rates.items()}, links)
        names = tuple(nic.name for nic in self.nics)
        return replace(node, nics=len(names), nic_rate=rate, nics_of_gpu=of_gpu, nic_names=names)

    def _rails(self, usable: list[int]) -> tuple[tuple[int, ...], ...]:
        """As NCCL does, a GPU takes its nearest NICs, and GPUs that are equally near share them.

        The best placed choose first. A GPU that finds its nearest all taken joins the rail with
        the fewest GPUs, so storage and management NICs, which are near to none, stay out.
        """
        rivals: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for index, gpu in enumerate(self.gpus):
            best = max((gpu.nearness[i], self.nics[i].rate) for i in usable)
            # Under one PCIe switch, a NIC that has trained down is still used.
            nearest = [i for i in usable if gpu.nearness[i] == best[0]]
            fast = [i for i in nearest if best[0] > SAME_BRIDGE or self.nics[i].rate == best[1]]
            rivals.setdefault((-best[0], tuple(fast)), []).append(index)
        of_gpu: dict[int, tuple[int, ...]] = {}
        for (_, nics), gpus in sorted(rivals.items()):
            if free := [nic for nic in nics if all(nic not in own for own in of_gpu.values())]:
                of_gpu |= zip(gpus, deal(len(gpus), free), strict=True)
                continue
            for index in gpus:
                users = Counter(own for own in of_gpu.values() if set(own) & set(nics))
                of_gpu[index] = min(users, key=lambda own: (users[own] / len(own), own))
        return tuple(of_gpu[index] for index in range(len(self.gpus)))


NETWORK_NOTE = "The switches between nodes cannot be seen, and are assumed not to block."
# A device's place is its NUMA node, its host bridge, and the PCIe bridges down from there.
SAME_NUMA_NODE, SAME_BRIDGE = 1, 2


def nearness(place: Sequence[str], other: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, place, other))))


def nvlink_rate(sm: int) -> float:
    """Of one link in one direction, from the GPU's compute capability."""
    return 50e9 if sm >= 100 else 14e9 if sm == 86 else 20e9 if sm < 70 else 25e9


def pcie_rate(gigatransfers: float, lanes: int) -> float:
    """With the 20% or so that packet headers take."""
    return gigatransfers * lanes * 1e8


def _usual(rates: dict[str, float], others: dict[str, float]) -> float:
    """The commonest rate. Those that differ are added to `others`."""
    usual = max(set(rates.values()), key=lambda rate: ([*rates.values()].count(rate), rate))
    others |= {name: rate for name, rate in rates.items() if rate != usual}
    return usual
