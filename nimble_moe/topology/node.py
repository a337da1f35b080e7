"""One machine: how its GPUs are joined, and which NICs each of them sends through."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

NVLINK_KINDS = ("mesh", "switch", "partial", "none", "unknown")


@dataclass(frozen=True)
class Node:
    """GPUs that have no NVLink between them, or none that is known, talk over PCIe.

    A rail is a NIC with the GPUs that share it, or a GPU with the NICs that it stripes over.
    """

    gpus: int
    nvlink_kind: str
    nvlink_rate: float  # "mesh": of a pair. "switch": of a GPU. "partial": of one link.
    nics: int
    nic_rate: float
    pairs: tuple[tuple[int, int, int], ...] = ()  # "partial": two GPUs, and their links
    pcie_rate: float = 0.0  # of a GPU. With 0 it is never the limit.
    nics_of_gpu: tuple[tuple[int, ...], ...] = ()  # by default, both are dealt out in order
    nic_names: tuple[str, ...] = ()

    def nics_of(self, gpu: int) -> tuple[int, ...]:
        return self._nics_of_gpu[gpu]

    @cached_property
    def rails(self) -> list[tuple[int, ...]]:
        """The NICs of each."""
        return list(dict.fromkeys(self._nics_of_gpu))

    def nic_name(self, nic: int) -> str:
        return self.nic_names[nic] if self.nic_names else f"nic{nic}"

    def nvlink_between(self, a: int, b: int) -> float:
        """The rate between two GPUs, or 0 if they have no NVLink."""
        if self.nvlink_kind == "partial":
            return self.nvlink_rate * self._links.get((min(a, b), max(a, b)), 0)
        return self.nvlink_rate if self.nvlink_kind in ("mesh", "switch") else 0.0

    @property
    def nvlink_pairs(self) -> int:
        if self.nvlink_kind == "partial":
            return len(self.pairs)
        return self.gpus * (self.gpus - 1) // 2 if self.nvlink_between(0, 1) else 0

    @cached_property
    def _links(self) -> dict[tuple[int, int], int]:
        return {(a, b): links for a, b, links in self.pairs}

    @cached_property
    def _nics_of_gpu(self) -> tuple[tuple[int, ...], ...]:
        return self.nics_of_gpu or deal(self.gpus, list(range(self.nics)))


def deal(gpus: int, nics: list[int]) -> tuple[tuple[int, ...], ...]:
    """Each GPU's NICs: neighbours share one if there are too few, or else each gets a stretch."""
    rails = min(gpus, len(nics))
    if not rails:
        return ((),) * gpus
    starts = [-(-rail * len(nics) // rails) for rail in range(rails + 1)]
    stretches = [tuple(nics[start:end]) for start, end in pairwise(starts)]
    return tuple(stretches[gpu * rails // gpus] for gpu in range(gpus))
