"""The memory of windows on GPUs, from torch's symmetric memory.

That interface is private to torch, and no other module uses it.

Its rendezvous needs only a rank, a size and a store from a process group. So the ranks of a node
register a group that has no backend. This needs no communicator, and no call from the job's other
ranks.
"""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d_private

from nimble_moe.transport.local_peers import ALLOCATE_STEP, MAP_STEP, LocalPeers


class SymmetricMemory:
    """One mapped GPU buffer for each rank of a node. Every call is collective among those ranks.

    Args:
        peers: The set-up among the node's ranks.
        size: The bytes in each buffer.
        device: This rank's GPU.

    Attributes:
        buffers: For each rank of the node, in order, its buffer as [size] uint8.

    Raises:
        ExchangeFailed: Some rank of the node could not allocate or map a buffer.
    """

    def __init__(self, peers: LocalPeers, size: int, device: torch.device) -> None:
        self._peers = peers
        self._size = size
        self._device = device
        self._group_name: Any = f"nimble-moe-{peers.name}"
        self._timeout_ms = int(1e3 * peers.transport.watchdog.timeout)
        self.buffers: list[Tensor] = []
        # The rendezvous would wait for a peer whose allocation failed, so all ranks allocate first.
        peers.run_step(ALLOCATE_STEP, self._allocate)
        peers.run_step(MAP_STEP, self._rendezvous)

    def fence(self, part: str) -> None:
        """Launch torch's barrier on the current stream. If it times out, it ends the CUDA context.

        Args:
            part: The fence's name in the watchdog's log lines.
        """
        barrier = partial(self._handle.barrier, 0, self._timeout_ms)
        self._peers.transport.launch_watched(barrier, self._own_buffer, self._peers.splits, part)

    def _allocate(self) -> None:
        """Register the node's group, and allocate this rank's buffer."""
        memory = c10d_private._SymmetricMemory
        if (backend := memory.get_backend(self._device)) != "CUDA":
            raise RuntimeError(f"torch's symmetric memory uses {backend}, but windows need CUDA")
        store = self._peers.store
        rank, size = self._peers.local_index, len(self._peers.members)
        self._group = dist.ProcessGroup(store, rank, size)
        self._group._set_group_name(self._group_name)
        c10d_private._register_process_group(self._group_name, self._group)
        memory.set_group_info(self._group_name, rank, size, store)
        # Unlike symmetric_memory.empty, this uses no pool, so a window that grows frees its memory.
        self._own_buffer = memory.empty_strided_p2p((self._size,), (1,), torch.uint8, self._device)

    def _rendezvous(self) -> None:
        """Map the buffers of the local peers, within the set-up's time limit."""
        memory = c10d_private._SymmetricMemory
        store = self._peers.store
        usual_timeout = store.timeout  # type: ignore[attr-defined]
        store.set_timeout(timedelta(seconds=self._peers.seconds))
        try:
            self._handle = memory.rendezvous(self._own_buffer, self._group_name)
        finally:
            store.set_timeout(usual_timeout)
        self.buffers = [
            self._handle.get_buffer(index, (self._size,), torch.uint8)
            for index in range(len(self._peers.members))
        ]
