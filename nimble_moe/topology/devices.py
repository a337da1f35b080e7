"""GPUs and NICs as a source describes them, and the PCI paths between them in NCCL's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

# Where a device is in the PCI tree: its NUMA node, then the bus ids of the PCIe switches above
# it, from the CPU downwards.
PciLocation = tuple[str, ...]

# The attributes that identify a PCI device's model. sysfs and NCCL's XML use the same names.
PCI_IDS = ("vendor", "device", "subsystem_vendor", "subsystem_device")

# A Broadcom switch appears as a switch with further switches below it. These are the starts of
# the concatenated PCI_IDS of the (lower, upper) part, for PCIe generations 4 and 5.
_BROADCOM_PARTS = (("1000c0101000a", "1000c0101000a"), ("1000c03010001", "1000c03010000"))
_BROADCOM_ID_DIGITS = 13


class PathType(IntEnum):
    """How a GPU reaches another device, with NCCL's names and numbers. Smaller is nearer.

    NCCL counts what nvidia-smi calls NODE as PHB.
    """

    LOC = 0  # the same device
    NVL = 1  # over NVLink
    NVB = 2  # over NVLink, through another GPU
    C2C = 3  # over NVLink-C2C
    PIX = 4  # through one PCIe switch
    PXB = 5  # through several PCIe switches
    P2C = 6  # through a Grace CPU
    PXN = 7  # over NVLink to a GPU that is near the NIC
    PHB = 8  # through the CPU
    SYS = 9  # through two CPUs
    DIS = 11  # disconnected: the GPU's process cannot open the NIC


@dataclass(frozen=True)
class Gpu:
    """One GPU of a host, and its connections.

    Attributes:
        index: The GPU's number in NVML and nvidia-smi.
        nic_paths: The PathType to each NIC of the host.
        switch_links: The number of NVLinks to NVSwitches.
        peer_links: The number of direct NVLinks to each local peer, keyed by the peer's position
            in the host's list of GPUs.
    """

    index: int
    nic_paths: tuple[int, ...]
    switch_links: int = 0
    peer_links: dict[int, int] = field(default_factory=dict)

    def has_nvlink_to(self, peer: int) -> bool:
        """Return whether NVLink reaches the GPU at position `peer`, directly or by a switch."""
        return bool(self.switch_links) or peer in self.peer_links


class Nic(NamedTuple):
    """One RDMA port of a host."""

    name: str
    rate: float = 0.0  # bytes a second, or 0 if unknown
    unused_because: str = ""  # why NCCL does not use the port, or "" if it does
    adapter: str = ""  # equal for all ports of one physical card, or "" if unknown
    link_layer: str = ""  # "InfiniBand", "Ethernet" or "EFA", or "" if unknown
    gpu_direct: bool = True  # whether GPUDirect RDMA works on it


def path_type(a: PciLocation, b: PciLocation) -> PathType:
    """Classify the PCI path between two devices."""
    if a[0] != b[0]:
        return PathType.SYS
    if len(a) == 1 or a[1:2] != b[1:2]:  # they share no switch
        return PathType.PHB
    return PathType.PIX if a == b else PathType.PXB


def location_below(
    location: PciLocation, switch: Mapping[str, str], parent: Mapping[str, str]
) -> PciLocation:
    """Return the location of the devices under a PCIe switch.

    Like NCCL, this counts the parts of a Broadcom switch as one switch.

    Args:
        location: The location of the switch itself.
        switch: The switch's "busid" and PCI_IDS.
        parent: The same for the switch above it. Empty if there is none.
    """
    if (_model_id(switch), _model_id(parent)) in _BROADCOM_PARTS:
        return location
    return (*location, switch.get("busid", "").lower())


def _model_id(switch: Mapping[str, str]) -> str:
    digits = "".join(switch.get(key, "").lower().removeprefix("0x") for key in PCI_IDS)
    return digits[:_BROADCOM_ID_DIGITS]


def nvlink_rate(sm: int) -> float:
    """Return one NVLink's bytes a second in one direction. `sm` is 90 for capability 9.0."""
    if sm >= 100:  # Blackwell
        return 50e9
    if sm == 86:  # A40 and A6000
        return 14e9
    if sm < 70:  # Pascal
        return 20e9
    return 25e9


def pcie_rate(gigatransfers: float, lanes: int) -> float:
    """Return a PCIe slot's bytes a second, less the 20% or so that packet headers take."""
    return gigatransfers * lanes * 1e8
