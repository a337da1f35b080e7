"""RDMA ports and the PCI tree, as Linux lists them. InfiniBand, RoCE and EFA all appear there."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Port(NamedTuple):
    name: str  # "mlx5_0", or "mlx4_0:2" on a device with several ports
    bus: str
    rate: float
    unused_because: str


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def ports() -> list[Port]:
    """In the order of their PCI addresses, which is the same on like machines."""
    found, layers = [], {}
    for folder in sorted((ROOT / "sys/class/infiniband").glob("*/ports/*")):
        device = folder.parents[1]
        name = device.name + f":{folder.name}" * (len(list(folder.parent.iterdir())) > 1)
        bus = (device / "device").resolve().name
        found.append(Port(name, bus, port_rate(folder), _why_unused(device, folder)))
        layers[name] = read(folder / "link_layer")
    # One job cannot mix InfiniBand with Ethernet. The lesser of the two is for storage.
    totals: Counter[str] = Counter()
    for port in found:
        totals[layers[port.name]] += 0 if port.unused_because else 1 + round(port.rate)
    main = max(totals, key=lambda layer: (totals[layer], layer), default="")
    for i, port in enumerate(found):
        if not port.unused_because and layers[port.name] != main:
            found[i] = port._replace(unused_because=f"the others are {main}, and it is not")
    return sorted(found, key=lambda port: (port.bus, port.name))


def port_rate(folder: Path) -> float:
    """Bytes a second, or 0. A bond's port shows the rate of one member, and its interface all."""
    match = re.match(r"(\d+(?:\.\d+)?) Gb", read(folder / "rate"))
    interface = read(folder / "gid_attrs/ndevs/0")
    bonded = interface and (ROOT / "sys/class/net" / interface / "bonding").exists()
    megabits = read(ROOT / "sys/class/net" / interface / "speed") if bonded else ""
    return (
        max(
            float(match[1]) * 1e9 if match else 0,
            int(megabits) * 1e6 if megabits.isdecimal() else 0,
        )
        / 8
    )


def place_of(bus: str) -> tuple[str, ...]:
    """The device's NUMA node, its host bridge, and the PCIe bridges down from there."""
    folder = (ROOT / "sys/bus/pci/devices" / bus).resolve()
    chain = re.findall(r"pci[0-9a-f]{4,}:[0-9a-f]{2}|[0-9a-f]{4,}:\w\w:\w\w\.\w", str(folder))
    return f"numa{read(folder / 'numa_node')}", *chain


def _why_unused(device: Path, port: Path) -> str:
    if os.environ.get("NCCL_IB_DISABLE") == "1":
        return "NCCL_IB_DISABLE is set"
    if "ACTIVE" not in read(port / "state"):  # a port that is down still shows a rate
        return "its port is down"
    # A container sees all of the host's devices here, and may open only some.
    verbs = [each.name for each in (device / "device/infiniband_verbs").glob("*")]
    if verbs and not any((ROOT / "dev/infiniband" / name).exists() for name in verbs):
        return "it is not in /dev/infiniband"
    is_efa = read(device / "device/vendor") == "0x1d0f"  # NCCL reaches it through libfabric
    return "" if is_efa or _selected(device.name, port.name) else "NCCL_IB_HCA does not select it"


def _selected(device: str, port: str) -> bool:
    """As NCCL reads it: "^" excludes, "=" matches whole names, and ":2" names a port."""
    setting = os.environ.get("NCCL_IB_HCA", "")
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    whole, setting = setting.startswith("="), setting.removeprefix("=")
    entries = [entry.strip().split(":") for entry in setting.split(",") if entry.strip()]
    listed = any(
        (device == name if whole else device.startswith(name)) and rest[:1] in ([], [""], [port])
        for name, *rest in entries
    )
    return (listed or not entries) != excludes
