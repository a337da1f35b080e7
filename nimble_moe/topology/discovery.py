"""Discovers the topology of a running job, or of this machine.

Each rank makes a *report* about its own GPU and the NICs that it sees. It reports no other GPU,
because a container may show it none. The caller gathers the reports, and every rank then builds the
same topology from them. Nothing in this module communicates.

Errors here are clauses with no full stop, because callers put them inside a longer message.
"""

import socket
from contextlib import suppress
from itertools import chain
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology import nccl_xml, nvml, reader, sysfs
from nimble_moe.topology.cluster import describe_cluster
from nimble_moe.topology.devices import Gpu, Nic, PathType, PciLocation, path_type
from nimble_moe.topology.host import HostInfo
from nimble_moe.topology.model import Topology
from nimble_moe.topology.nccl_settings import NcclSettings, NicRules

# A report travels between ranks as JSON. It has either the one key "failure", with the reason why
# discovery failed on the rank, or these keys:
#   "host"    the host name
#   "node"    an id that is equal for the ranks that NCCL takes to be on one node
#   "gpu"     the fields of an nvml.GpuInfo, by name
#   "domain"  the GPU's NVLink domain across hosts, or ""
#   "nics"    the fields of a Nic, in order, for each RDMA port
#   "paths"   the PathType from the GPU to each of "nics"
#   "rules"   the fields of NicRules, in order
#   "notes"   warnings for the user
Report = dict[str, Any]

_DEFAULT_TOPO_FILE = "var/run/nvidia-topologyd/virtualTopology.xml"  # NCCL's, under sysfs.ROOT
_EFA_NOTE = (
    "EFA reports 100 Gb/s, as older drivers do for every card. If yours are faster, update the "
    "driver, or save a topology with nimble-moe topo --nic-bandwidth."
)


def this_machine() -> Topology:
    """Discover this machine from one process.

    Returns:
        A topology of one node, with the GPUs that CUDA_VISIBLE_DEVICES shows, in PCI order.

    Raises:
        NimbleError: If NVML cannot be read, or shows no GPU.
    """
    reports = _make_reports(nvml.visible_handles())
    if not reports:
        raise NimbleError("NVML shows no GPU, or CUDA_VISIBLE_DEVICES hides them all")
    return assemble(sorted(reports, key=_bus_id))


def nics_of(uuid: str) -> list[str]:
    """Predict the RDMA ports that NCCL gives a GPU, in a group with all of this machine's GPUs.

    Args:
        uuid: The GPU's UUID.

    Returns:
        The ports' names, such as ["mlx5_2"]. The list is empty if no port is usable.

    Raises:
        NimbleError: If NVML cannot be read, or does not know the GPU.
    """
    bus = nvml.read_gpu_info(nvml.handle_by_uuid(uuid)).bus
    reports = _make_reports([handle for handle in nvml.all_handles() if handle is not None])
    topology = assemble(reports)
    rank = list(map(_bus_id, reports)).index(bus)
    node = topology.usual_node
    return [node.nic_name(nic) for nic in node.nics_of(topology.gpu_of(rank))]


def report(uuid: str) -> Report:
    """Make this rank's report. This never raises, since the other ranks wait for the report.

    Args:
        uuid: The UUID of the rank's GPU.

    Returns:
        The report, or {"failure": reason}.
    """
    try:
        return _make_reports([nvml.handle_by_uuid(uuid)])[0]
    except Exception as error:
        return {"failure": str(error)[:200] or type(error).__name__}


def assemble(reports: list[Report]) -> Topology:
    """Build a group's topology from the reports of all of its ranks.

    Args:
        reports: One report for each rank, in rank order.

    Returns:
        The topology, in which rank r is the rank that made `reports[r]`.

    Raises:
        NimbleError: If a report is a failure, or if two ranks are on the same GPU.
    """
    reports_by_node: dict[str, list[Report]] = {}
    for rank_report in reports:
        if "failure" in rank_report:
            raise NimbleError(rank_report["failure"])
        reports_by_node.setdefault(rank_report["node"], []).append(rank_report)
    nodes = [sorted(node_reports, key=_bus_id) for node_reports in reports_by_node.values()]
    node_and_gpu = {
        _gpu_id(rank_report): (node, gpu)
        for node, node_reports in enumerate(nodes)
        for gpu, rank_report in enumerate(node_reports)
    }
    if len(node_and_gpu) < len(reports):
        raise NimbleError("several ranks are on one GPU; call torch.cuda.set_device first")

    # NCCL uses NVLink between hosts only if every rank can.
    nvlink_spans_hosts = all(rank_report["domain"] for rank_report in reports)
    hosts = [_merge_reports(node_reports, nvlink_spans_hosts) for node_reports in nodes]
    document = describe_cluster(hosts)
    placement = [node_and_gpu[_gpu_id(rank_report)] for rank_report in reports]
    if placement != sorted(placement):
        document["ranks"] = [f"node{node}.gpu{gpu}" for node, gpu in placement]
    return Topology.from_dict(document)


