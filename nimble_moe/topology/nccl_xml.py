"""Reads NCCL's topology XML.

The XML is either a full dump from NCCL_TOPO_DUMP_FILE, or the bare PCI tree that clouds provide as
NCCL_TOPO_FILE. A bare tree has no <gpu> or <nic> elements, so there a device is recognised by its
PCI class.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nimble_moe.errors import NimbleError
from nimble_moe.topology.devices import (
    Gpu,
    Nic,
    PciLocation,
    location_below,
    nvlink_rate,
    path_type,
    pcie_rate,
)
from nimble_moe.topology.host import DEFAULT_NIC_RATE, HostInfo
from nimble_moe.topology.limits import check_device_counts

MAX_DEPTH = 32  # of nested <pci> elements. A real machine has under ten.
_SYSTEM_TAG = re.compile(r"<system[\s>]")
_GPU_CLASS = "0x03"
_NIC_CLASS = "0x02"
_NVSWITCH_CLASS = "0x068000"
_SWITCH = -1  # stands for an NVSwitch where a GPU's position would be


class _Device(NamedTuple):
    """A <pci> element, or a <cpu> element, since a NIC with no PCI address is a CPU's child."""

    element: Element
    location: PciLocation

    @property
    def bus(self) -> str:
        """The PCI address in lower case, or ""."""
        return self.element.get("busid", "").lower()

    def is_a(self, tag: str, pci_class: str) -> bool:
        """Return whether the device has a child with this tag, or is of this PCI class."""
        has_child = self.element.find(tag) is not None
        return has_child or self.element.get("class", "").startswith(pci_class)


class _Port(NamedTuple):
    """A network port: a <net> element, or in a bare tree the NIC's <pci> element itself."""

    element: Element
    device: _Device


def recognises(text: str) -> bool:
    """Return whether the text has a <system> element."""
    return bool(_SYSTEM_TAG.search(text))


def read(text: str) -> Iterator[HostInfo]:
    """Yield each host of each <system> in the text, and raise NimbleError for invalid XML.

    NCCL puts several hosts in one <system> only if NVLink joins them, so they form a domain.
    """
    for number, system in enumerate(_parse_systems(text)):
        cpus_by_host: dict[str, list[Element]] = {}
        for cpu in system.findall("cpu"):
            cpus_by_host.setdefault(cpu.get("host_hash", ""), []).append(cpu)
        domain = f"dump {number}" if len(cpus_by_host) > 1 else ""
        for cpus in cpus_by_host.values() or [[]]:  # an empty <system> is refused for having no GPU
            try:
                host = _read_host(list(_walk_devices(cpus)))
            except NimbleError:
                raise
            except ValueError as error:
                raise NimbleError(
                    f"A number in the XML cannot be read ({str(error)[:100]}). Give the file that "
                    "NCCL_TOPO_DUMP_FILE writes, unedited."
                ) from None
            yield replace(host, nvlink_domain=domain)


def pci_locations(text: str) -> dict[str, PciLocation]:
    """Return the location of each device in the XML, by bus id."""
    return {
        device.bus: device.location
        for system in _parse_systems(text)
        for device in _walk_devices(system.findall("cpu"))
    }


def _parse_systems(text: str) -> Iterator[Element]:
    """Cut each <system> out of the text and parse it.

    Cutting drops shell prompts around the XML, and any entity definitions that precede it.
    """
    text = re.sub(r"<!--.*?(-->|\Z)", "", text, flags=re.DOTALL)
    parts = re.split(f"(?={_SYSTEM_TAG.pattern})", text)[1:]
    if not parts:
        raise NimbleError("The XML's <system> is inside a comment. Close the comment with -->.")
    for part in parts:
        up_to_closing_tag = "".join(re.split(r"(</system\s*>)", part)[:2])
        try:
            yield ElementTree.fromstring(up_to_closing_tag)
        except ElementTree.ParseError as error:
            raise NimbleError(
                f"The XML is broken or cut short ({error}). Copy the whole file again."
            ) from None


def _walk_devices(cpus: list[Element]) -> Iterator[_Device]:
    """Yield the CPUs and all PCI devices under them, in the file's order."""

    def walk(device: _Device, parent: dict[str, str], depth: int) -> Iterator[_Device]:
        if depth > MAX_DEPTH:
            raise NimbleError(
                f"The XML nests PCI devices over {MAX_DEPTH} deep, which no machine does. "
                "Give the file that NCCL_TOPO_DUMP_FILE writes."
            )
        yield device
        if children := device.element.findall("pci"):
            attributes = device.element.attrib
            is_cpu = depth == 0
            below = (
                device.location if is_cpu else location_below(device.location, attributes, parent)
            )
            for child in children:
                yield from walk(_Device(child, below), attributes, depth + 1)

    for number, cpu in enumerate(cpus):
        yield from walk(_Device(cpu, (f"cpu{number}",)), {}, 0)


