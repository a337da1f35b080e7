"""torch's symmetric memory, on files in memory. Its barrier is a launch, and no host sync."""

import mmap
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.cuda.cuda_model import memory, nccl
from tests.cuda.cuda_model.memory import unchecked

_groups: dict[str, tuple[int, int, dist.Store]] = {}


def _mapped(path: str, size: int) -> torch.Tensor:
    with open(path, "r+b") as file, unchecked():
        tensor = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    return memory.allocate(tensor)


def _empty(
    size: tuple[int], stride: tuple[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    assert (stride, dtype, device.type) == ((1,), torch.uint8, "cuda")
    os.ftruncate(file := os.memfd_create("symmetric"), *size)
    tensor = _mapped(path := f"/proc/{os.getpid()}/fd/{file}", *size)
    tensor.path = path
    return tensor


def _rendezvous(own: torch.Tensor, name: str) -> SimpleNamespace:
    place, size, store = _groups[name]
    store.set(f"symmetric/{place}", f"{dist.get_rank()} {own.path}")
    local_peers = [store.get(f"symmetric/{each}").decode().split() for each in range(size)]
    buffers = [own if path == own.path else _mapped(path, len(own)) for _, path in local_peers]

    def barrier(channel: int, timeout_ms: int) -> None:
        assert timeout_ms > 0, "without a timeout, the barrier spins for ever"
        with unchecked():
            nccl.barrier("a barrier", [int(rank) for rank, _ in local_peers])
        memory.launch("a barrier", [own[:1]], [])

    return SimpleNamespace(barrier=barrier, get_buffer=lambda place, size, dtype: buffers[place])


def install() -> None:
    """Replace torch's symmetric memory."""
    torch._C._distributed_c10d._SymmetricMemory = SimpleNamespace(
        get_backend=lambda device: "CUDA",
        set_group_info=lambda name, *info: _groups.update({name: info}),
        empty_strided_p2p=_empty,
        rendezvous=_rendezvous,
    )
