"""The topology of a running job, put together from what each rank sees of its own GPU.

A rank reports no other GPU, since a container may show it none. Every rank then builds the same
topology from the same reports.
"""

import socket
from contextlib import suppress
from itertools import chain
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology import nccl_xml, nvml, reader, sysfs
from nimble_moe.topology.cluster import describe_cluster
from nimble_moe.topology.devices import Gpu, Nic, PathType, Place, path_type
from nimble_moe.topology.model import Topology
from nimble_moe.topology.nccl_settings import NcclSettings, NicRules
from nimble_moe.topology.survey import Survey

Report = dict[str, Any]  # plain JSON
_VIRTUAL_TOPOLOGY = "var/run/nvidia-topologyd/virtualTopology.xml"  # where NCCL looks by default
_EFA_NOTE = (
    "EFA reports 100 Gb/s, as older drivers do for every card. If yours are faster, update the "
    "driver, or save a topology with nimble-moe topo --nic-bandwidth."
)


def this_machine() -> Topology:
    reports = _reports(nvml.visible_handles())
    if not reports:
        raise NimbleError("NVML shows no GPU")
    return assemble(sorted(reports, key=lambda report: report["card"]["bus"]))


def nics_of(uuid: str) -> list[str]:
    """The RDMA ports that NCCL gives that GPU, in a group that has all of this machine's."""
    bus = nvml.read_card(nvml.handle_of(uuid)).bus
    reports = _reports([handle for handle in nvml.all_handles() if handle is not None])
    topology, rank = assemble(reports), [each["card"]["bus"] for each in reports].index(bus)
    node = topology.usual_node
    return [node.nic_name(nic) for nic in node.nics_of(topology.gpu_of(rank))]


def report(uuid: str) -> Report:
    """What a rank on that GPU sees, or why it sees nothing."""
    try:
        return _reports([nvml.handle_of(uuid)])[0]
    except Exception as error:  # the other ranks are waiting for an answer, whatever it is
        return {"failure": str(error)[:200] or type(error).__name__}


def _reports(handles: list[Any]) -> list[Report]:
    settings, ports = sysfs.nccl_settings(), sysfs.ports()
    cards, known = list(map(nvml.read_card, handles)), _virtual_places(settings)
    usable = [port for port in ports if not port.unused_because]
    buses = [card.bus for card in cards]
    if not known.keys() >= {*buses, *(port.bus for port in usable)}:
        known = {}
    buses += [port.bus for port in ports]
    places = {bus: known.get(bus) or sysfs.place_of(bus) for bus in buses}
    boot = sysfs.read(sysfs.ROOT / "proc/sys/kernel/random/boot_id")
    # The ports of one card differ only in the last digit of their PCI address.
    nics = [Nic(p.name, p.rate, p.unused_because, p.bus[:-1], p.link_layer) for p in ports]
    if not settings.uses_nvlink:
        cards = [card._replace(links={}, cluster="") for card in cards]
    return [
        {
            "host": socket.gethostname(),
            # Ranks share a node if NCCL thinks so: only then does it send over NVLink.
            "node": settings.text("NCCL_HOSTID") or socket.gethostname() + boot,
            "card": card._asdict(),
            "domain": settings.nvlink_domain(card.cluster, card.clique),
            "nics": nics,
            "paths": [path_type(places[card.bus], places[port.bus]) for port in ports],
            "rules": settings.nic_rules(),
            "notes": settings.notes + [_EFA_NOTE] * any(map(sysfs.may_be_faster, usable)),
        }
        for card in cards
    ]


def _virtual_places(settings: NcclSettings) -> dict[str, Place]:
    """A virtual machine's PCI tree is flat, and its real one is in a file for NCCL."""
    with suppress(NimbleError):
        path = settings.text("NCCL_TOPO_FILE") or str(sysfs.ROOT / _VIRTUAL_TOPOLOGY)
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

    # NCCL uses NVLink between hosts only if every rank can.
    across_hosts = all(each["domain"] for each in reports)
    document = describe_cluster([_survey(machine, across_hosts) for machine in machines])
    placement = [places[each["node"], each["card"]["bus"]] for each in reports]
    if placement != sorted(placement):
        document["ranks"] = [f"node{node}.gpu{gpu}" for node, gpu in placement]
    return Topology.from_dict(document)


def _survey(machine: list[Report], across_hosts: bool) -> Survey:
    seen = [[Nic(*fields) for fields in each["nics"]] for each in machine]
    nics: dict[str, Nic] = {}
    for nic in chain(*seen):  # containers on one host may each have other NICs
        if nic.name not in nics or not nic.unused_because:
            nics[nic.name] = nic
    cards = [nvml.Card(**each["card"]) for each in machine]
    gpus = []
    for card, own, each in zip(cards, seen, machine, strict=True):
        listed = zip(own, each["paths"], strict=True)
        usable = {nic.name: path for nic, path in listed if not nic.unused_because}
        paths = tuple(usable.get(name, PathType.DIS) for name in nics)
        peers = {i: card.links[peer.bus] for i, peer in enumerate(cards) if peer.bus in card.links}
        gpus.append(Gpu(card.number, paths, card.links.get(nvml.SWITCH, 0), peers))
    return Survey(
        gpus,
        list(nics.values()),
        cards[0].link_rate,
        min(card.pcie_rate for card in cards),
        notes=tuple(dict.fromkeys(note for each in machine for note in each["notes"])),
        c2c=cards[0].c2c,
        rules=min(NicRules(*each["rules"]) for each in machine),  # one without PXN decides
        host=machine[0]["host"],
        domain=machine[0]["domain"] if across_hosts else "",
    )
