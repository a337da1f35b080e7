"""RDMA ports and the PCI tree, as Linux lists them. InfiniBand, RoCE and EFA all appear there."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nimble_moe.topology.devices import PCI_IDS, Place, place_below
from nimble_moe.topology.nccl_settings import NcclSettings

ROOT = Path("/")
_AMAZON = "0x1d0f"
# Older EFA drivers report 100 Gb/s for every card. These instance types have faster ones.
_EFA_GIGABITS = {"p5en": 200, "p6-b200": 400, "p6-b300": 400}
_LAST_EFA_OF_100_GIGABITS = "0xefa1"


class Port(NamedTuple):
    name: str  # "mlx5_0", or "mlx4_0:2" on a device with several ports
    bus: str
    rate: float
    unused_because: str
    link_layer: str = ""  # "InfiniBand", "Ethernet" or "EFA"


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def nccl_settings() -> NcclSettings:
    return NcclSettings(ROOT)


def ports() -> list[Port]:
    """In the order of their PCI addresses, as NCCL has them."""
    found, settings = [], nccl_settings()
    for folder in sorted((ROOT / "sys/class/infiniband").glob("*/ports/*")):
        device = folder.parents[1]
        name = device.name + f":{folder.name}" * (len(list(folder.parent.iterdir())) > 1)
        layer = "EFA" if _is_efa(folder) else read(folder / "link_layer")
        unused = settings.why_unused(device.name, folder.name, layer) or _why_unusable(folder)
        bus = (device / "device").resolve().name
        found.append(Port(name, bus, port_rate(folder), unused, layer))
    # One job uses one link layer. NCCL tries EFA's plugin first. Otherwise the lesser is storage.
    totals: Counter[str] = Counter()
    for port in found:
        if not port.unused_because:
            totals[port.link_layer] += 1 + round(port.rate)
    main = max(totals, key=lambda layer: (layer == "EFA", totals[layer], layer), default="")
    for i, port in enumerate(found):
        if not port.unused_because and port.link_layer != main:
            found[i] = port._replace(unused_because=f"the others are {main}, and it is not")
    return sorted(found, key=lambda port: (port.bus, port.name))


def port_folder(name: str) -> Path:
    device, _, number = name.partition(":")
    return ROOT / "sys/class/infiniband" / device / "ports" / (number or "1")


def port_rate(folder: Path) -> float:
    """Bytes a second, or 0. A bond's port shows the rate of one member, and its interface all."""
    match = re.match(r"(\d+(?:\.\d+)?) Gb", read(folder / "rate"))
    gigabits = float(match[1]) if match else 0.0
    if gigabits == 100 and _is_efa(folder):
        gigabits = _EFA_GIGABITS.get(_instance_family(), gigabits)
    interface = read(folder / "gid_attrs/ndevs/0")
    bonded = interface and (ROOT / "sys/class/net" / interface / "bonding").exists()
    megabits = read(ROOT / "sys/class/net" / interface / "speed") if bonded else ""
    return max(gigabits * 1e9, int(megabits) * 1e6 if megabits.isdecimal() else 0) / 8


def may_be_faster(port: Port) -> bool:
    """Whether it is a recent EFA card that shows the 100 Gb/s of an older driver."""
    model = read(port_folder(port.name).parents[1] / "device/device")
    return port.link_layer == "EFA" and port.rate == 12.5e9 and model > _LAST_EFA_OF_100_GIGABITS


def place_of(bus: str) -> Place:
    folder = (ROOT / "sys/bus/pci/devices" / bus).resolve()
    place: Place = (f"numa{read(folder / 'numa_node')}",)
    above: dict[str, str] = {}
    # A switch is two levels of the tree: its upstream port, and one of its downstream ports.
    for port in reversed(folder.parents[1::2]):
        if re.fullmatch(r"[0-9a-f]{4,}:\w\w:\w\w\.\w", port.name):
            switch = {"busid": port.name} | {key: read(port / key) for key in PCI_IDS}
            place, above = place_below(place, switch, above), switch
    return place


def _is_efa(port: Path) -> bool:
    return read(port.parents[1] / "device/vendor") == _AMAZON


def _instance_family() -> str:
    """The "p5en" of p5en.48xlarge."""
    return read(ROOT / "sys/devices/virtual/dmi/id/product_name").partition(".")[0]


def _why_unusable(port: Path) -> str:
    if "ACTIVE" not in read(port / "state"):  # a port that is down still shows a rate
        return "its port is down"
    # A container sees all of the host's devices here, and may open only some.
    verbs = [each.name for each in (port.parents[1] / "device/infiniband_verbs").glob("*")]
    if verbs and not any((ROOT / "dev/infiniband" / name).exists() for name in verbs):
        return "it is not in /dev/infiniband"
    return ""
