"""The topology of a running job, put together from what each rank sees of its own GPU.

A rank reports no other GPU, since a container may show it none. Every rank then builds the same
topology from the same reports.
"""

import os
import socket
from collections import Counter
from contextlib import suppress
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology import nccl_xml, nvml, reader, sysfs
from nimble_moe.topology.document import FORMAT_VERSION, write_node
from nimble_moe.topology.model import Topology
from nimble_moe.topology.survey import NETWORK_NOTE, Gpu, Nic, Survey, nearness

Report = dict[str, Any]  # plain JSON
_VIRTUAL_TOPOLOGY = "var/run/nvidia-topologyd/virtualTopology.xml"  # where NCCL looks by default


def this_machine() -> Topology:
    reports = [_report(handle) for handle in nvml.visible_handles()]
    if not reports:
        raise NimbleError("NVML shows no GPU")
    return assemble(sorted(reports, key=lambda report: report["card"]["bus"]))


def report(uuid: str) -> Report:
    """What a rank on that GPU sees, or why it sees nothing."""
    try:
        return _report(nvml.handle_of(uuid))
    except Exception as error:  # the other ranks are waiting for an answer, whatever it is
        return {"failure": str(error)[:200] or type(error).__name__}


def _report(handle: Any) -> Report:
    card, ports, known = nvml.read_card(handle), sysfs.ports(), _virtual_places()
    if not all(bus in known for bus in (card.bus, *(p.bus for p in ports if not p.unused_because))):
        known = {}
    buses = [card.bus, *(port.bus for port in ports)]
    here, *there = (known.get(bus) or sysfs.place_of(bus) for bus in buses)
    boot = sysfs.read(sysfs.ROOT / "proc/sys/kernel/random/boot_id")
    pxn_off = (
        os.environ.get("NCCL_PXN_DISABLE") == "1" or os.environ.get("NCCL_P2P_PXN_LEVEL") == "0"
    )
    no_nvlink = os.environ.get("NCCL_P2P_DISABLE") == "1"
    return {
        "host": socket.gethostname(),
        # Ranks share a node if NCCL thinks so: only then does it send over NVLink.
        "node": os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot,
        "card": (card._replace(links={}, domain="") if no_nvlink else card)._asdict(),
        "nics": {
            port.name: [port.rate, port.unused_because, nearness(here, place)]
            for port, place in zip(ports, there, strict=True)
        },
        "pxn": not pxn_off,
    }


def _virtual_places() -> dict[str, tuple[str, ...]]:
    """A virtual machine's PCI tree is flat, and its real one is in a file for NCCL."""
    with suppress(NimbleError):
        path = os.environ.get("NCCL_TOPO_FILE") or str(sysfs.ROOT / _VIRTUAL_TOPOLOGY)
        return nccl_xml.places(reader.read_text(path))
    return {}


def assemble(reports: list[Report]) -> Topology:
    """The topology in which rank r is the one that made `reports[r]`."""
    for failure in (each["failure"] for each in reports if "failure" in each):
        raise NimbleError(failure)
    hosts: dict[str, list[Report]] = {}
    for each in reports:
        hosts.setdefault(each["node"], []).append(each)
    machines = [sorted(on, key=lambda each: each["card"]["bus"]) for on in hosts.values()]
    places = {
        (each["node"], each["card"]["bus"]): (node, gpu)
        for node, machine in enumerate(machines)
        for gpu, each in enumerate(machine)
    }
    if len(places) < len(reports):
        raise NimbleError("several ranks are on one GPU; call torch.cuda.set_device first")

    found = [_survey(machine).node(needs_nics=len(machines) > 1) for machine in machines]
    nodes = [node for node, _, _ in found]
    usual = Counter(nodes).most_common(1)[0][0]
    names = [machine[0]["host"] for machine in machines]
    placement = [places[each["node"], each["card"]["bus"]] for each in reports]
    document = {
        "version": FORMAT_VERSION,
        "nodes": len(nodes),
        **write_node(usual),
        "odd_nodes": {str(i): write_node(node) for i, node in enumerate(nodes) if node != usual},
        "links": {
            f"node{i}.{k}": rate for i, each in enumerate(found) for k, rate in each[1].items()
        },
        "network": {"pxn": all(each["pxn"] for each in reports)},
        "hosts": names,
        "notes": _notes(names, [notes for _, _, notes in found]),
    }
    if placement != sorted(placement):
        document["ranks"] = [f"node{node}.gpu{gpu}" for node, gpu in placement]
    fabrics = [machine[0]["card"]["domain"] or i for i, machine in enumerate(machines)]
    if len(set(fabrics)) < len(fabrics) and all(node.nvlink_kind == "switch" for node in nodes):
        document["nvlink_domains"] = {"of_node": [fabrics.index(each) for each in fabrics]}
    return Topology.from_dict(document)


def _survey(machine: list[Report]) -> Survey:
    nics: dict[str, Nic] = {}
    for each in machine:  # containers on one host may each have other NICs
        for name, (rate, unused_because, _) in each["nics"].items():
            if name not in nics or not unused_because:
                nics[name] = Nic(name, rate, unused_because)
    cards = [nvml.Card(**each["card"]) for each in machine]
    gpus = []
    for card, each in zip(cards, machine, strict=True):
        usable = {name: near for name, (_, unused, near) in each["nics"].items() if not unused}
        peers = {i: card.links[peer.bus] for i, peer in enumerate(cards) if peer.bus in card.links}
        near = tuple(usable.get(name, -1) for name in nics)
        gpus.append(Gpu(near, card.links.get(nvml.SWITCH, 0), peers))
    slowest_slot = min(card.pcie_rate for card in cards)
    return Survey(gpus, list(nics.values()), cards[0].link_rate, slowest_slot)


def _notes(hosts: list[str], notes: list[list[str]]) -> list[str]:
    """Each note once, with its host unless it holds for all."""
    holders: dict[str, list[str]] = {}
    for host, own in zip(hosts, notes, strict=True):
        for note in own:
            holders.setdefault(note, []).append(host)
    listed = [
        note if len(on) == len(hosts) else f"On {on[0]}{' and others' * (len(on) > 1)}: {note}"
        for note, on in holders.items()
    ]
    return listed + [NETWORK_NOTE] * (len(hosts) > 1)
