"""Turns the description of a host into the Node that the planner uses.

No source gives every fact. Each gap is filled with a cautious guess, which does not promise more
bandwidth than such a machine usually has, and each guess gets a note for the user. Notes are saved
in topology files and recordings.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from nimble_moe.topology.devices import Nic, PathType
from nimble_moe.topology.host import DEFAULT_NIC_RATE, HostInfo
from nimble_moe.topology.nic_choice import NicChoice, choose_nics
from nimble_moe.topology.node import Node
from nimble_moe.topology.rates import format_bytes, format_rate

_DEFAULT_PCIE_RATE = 25e9  # generation 4, sixteen lanes
_GIGABIT = 1e9 / 8
_MAX_NAMES_IN_NOTE = 8


class InferredNode(NamedTuple):
    """A host as one node of a topology document."""

    node: Node
    overrides: dict[str, float]  # links whose rate is not the node's usual one, such as "nic1"
    pxn: bool  # whether NCCL moves a send to the receiver's rail first
    notes: list[str]  # what was assumed or left out


def infer_node(host: HostInfo, needs_nics: bool) -> InferredNode:
    """Work out a host's NVLink layout, and the NICs and rates that its GPUs send with.

    Args:
        host: What is known about the host.
        needs_nics: Whether the cluster has other nodes. If so, a host with no usable RDMA NIC is
            given one NIC, which stands for its TCP interface.
    """
    node, overrides, nvlink_notes = _infer_nvlink(host)
    notes = [*host.notes, *_unused_nic_notes(host.nics), *nvlink_notes]
    if all(nic.unused_because for nic in host.nics):
        if needs_nics:
            notes.append("No RDMA NIC is usable, so all GPUs are assumed to share one of 100 Gb/s.")
            node = replace(node, nics=1, nic_rate=DEFAULT_NIC_RATE)
        return InferredNode(node, overrides, pxn=False, notes=notes)

    with_rates = [nic._replace(rate=nic.rate or host.typical_nic_rate) for nic in host.nics]
    choice = choose_nics(replace(host, nics=with_rates))
    known_rates = {f"nic{i}": host.nics[i].rate for i in sorted(set().union(*choice.rails))}
    # A GPU's NICs share the typical rate, rounded to whole Gb/s.
    share = host.typical_nic_rate / min(map(len, choice.rails))
    guess = max(round(share / _GIGABIT), 1) * _GIGABIT
    if not all(known_rates.values()):
        notes.append(f"NICs are assumed to carry {format_rate(guess, bits=True)}.")
    nic_rate, nic_overrides = _split_off_overrides(
        {name: rate or guess for name, rate in known_rates.items()}
    )
    node = replace(
        node,
        nics=len(host.nics),
        nic_rate=nic_rate,
        nics_of_gpu=tuple(choice.rails),
        nic_names=tuple(nic.name for nic in host.nics),
    )
    notes += _nic_choice_notes(host, choice, nic_rate)
    return InferredNode(node, overrides | nic_overrides, choice.pxn, notes)


def _infer_nvlink(host: HostInfo) -> tuple[Node, dict[str, float], list[str]]:
    """Return the host as a Node without NICs, the NVLinks that have another rate, and notes."""
    num_gpus = len(host.gpus)
    if all(gpu.switch_links for gpu in host.gpus):
        rate, overrides = _split_off_overrides(
            {f"gpu{i}": gpu.switch_links * host.link_rate for i, gpu in enumerate(host.gpus)}
        )
        return Node(num_gpus, "switch", rate, nics=0, nic_rate=0.0), overrides, []

    pairs = tuple(
        (a, b, num_links)
        for a, gpu in enumerate(host.gpus)
        for b, num_links in sorted(gpu.peer_links.items())
        if a < b
    )
    if pairs and len(pairs) == num_gpus * (num_gpus - 1) // 2:
        rate, overrides = _split_off_overrides(
            {f"gpu{a}-gpu{b}": num_links * host.link_rate for a, b, num_links in pairs}
        )
        return Node(num_gpus, "mesh", rate, nics=0, nic_rate=0.0), overrides, []

    # Some or all pairs of GPUs have only PCIe.
    notes = []
    if not host.pcie_rate:
        notes.append(f"PCIe is assumed to carry {format_bytes(_DEFAULT_PCIE_RATE)}/s.")
    if not host.link_rate:
        notes.append("Nothing is said of NVLink, so GPUs are assumed to talk over PCIe.")
    kind_without_pairs = "none" if host.link_rate else "unknown"
    node = Node(
        num_gpus,
        nvlink_kind="partial" if pairs else kind_without_pairs,
        nvlink_rate=host.link_rate if pairs else 0.0,
        nics=0,
        nic_rate=0.0,
        pairs=pairs,
        pcie_rate=host.pcie_rate or _DEFAULT_PCIE_RATE,
    )
    return node, {}, notes


def _split_off_overrides(rates: dict[str, float]) -> tuple[float, dict[str, float]]:
    """Return the most common rate (the higher one in a tie), and the links that differ from it."""
    counts = Counter(rates.values())
    usual = max(counts, key=lambda rate: (counts[rate], rate))
    return usual, {name: rate for name, rate in rates.items() if rate != usual}


def _unused_nic_notes(nics: list[Nic]) -> list[str]:
    """Return one note for each reason for which NICs are unused."""
    names_by_reason: dict[str, list[str]] = {}
    for nic in nics:
        if nic.unused_because:
            names_by_reason.setdefault(nic.unused_because, []).append(nic.name)
    notes = []
    for reason, names in names_by_reason.items():
        subject = f"Each of {_join_names(names)}" if len(names) > 1 else names[0]
        notes.append(f"{subject} is left out: {reason}.")
    return notes


def _nic_choice_notes(host: HostInfo, choice: NicChoice, usual_rate: float) -> list[str]:
    """Note each slow NIC that NCCL avoids, and each GPU whose rail differs from NCCL's choice."""
    notes = []
    used = set().union(*choice.by_nccl)
    for i, nic in enumerate(host.nics):
        is_avoided = i not in used and not nic.unused_because and 0 < nic.rate < usual_rate
        if is_avoided and any(gpu.nic_paths[i] <= PathType.PXB for gpu in host.gpus):
            rate = format_rate(nic.rate, bits=True)
            notes.append(f"NCCL avoids {nic.name}, which has only {rate}.")
    differing = [f"GPU {i}" for i, nics in enumerate(choice.by_nccl) if nics != choice.rails[i]]
    if differing:
        notes.append(
            f"NCCL stripes {_join_names(differing)} over NICs that other GPUs use too. Plans "
            "assume one rail for each GPU, so a slow NIC may be misnamed."
        )
    return notes


def _join_names(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES_IN_NOTE])
    num_omitted = len(names) - _MAX_NAMES_IN_NOTE
    return f"{text} and {num_omitted} more" if num_omitted > 0 else text
