"""A rank's *window*: one buffer that all other GPUs of its node have mapped.

Kernels load and store in all of a node's windows, and never wait for each other. A *fence* puts
their accesses in order: nothing that a rank launches after a fence begins until everything that its
local peers launched before the fence has ended.

A window begins with a small int32 header, through which the local peers can gather a record. The
rest of it holds rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nimble_kernels.windows import MAX_WINDOWS, MappedWindows
from nimble_moe.errors import ExchangeFailed
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.local_peers import LocalPeers
from nimble_moe.transport.shared_files import SharedFiles
from nimble_moe.transport.symmetric_memory import SymmetricMemory

_ROWS_ALIGNMENT = 256  # in bytes
_SIZE_ALIGNMENT = 16


class Window:
    """This rank's window, and its mappings of the windows of its local peers.

    The constructor and every method are collective among the ranks of the node.

    Args:
        transport: The group's transport.
        members: The group's ranks on this node, in order, including this rank.
        device: This rank's device.
        size: The bytes in each window, including the header.
        seconds: How long to wait for a local peer in each step of the set-up.
        header: The number of int32 in the header, which is the longest record for `gather`.

    Attributes:
        size: The current bytes in each window.
        rows: The part of every window that holds rows, as the kernels take it.
        memory: The allocation behind the windows.

    Raises:
        ExchangeFailed: Some rank of the node could not set up its window. All of the node's ranks
            raise it, and the group stays usable.
    """

    def __init__(
        self,
        transport: Transport,
        members: Sequence[int],
        device: torch.device,
        size: int,
        seconds: float,
        header: int = 1,
    ) -> None:
        if len(members) > MAX_WINDOWS:
            raise ExchangeFailed(
                f"a node has {len(members)} ranks, and windows support at most {MAX_WINDOWS}"
            )
        self.device = device
        self._transport = transport
        self._members = members
        self._seconds = seconds
        self._header_length = header
        self._rows_offset = header_bytes(header)
        self._allocate(max(size, self._rows_offset + _ROWS_ALIGNMENT))

    def fence(self, part: str) -> None:
        """Issue a fence. On a GPU the current stream waits, and on a CPU the host.

        Args:
            part: The fence's name in the watchdog's log lines.
        """
        self.memory.fence(part)

    def gather(self, record: Tensor | int) -> Tensor:
        """Gather a record from every rank of the node through the headers. This includes a fence.

        Another fence must come before the next gather. Otherwise a rank could overwrite its record
        before a local peer has read it.

        Args:
            record: [at most header] int32, or an integer with which to fill the header.

        Returns:
            [members, header] int32, every rank's whole header, in the order of `members`.
        """
        own_header = self._headers[self._local_index]
        if isinstance(record, int):
            own_header.fill_(record)
        else:
            own_header[: len(record)].copy_(record)
        self.fence("the fence before its first step")
        return torch.stack(self._headers)

    def reserve(self, rows_bytes: int, max_size: int) -> None:
        """Grow the windows if they are too small. That syncs the device and loses their contents.

        Args:
            rows_bytes: The bytes needed for all rows together. It is the same on the whole node.
            max_size: A window that grows gets a margin of an eighth, but only up to this size.

        Raises:
            ExchangeFailed: Some rank of the node could not allocate or map the larger windows.
        """
        needed = self._rows_offset + rows_bytes
        if needed <= self.size:
            return
        # In this fence a late peer gets the group's timeout, and not the set-up's shorter one.
        self.fence("the fence before its windows grow")
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        try:
            self._allocate(max(needed, min(needed + needed // 8, max_size)))
        except ExchangeFailed as error:
            raise ExchangeFailed(
                f"This node's windows had to grow to {needed} bytes, but {error}. "
                "Free some memory, or set nvlink='collective'."
            ) from error

    def _allocate(self, size: int) -> None:
        """Allocate a new window of at least `size` bytes, and map those of the local peers."""
        peers = LocalPeers(self._transport, self._members, self._seconds)
        memory_class = SharedFiles if self.device.type == "cpu" else SymmetricMemory
        size += -size % _SIZE_ALIGNMENT
        # Inference tensors could not be written in place by later calls outside inference mode.
        with torch.inference_mode(False):
            self.memory: SharedFiles | SymmetricMemory = memory_class(peers, size, self.device)
            buffers = self.memory.buffers
            header_end = 4 * self._header_length
            self._headers = [buffer[:header_end].view(torch.int32) for buffer in buffers]
            rows = [buffer[self._rows_offset :] for buffer in buffers]
            rows.insert(0, rows.pop(peers.local_index))  # the kernels expect this rank's first
            pointers = torch.tensor([buffer.data_ptr() for buffer in rows], device=self.device)
        self.rows = MappedWindows(rows, pointers)
        self.size = size
        self._local_index = peers.local_index


def header_bytes(header: int) -> int:
    """Return the bytes that a header of `header` int32 takes in a window, with its padding."""
    length = 4 * header
    return length + -length % _ROWS_ALIGNMENT