def _read_host(devices: list[_Device]) -> HostInfo:
    gpu_devices = [device for device in devices if device.is_a("gpu", _GPU_CLASS)]
    if not gpu_devices:
        raise NimbleError(
            "The XML lists no GPU. A cloud's NCCL_TOPO_FILE may hold only part of the PCI tree. "
            "Give the file that NCCL_TOPO_DUMP_FILE writes, the output of nvidia-smi topo -m, or a "
            "preset such as p5."
        )
    ports = [
        _Port(element, device)
        for device in devices
        if device.is_a("nic", _NIC_CLASS)
        for element in device.element.findall("nic/net") or [device.element]
        if element.get("net") != "0"  # NCCL does not send through such a port
    ]
    check_device_counts(len(gpu_devices), len(ports))

    gpu_elements = [gpu for device in gpu_devices for gpu in device.element.findall("gpu")[:1]]
    indices = list(range(len(gpu_devices)))
    if len(gpu_elements) == len(gpu_devices):  # ranks fill a node in the order of "dev"
        indices = [int(gpu.get("dev", i)) for i, gpu in enumerate(gpu_elements)]
        order = sorted(range(len(gpu_devices)), key=indices.__getitem__)
        gpu_devices = [gpu_devices[i] for i in order]
    position_of_bus = {device.bus: i for i, device in enumerate(gpu_devices)}
    gpus = [
        _read_gpu(index, device, position_of_bus, ports)
        for index, device in zip(sorted(indices), gpu_devices, strict=True)
    ]

    gpu_direct = all(gpu.get("gdr") != "0" for gpu in gpu_elements)
    nics = [_read_nic(i, port, gpu_direct) for i, port in enumerate(ports)]
    link_rate = nvlink_rate(int(gpu_elements[0].get("sm", 70))) if gpu_elements else 0.0
    slot_rate = _slot_rate(gpu_devices[0].element)
    return HostInfo(
        gpus,
        nics,
        link_rate,
        pcie_rate=slot_rate,
        typical_nic_rate=_typical_nic_rate(slot_rate),
        c2c=any(gpu.find("c2c") is not None for gpu in gpu_elements),
    )


def _read_gpu(
    index: int, device: _Device, position_of_bus: dict[str, int], ports: list[_Port]
) -> Gpu:
    num_links: Counter[int] = Counter()
    for link in device.element.findall("gpu/nvlink"):
        target = link.get("target", "").lower()
        if link.get("tclass") == _NVSWITCH_CLASS or target in position_of_bus:
            num_links[position_of_bus.get(target, _SWITCH)] += _parse_count(link.get("count", "1"))
    switch_links = num_links.pop(_SWITCH, 0)
    nic_paths = tuple(path_type(device.location, port.device.location) for port in ports)
    return Gpu(index, nic_paths, switch_links, peer_links=dict(num_links))


def _read_nic(position: int, port: _Port, gpus_have_gpu_direct: bool) -> Nic:
    net, pci = port.element, port.device.element
    megabits = _parse_count(net.get("speed", "0"))
    return Nic(
        name=net.get("name") or pci.get("busid", f"nic{position}"),
        rate=megabits * 1e6 / 8,
        adapter=pci.get("busid", "") if net is not pci else "",
        gpu_direct=gpus_have_gpu_direct and net.get("gdr") != "0",
    )


def _parse_count(text: str) -> int:
    """Parse an attribute's number. NCCL writes -1 for an unknown value, which becomes 0."""
    number = float(text)
    if not number < 1e9:  # NaN fails this too
        raise ValueError(f"{text} is too large")
    return int(max(number, 0))


def _slot_rate(pci: Element) -> float:
    """Return the bytes a second of a device's PCIe link, or 0 if the XML does not give it."""
    gigatransfers = re.match(r"\d{1,3}(\.\d+)?", pci.get("link_speed", ""))
    if not gigatransfers:
        return 0.0
    lanes = _parse_count(pci.get("link_width") or "0") or 16
    return pcie_rate(float(gigatransfers[0]), lanes)


def _typical_nic_rate(slot_rate: float) -> float:
    """Guess that a NIC has the fastest standard rate that its PCIe slot can carry."""
    return next((rate for rate in (50e9, 25e9) if slot_rate > rate), DEFAULT_NIC_RATE)
