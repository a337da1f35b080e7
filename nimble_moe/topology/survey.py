"""What is known of one machine, from NVML, `nvidia-smi topo -m` or NCCL's XML, and what follows.

No source tells everything. Each gap is filled with the choice that cannot promise too much, and
gets a note.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import Gpu, Nic, PathType
from nimble_moe.topology.document import MOST_PER_NODE
from nimble_moe.topology.nccl_settings import NicRules
from nimble_moe.topology.nic_choice import NicChoice, choose_nics
from nimble_moe.topology.node import Node
from nimble_moe.topology.rates import format_bytes, write_rate

_PCIE_RATE = 25e9  # generation 4, sixteen lanes
_NIC_RATE = 12.5e9  # 100 Gb/s
_GIGABIT = 1e9 / 8


class SurveyedNode(NamedTuple):
    node: Node
    links: dict[str, float]  # those whose rate differs from the node's usual one
    pxn: bool
    notes: list[str]  # what was assumed


@dataclass(frozen=True)
class Survey:
    gpus: list[Gpu]
    nics: list[Nic]
    link_rate: float  # of one NVLink, or 0 if the source does not tell of NVLink
    pcie_rate: float = 0.0
    usual_nic_rate: float = _NIC_RATE  # of the NICs that such a GPU is sold with, together
    notes: tuple[str, ...] = ()
    c2c: bool = False  # the GPUs reach a Grace CPU by NVLink
    rules: NicRules = field(default_factory=NicRules)
    host: str = field(default="", compare=False)
    domain: str = ""  # the same for hosts that NVLink joins

    def node(self, needs_nics: bool) -> SurveyedNode:
        links: dict[str, float] = {}
        notes = [*self.notes, *self._left_out()]
        node = self._nvlink(links, notes)
        if all(nic.unused_because for nic in self.nics):
            if needs_nics:
                notes.append(
                    "No RDMA NIC is usable, so all GPUs are assumed to share one of 100 Gb/s."
                )
                node = replace(node, nics=1, nic_rate=_NIC_RATE)
            return SurveyedNode(node, links, False, notes)

        rated = [nic._replace(rate=nic.rate or self.usual_nic_rate) for nic in self.nics]
        choice = choose_nics(self.gpus, rated, self.rules, self.pcie_rate, self.c2c)
        rates = {f"nic{i}": self.nics[i].rate for i in sorted(set().union(*choice.rails))}
        share = self.usual_nic_rate / min(map(len, choice.rails))
        assumed = max(round(share / _GIGABIT), 1) * _GIGABIT
        if not all(rates.values()):
            notes.append(f"NICs are assumed to carry {write_rate(assumed, True)}.")
        node = replace(
            node,
            nics=len(self.nics),
            nic_rate=_usual({name: rate or assumed for name, rate in rates.items()}, links),
            nics_of_gpu=tuple(choice.rails),
            nic_names=tuple(nic.name for nic in self.nics),
        )
        return SurveyedNode(node, links, choice.pxn, notes + self._surprises(choice, node.nic_rate))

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

    def _left_out(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for nic in self.nics:
            if nic.unused_because:
                by_reason.setdefault(nic.unused_because, []).append(nic.name)
        return [
            f"{'Each of ' * (len(names) > 1)}{_listed(names)} is left out: {reason}."
            for reason, names in by_reason.items()
        ]

    def _surprises(self, choice: NicChoice, usual_rate: float) -> list[str]:
        """Where NCCL avoids a NIC that is next to a GPU, and where the plan departs from NCCL."""
        used = set().union(*choice.by_nccl)
        notes = [
            f"NCCL avoids {nic.name}, which has only {write_rate(nic.rate, True)}."
            for i, nic in enumerate(self.nics)
            if i not in used and not nic.unused_because and 0 < nic.rate < usual_rate
            if any(gpu.paths[i] <= PathType.PXB for gpu in self.gpus)
        ]
        if cut := [i for i, own in enumerate(choice.by_nccl) if own != choice.rails[i]]:
            notes.append(
                f"NCCL stripes {_listed(f'GPU {i}' for i in cut)} over NICs that other GPUs use "
                "too. Plans assume one rail for each GPU, so a slow NIC may be misnamed."
            )
        return notes


def check_counts(gpus: int, nics: int) -> None:
    if max(gpus, nics) > MOST_PER_NODE:
        raise NimbleError(f"A node may have at most {MOST_PER_NODE} GPUs, and as many NICs.")


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _usual(rates: dict[str, float], others: dict[str, float]) -> float:
    """The commonest rate. Those that differ are added to `others`."""
    usual = max((count, rate) for rate, count in Counter(rates.values()).items())[1]
    others |= {name: rate for name, rate in rates.items() if rate != usual}
    return usual
