"""The common form in which discovery, `nvidia-smi topo -m` and NCCL's XML describe one host."""

from dataclasses import dataclass, field

from nimble_moe.topology.devices import Gpu, Nic
from nimble_moe.topology.nccl_settings import NicRules

DEFAULT_NIC_RATE = 12.5e9  # 100 Gb/s


@dataclass(frozen=True)
class HostInfo:
    """What a source knows about one host. `inference.infer_node` fills the gaps.

    Rates are bytes a second in one direction.

    Attributes:
        gpus: The GPUs, in the order in which ranks fill the node.
        nics: All RDMA ports in PCI order, including the ports that NCCL does not use.
        link_rate: The rate of one NVLink, or 0 if the source says nothing about NVLink.
        pcie_rate: The rate of a GPU's PCIe slot, or 0 if unknown.
        typical_nic_rate: The network rate for each GPU that this GPU model is usually sold with.
            It is the guess for NICs whose rate is unknown.
        notes: What the source had to assume, as sentences for the user.
        c2c: Whether the GPUs reach a Grace CPU by NVLink-C2C, and so bypass their PCIe slots.
        rules: The NCCL settings that decide which NICs each GPU uses.
        name: The host's name, or "" if unknown.
        nvlink_domain: Equal for hosts that NVLink joins, or "" if NVLink stays inside this host.
    """

    gpus: list[Gpu]
    nics: list[Nic]
    link_rate: float
    pcie_rate: float = 0.0
    typical_nic_rate: float = DEFAULT_NIC_RATE
    notes: tuple[str, ...] = ()
    c2c: bool = False
    rules: NicRules = field(default_factory=NicRules)
    name: str = ""
    nvlink_domain: str = ""
