"""GPUs and NICs as a source describes them, and the PCI paths between them in NCCL's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

Place = tuple[str, ...]  # a device's NUMA node, then the PCIe switches down from there
PCI_IDS = ("vendor", "device", "subsystem_vendor", "subsystem_device")


class PathType(IntEnum):
    """NCCL's names, nearest first. NCCL counts the NODE of nvidia-smi as PHB."""

    LOC = 0
    NVL = 1
    NVB = 2
    C2C = 3
    PIX = 4  # through one PCIe switch
    PXB = 5  # through several
    P2C = 6  # through a Grace CPU
    PXN = 7  # over NVLink to a GPU that is near the NIC
    PHB = 8  # through the CPU
    SYS = 9  # through two CPUs
    DIS = 11  # the GPU's process cannot open the NIC


@dataclass(frozen=True)
class Gpu:
    index: int  # as NVML and nvidia-smi count
    paths: tuple[int, ...]  # a PathType for each NIC
    switch_links: int = 0
    peer_links: dict[int, int] = field(default_factory=dict)  # to other GPUs, by their position

    def has_nvlink_to(self, peer: int) -> bool:
        return bool(self.switch_links) or peer in self.peer_links


class Nic(NamedTuple):
    name: str
    rate: float = 0.0  # 0 if it is not known
    unused_because: str = ""
    card: str = ""  # the same for all ports of one card, if that is known
    link_layer: str = ""  # "InfiniBand", "Ethernet" or "EFA", if that is known
    gpu_direct: bool = True


def path_type(a: Place, b: Place) -> PathType:
    if a[0] != b[0]:
        return PathType.SYS
    if len(a) == 1 or a[1:2] != b[1:2]:
        return PathType.PHB
    return PathType.PIX if a == b else PathType.PXB


def place_below(place: Place, switch: Mapping[str, str], above: Mapping[str, str]) -> Place:
    """That of the devices under a switch. Like NCCL, this joins a Broadcom switch's parts.

    Args:
        place: where the switch itself is.
        switch: its "busid" and PCI_IDS.
        above: the same of the switch above it, if there is one.
    """
    return place if _is_part_of(switch, above) else (*place, switch.get("busid", "").lower())


def _is_part_of(switch: Mapping[str, str], above: Mapping[str, str]) -> bool:
    inner, outer = (
        "".join(each.get(key, "").lower().removeprefix("0x") for key in PCI_IDS)[:13]
        for each in (switch, above)
    )
    generation_4, generation_5 = ("1000c0101000a",) * 2, ("1000c03010001", "1000c03010000")
    return (inner, outer) in (generation_4, generation_5)


def nvlink_rate(sm: int) -> float:
    """Of one link in one direction, from the GPU's compute capability."""
    return 50e9 if sm >= 100 else 14e9 if sm == 86 else 20e9 if sm < 70 else 25e9


def pcie_rate(gigatransfers: float, lanes: int) -> float:
    """With the 20% or so that packet headers take."""
    return gigatransfers * lanes * 1e8
