"""Windows for CPU ranks: files in memory that have no name, so even `kill -9` leaves nothing."""

import mmap
import os
import uuid
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from nimble_moe.transport.local_peers import LocalPeers


class SharedFiles:
    """Each mate's file of `size` bytes, mapped. Building one is collective among the mates."""

    def __init__(self, local_peers: LocalPeers, size: int, device: torch.device) -> None:
        self._local_peers, self.buffers = local_peers, list[Tensor]()
        # Loads and stores bypass the testbed's shaper, so as many bytes are sent through it.
        self.is_shaped = os.environ.get("NIMBLE_TESTBED") == "shaped"
        self._signals = torch.zeros(
            2, len(local_peers.members) - 1, dtype=torch.uint8, device=device
        )
        with ExitStack() as files:

            def create() -> str:
                file = os.memfd_create(name := f"nimble-moe-{uuid.uuid4().hex}")
                files.callback(os.close, file)
                os.ftruncate(file, size)
                return f"/proc/{os.getpid()}/fd/{file} {name}"

            found = [each.split() for each in local_peers.gather("allocate its window", create)]
            mapped = (_map(path, name, size) for path, name in found)
            local_peers.gather("map its mates' windows", lambda: self.buffers.extend(mapped))

    def fence(self, part: str) -> None:
        transport, splits = self._local_peers.transport, self._local_peers.splits
        received, sent = self._signals
        transport.wait(transport.post(received, sent, splits, splits, part, True))

    def charge(self, amounts: np.ndarray) -> None:
        """Load the testbed's NVLinks with [2, mates] bytes: those for each mate, and from each."""
        transport, members = self._local_peers.transport, self._local_peers.members
        splits = np.zeros((2, transport.size), np.int64)
        splits[:, members] = amounts[:, : len(members)]
        sent, received = (torch.empty(each, dtype=torch.uint8) for each in splits.sum(1).tolist())
        out, into = splits.tolist()
        transport.wait(transport.post(received, sent, into, out, "the windows' bytes", True))


def _map(path: str, name: str, size: int) -> Tensor:
    if not (os.path.islink(path) and name in os.readlink(path)):
        raise OSError("a mate runs on another host, or in another container")
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
