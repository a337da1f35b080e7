"""One machine: how its GPUs are connected, and which NICs each GPU sends through."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

NVLINK_KINDS = ("mesh", "switch", "partial", "none", "unknown")


@dataclass(frozen=True)
class Node:
    """The GPUs, NVLinks and NICs of one machine. Rates are bytes a second in one direction.

    Two GPUs with no known NVLink between them communicate over PCIe. A *rail* is one NIC with the
    GPUs that share it, or one GPU with the NICs that it stripes its traffic over.

    Attributes:
        gpus: The number of GPUs.
        nvlink_kind: "mesh" (every pair has a direct link), "switch" (NVSwitch), "partial" (only
            the `pairs` have links), "none" or "unknown".
        nvlink_rate: For "mesh", the rate of a pair. For "switch", the rate of a GPU's connection
            to the switch. For "partial", the rate of one NVLink.
        nics: The number of NICs, including any that no GPU uses.
        nic_rate: The rate of one NIC.
        pairs: For "partial", tuples of (lower GPU, higher GPU, number of NVLinks between them).
        pcie_rate: The rate of a GPU's PCIe slot. With 0, PCIe is not modelled.
        nics_of_gpu: Each GPU's NICs. If empty, `distribute_nics` assigns them in order.
        nic_names: The NICs' device names, such as "mlx5_0". May be empty.
    """

    gpus: int
    nvlink_kind: str
    nvlink_rate: float
    nics: int
    nic_rate: float
    pairs: tuple[tuple[int, int, int], ...] = ()
    pcie_rate: float = 0.0
    nics_of_gpu: tuple[tuple[int, ...], ...] = ()
    nic_names: tuple[str, ...] = ()

    @property
    def details(self) -> tuple[Any, ...]:
        """The fields that have defaults, in order, as `Topology.details` holds them."""
        return self.pairs, self.pcie_rate, self.nics_of_gpu, self.nic_names

    def nics_of(self, gpu: int) -> tuple[int, ...]:
        """Return the indices of the NICs that a GPU of this node sends through."""
        return self._nics_of_gpu[gpu]

    @cached_property
    def rails(self) -> list[tuple[int, ...]]:
        """The NICs of each rail, in the order of the rails' first GPUs."""
        return list(dict.fromkeys(self._nics_of_gpu))

    def nic_name(self, nic: int) -> str:
        """Return a NIC's device name, or a name like "nic0" if the node has no names."""
        return self.nic_names[nic] if self.nic_names else f"nic{nic}"

    def nvlink_between(self, a: int, b: int) -> float:
        """Return the NVLink rate between two GPUs of this node, or 0 if they have no NVLink."""
        if self.nvlink_kind == "partial":
            return self.nvlink_rate * self._num_links_of_pair.get((min(a, b), max(a, b)), 0)
        return self.nvlink_rate if self.nvlink_kind in ("mesh", "switch") else 0.0

    @property
    def nvlink_pairs(self) -> int:
        """The number of pairs of GPUs that NVLink connects."""
        if self.nvlink_kind == "partial":
            return len(self.pairs)
        return self.gpus * (self.gpus - 1) // 2 if self.nvlink_between(0, 1) else 0

    @cached_property
    def _num_links_of_pair(self) -> dict[tuple[int, int], int]:
        return {(a, b): num_links for a, b, num_links in self.pairs}

    @cached_property
    def _nics_of_gpu(self) -> tuple[tuple[int, ...], ...]:
        return self.nics_of_gpu or distribute_nics(self.gpus, list(range(self.nics)))


def distribute_nics(num_gpus: int, nics: list[int]) -> tuple[tuple[int, ...], ...]:
    """Assign NICs to GPUs in order, and return the NICs of each GPU.

    With fewer NICs than GPUs, consecutive GPUs share one. With more, each GPU gets several
    consecutive NICs.
    """
    num_rails = min(num_gpus, len(nics))
    if not num_rails:
        return ((),) * num_gpus
    starts = [-(-rail * len(nics) // num_rails) for rail in range(num_rails + 1)]
    rails = [tuple(nics[start:end]) for start, end in pairwise(starts)]
    return tuple(rails[gpu * num_rails // num_gpus] for gpu in range(num_gpus))
