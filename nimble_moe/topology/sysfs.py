"""Reads RDMA ports and the PCI tree from Linux's sysfs.

InfiniBand, RoCE and EFA ports all appear under /sys/class/infiniband.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nimble_moe.topology.devices import PCI_IDS, PciLocation, location_below
from nimble_moe.topology.nccl_settings import NcclSettings

ROOT = Path("/")  # every system path starts here, so that tests can substitute a folder
_AMAZON_VENDOR_ID = "0x1d0f"
# Older EFA drivers report 100 Gb/s for every NIC. These instance families have faster NICs.
_EFA_GIGABITS = {"p5en": 200, "p6-b200": 400, "p6-b300": 400}
_LAST_100_GIGABIT_EFA = "0xefa1"  # a PCI device id
_BUS_ID = re.compile(r"[0-9a-f]{4,}:\w\w:\w\w\.\w")


class Port(NamedTuple):
    """One RDMA port of this machine.

    Attributes:
        name: The device's name ("mlx5_0"), with the port's number if it has several ("mlx4_0:2").
        bus: The device's PCI address.
        rate: Bytes a second, or 0 if unknown.
        unused_because: A clause that says why NCCL does not use the port, or "" if it does.
        link_layer: "InfiniBand", "Ethernet" or "EFA".
    """

    name: str
    bus: str
    rate: float
    unused_because: str
    link_layer: str = ""


def read(path: Path) -> str:
    """Read a small system file.

    Args:
        path: The file.

    Returns:
        Its text without outer whitespace, or "" if it is missing or unreadable.
    """
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def nccl_settings() -> NcclSettings:
    """Read this process's NCCL settings afresh.

    Returns:
        The settings in the environment and in NCCL's config files.

    Raises:
        NimbleError: If a config file is over 1 MiB.
    """
    return NcclSettings(ROOT)


def ports() -> list[Port]:
    """List this machine's RDMA ports.

    Returns:
        All ports, used or not, in the order of their PCI addresses, which is NCCL's order.

    Raises:
        NimbleError: If one of NCCL's config files is over 1 MiB.
    """
    settings = nccl_settings()
    folders = sorted((ROOT / "sys/class/infiniband").glob("*/ports/*"))
    found = _keep_one_link_layer([_read_port(folder, settings) for folder in folders])
    return sorted(found, key=lambda port: (port.bus, port.name))


def _read_port(folder: Path, settings: NcclSettings) -> Port:
    device = folder.parents[1]
    has_several_ports = len(list(folder.parent.iterdir())) > 1
    layer = "EFA" if _is_efa(folder) else read(folder / "link_layer")
    return Port(
        name=f"{device.name}:{folder.name}" if has_several_ports else device.name,
        bus=(device / "device").resolve().name,
        rate=port_rate(folder),
        unused_because=settings.why_unused(device.name, folder.name, layer)
        or _why_unusable(folder),
        link_layer=layer,
    )


def _keep_one_link_layer(found: list[Port]) -> list[Port]:
    """Mark the ports of all link layers but one as unused, since a job uses only one.

    EFA wins, because NCCL tries its plugin first. Otherwise the layer with the most bandwidth wins,
    and the other is taken to be the storage network.
    """
    bandwidth: Counter[str] = Counter()
    for port in found:
        if not port.unused_because:
            bandwidth[port.link_layer] += 1 + round(port.rate)  # a port of unknown rate counts too
    used = max(bandwidth, key=lambda layer: (layer == "EFA", bandwidth[layer], layer), default="")
    return [
        port
        if port.unused_because or port.link_layer == used
        else port._replace(unused_because=f"the others are {used}, and it is not")
        for port in found
    ]


def port_folder(name: str) -> Path:
    """Find a port in sysfs.

    Args:
        name: The port's name, as in `Port.name`.

    Returns:
        The folder with the port's state, rate and counters. It may not exist.
    """
    device, _, number = name.partition(":")
    return ROOT / "sys/class/infiniband" / device / "ports" / (number or "1")


def port_rate(folder: Path) -> float:
    """Read a port's current rate, corrected for bonds and for older EFA drivers.

    Args:
        folder: The port's folder, from `port_folder`.

    Returns:
        Bytes a second, or 0 if unknown.
    """
    match = re.match(r"(\d+(?:\.\d+)?) Gb", read(folder / "rate"))
    gigabits = float(match[1]) if match else 0.0
    if gigabits == 100 and _is_efa(folder):
        gigabits = _EFA_GIGABITS.get(_instance_family(), gigabits)
    # A bond's RDMA port shows the rate of one member. Its network interface shows the total.
    interface = read(folder / "gid_attrs/ndevs/0")
    is_bond = interface and (ROOT / "sys/class/net" / interface / "bonding").exists()
    bond_megabits = read(ROOT / "sys/class/net" / interface / "speed") if is_bond else ""
    bond_bits = int(bond_megabits) * 1e6 if bond_megabits.isdecimal() else 0
    return max(gigabits * 1e9, bond_bits) / 8


def may_understate_rate(port: Port) -> bool:
    """Return whether the port is a recent EFA model that shows an older driver's 100 Gb/s."""
    model = read(port_folder(port.name).parents[1] / "device/device")
    return port.link_layer == "EFA" and port.rate == 12.5e9 and model > _LAST_100_GIGABIT_EFA


def pci_location(bus: str) -> PciLocation:
    """Locate the device with this bus id in the PCI tree."""
    folder = (ROOT / "sys/bus/pci/devices" / bus).resolve()
    location: PciLocation = (f"numa{read(folder / 'numa_node')}",)
    parent: dict[str, str] = {}
    # A switch is two levels of the tree: its upstream port, and one of its downstream ports.
    for upstream_port in reversed(folder.parents[1::2]):
        if _BUS_ID.fullmatch(upstream_port.name):
            switch = {key: read(upstream_port / key) for key in PCI_IDS}
            switch["busid"] = upstream_port.name
            location = location_below(location, switch, parent)
            parent = switch
    return location


def _is_efa(folder: Path) -> bool:
    return read(folder.parents[1] / "device/vendor") == _AMAZON_VENDOR_ID


def _instance_family() -> str:
    """Return the family of an EC2 instance: "p5en" for p5en.48xlarge."""
    return read(ROOT / "sys/devices/virtual/dmi/id/product_name").partition(".")[0]


def _why_unusable(folder: Path) -> str:
    """Say why this process cannot send through a port, or return "" if it can."""
    if "ACTIVE" not in read(folder / "state"):  # a port that is down still shows a rate
        return "its port is down"
    # A container sees all of the host's devices in sysfs, but may be able to open only some.
    verbs = [path.name for path in (folder.parents[1] / "device/infiniband_verbs").glob("*")]
    if verbs and not any((ROOT / "dev/infiniband" / name).exists() for name in verbs):
        return "it is not in /dev/infiniband"
    return ""