def _bus_id(rank_report: Report) -> str:
    return rank_report["gpu"]["bus"]


def _gpu_id(rank_report: Report) -> tuple[str, str]:
    """Identify the report's GPU within the whole job."""
    return rank_report["node"], _bus_id(rank_report)


def _make_reports(handles: list[Any]) -> list[Report]:
    """Make a report for each of these NVML handles."""
    settings = sysfs.nccl_settings()
    ports = sysfs.ports()
    gpus = [nvml.read_gpu_info(handle) for handle in handles]
    if not settings.uses_nvlink:
        gpus = [gpu._replace(nvlinks={}, cluster="") for gpu in gpus]
    locations = _pci_locations(settings, gpus, ports)
    nics = [
        # The ports of one adapter differ only in the last digit of their PCI address.
        Nic(port.name, port.rate, port.unused_because, port.bus[:-1], port.link_layer)
        for port in ports
    ]
    notes = list(settings.notes)
    if any(sysfs.may_understate_rate(port) for port in ports if not port.unused_because):
        notes.append(_EFA_NOTE)
    # Ranks share a node only if NCCL thinks so, since only then does it send over NVLink.
    boot_id = sysfs.read(sysfs.ROOT / "proc/sys/kernel/random/boot_id")
    node_id = settings.text("NCCL_HOSTID") or socket.gethostname() + boot_id
    return [
        {
            "host": socket.gethostname(),
            "node": node_id,
            "gpu": gpu._asdict(),
            "domain": settings.nvlink_domain(gpu.cluster, gpu.clique),
            "nics": nics,
            "paths": [path_type(locations[gpu.bus], locations[port.bus]) for port in ports],
            "rules": settings.nic_rules(),
            "notes": notes,
        }
        for gpu in gpus
    ]


def _pci_locations(
    settings: NcclSettings, gpus: list[nvml.GpuInfo], ports: list[sysfs.Port]
) -> dict[str, PciLocation]:
    """Locate each GPU and port in the PCI tree, by bus id.

    A virtual machine's sysfs shows a flat tree, and the cloud provides the real one in NCCL's
    topology file. That file is used if it lists every GPU and every usable port.
    """
    in_file: dict[str, PciLocation] = {}
    with suppress(NimbleError):
        path = settings.text("NCCL_TOPO_FILE") or str(sysfs.ROOT / _DEFAULT_TOPO_FILE)
        in_file = nccl_xml.pci_locations(reader.read_text(path))
    gpu_buses = [gpu.bus for gpu in gpus]
    usable_buses = [port.bus for port in ports if not port.unused_because]
    if not in_file.keys() >= {*gpu_buses, *usable_buses}:
        in_file = {}
    buses = gpu_buses + [port.bus for port in ports]
    return {bus: in_file.get(bus) or sysfs.pci_location(bus) for bus in buses}


def _merge_reports(reports: list[Report], nvlink_spans_hosts: bool) -> HostInfo:
    """Combine the reports of one host's ranks, which are in PCI order."""
    # Each container on a host may see different NICs, so the host has the union of them.
    nics_by_rank = [[Nic(*fields) for fields in rank_report["nics"]] for rank_report in reports]
    host_nics: dict[str, Nic] = {}
    for nic in chain(*nics_by_rank):
        if nic.name not in host_nics or not nic.unused_because:
            host_nics[nic.name] = nic

    infos = [nvml.GpuInfo(**rank_report["gpu"]) for rank_report in reports]
    gpus = []
    for info, nics, rank_report in zip(infos, nics_by_rank, reports, strict=True):
        usable_paths = {
            nic.name: path
            for nic, path in zip(nics, rank_report["paths"], strict=True)
            if not nic.unused_because
        }
        gpu = Gpu(
            info.nvml_index,
            nic_paths=tuple(usable_paths.get(name, PathType.DIS) for name in host_nics),
            switch_links=info.nvlinks.get(nvml.SWITCH, 0),
            peer_links={
                i: info.nvlinks[peer.bus]
                for i, peer in enumerate(infos)
                if peer.bus in info.nvlinks
            },
        )
        gpus.append(gpu)

    notes = dict.fromkeys(note for rank_report in reports for note in rank_report["notes"])
    return HostInfo(
        gpus,
        nics=list(host_nics.values()),
        link_rate=infos[0].link_rate,
        pcie_rate=min(info.pcie_rate for info in infos),
        notes=tuple(notes),
        c2c=infos[0].c2c,
        # If the ranks' settings differ, the minimum lets a rank without PXN decide.
        rules=min(NicRules(*rank_report["rules"]) for rank_report in reports),
        name=reports[0]["host"],
        nvlink_domain=reports[0]["domain"] if nvlink_spans_hosts else "",
    )
