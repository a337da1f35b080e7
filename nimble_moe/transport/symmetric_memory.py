"""Windows for GPUs, from torch's symmetric memory. No other module knows its private names.

Its rendezvous takes only a rank, a size and a store from a group. So a node's ranks register a
group that has no backend, which needs no communicator and no call from the rest of the job.
"""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as private

from nimble_moe.transport.local_peers import LocalPeers


class SymmetricMemory:
    """Each mate's buffer of `size` bytes, mapped. Building one is collective among the mates."""

    def __init__(self, local_peers: LocalPeers, size: int, device: torch.device) -> None:
        self._local_peers, self._size, self._device = local_peers, size, device
        self._name: Any = f"nimble-moe-{local_peers.name}"
        self.buffers: list[Tensor] = []
        self._timeout_ms = int(1e3 * local_peers.transport.watchdog.timeout)
        # The rendezvous may wait for a mate that never enters it, so all allocate first.
        local_peers.gather("allocate its window", self._allocate)
        local_peers.gather("map its mates' windows", self._rendezvous)

    def fence(self, part: str) -> None:
        """torch's barrier, on the current stream. When it times out, it ends the CUDA context."""
        barrier = partial(self._handle.barrier, 0, self._timeout_ms)
        self._local_peers.transport.launch_watched(
            barrier, self._own, self._local_peers.splits, part
        )

    def _allocate(self) -> None:
        local_peers, memory = self._local_peers, private._SymmetricMemory
        if (backend := memory.get_backend(self._device)) != "CUDA":
            raise RuntimeError(f"torch's symmetric memory is set to {backend}, and not to CUDA")
        self._group = dist.ProcessGroup(
            local_peers.store, local_peers.place, len(local_peers.members)
        )
        self._group._set_group_name(self._name)
        private._register_process_group(self._name, self._group)
        memory.set_group_info(
            self._name, local_peers.place, len(local_peers.members), local_peers.store
        )
        # Unlike symmetric_memory.empty, this keeps no pool, so a window that grows frees the old.
        self._own = memory.empty_strided_p2p((self._size,), (1,), torch.uint8, self._device)

    def _rendezvous(self) -> None:
        store, usual = self._local_peers.store, self._local_peers.store.timeout  # type: ignore[attr-defined]
        store.set_timeout(timedelta(seconds=self._local_peers.seconds))
        try:
            self._handle = private._SymmetricMemory.rendezvous(self._own, self._name)
        finally:
            store.set_timeout(usual)
        places = range(len(self._local_peers.members))
        self.buffers = [self._handle.get_buffer(i, (self._size,), torch.uint8) for i in places]
