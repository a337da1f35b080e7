"""The memory of windows on CPUs: files in memory that the ranks of a node map from each other.

The files have no name in any file system, so even `kill -9` leaves nothing behind. A rank opens a
local peer's file through /proc.
"""

import mmap
import os
import uuid
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from nimble_moe.transport.local_peers import ALLOCATE_STEP, MAP_STEP, LocalPeers


class SharedFiles:
    """One mapped file for each rank of a node. Every call is collective among those ranks.

    Args:
        peers: The set-up among the node's ranks.
        size: The bytes in each file.
        device: The CPU.

    Attributes:
        buffers: For each rank of the node, in order, its file as [size] uint8.
        is_shaped: Whether this process runs on the testbed with rate-limited links.

    Raises:
        ExchangeFailed: Some rank of the node could not create or map a file.
    """

    def __init__(self, peers: LocalPeers, size: int, device: torch.device) -> None:
        self._peers = peers
        self.buffers: list[Tensor] = []
        self.is_shaped = os.environ.get("NIMBLE_TESTBED") == "shaped"
        self._fence_bytes = torch.zeros(2, len(peers.members) - 1, dtype=torch.uint8, device=device)
        with ExitStack() as open_files:  # the file stays open until all local peers have mapped it

            def create() -> str:
                name = f"nimble-moe-{uuid.uuid4().hex}"
                descriptor = os.memfd_create(name)
                open_files.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                return f"/proc/{os.getpid()}/fd/{descriptor} {name}"

            def map_all() -> None:
                self.buffers.extend(_map_file(path, name, size) for path, name in files)

            files = [report.split() for report in peers.run_step(ALLOCATE_STEP, create)]
            peers.run_step(MAP_STEP, map_all)

    def fence(self, part: str) -> None:
        """Wait for all local peers, by exchanging one byte with each.

        Args:
            part: The fence's name in the watchdog's log lines.
        """
        transport, splits = self._peers.transport, self._peers.splits
        received, sent = self._fence_bytes
        transport.wait(transport.post(received, sent, splits, splits, part, True))

    def emulate_traffic(self, num_bytes: np.ndarray) -> None:
        """Send dummy bytes over the testbed's NVLinks, whose rate limits loads and stores bypass.

        Args:
            num_bytes: [2, at least members] integers: the bytes for each rank of the node, and the
                bytes from each.
        """
        transport, members = self._peers.transport, self._peers.members
        splits = np.zeros((2, transport.size), np.int64)
        splits[:, members] = num_bytes[:, : len(members)]
        send_splits, receive_splits = splits.tolist()
        sent = torch.empty(sum(send_splits), dtype=torch.uint8)
        received = torch.empty(sum(receive_splits), dtype=torch.uint8)
        part = "the windows' emulated traffic"
        transport.wait(transport.post(received, sent, receive_splits, send_splits, part, True))


def _map_file(path: str, name: str, size: int) -> Tensor:
    """Map the file at `path`. Its unique `name` proves that the path means the same file here."""
    if not (os.path.islink(path) and name in os.readlink(path)):
        raise OSError("a local peer runs on another host, or in another container")
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
