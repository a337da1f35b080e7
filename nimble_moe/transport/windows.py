"""A rank's *window*: one buffer that the other GPUs of its node have mapped, and it theirs.

Kernels load and store in all of them and never wait. A *fence* orders that: nothing that a rank
launches after one begins before all that its mates launched before it has ended.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nimble_kernels.windows import MOST_WINDOWS, Windows
from nimble_moe.errors import ExchangeFailed
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.local_peers import LocalPeers
from nimble_moe.transport.shared_files import SharedFiles
from nimble_moe.transport.symmetric_memory import SymmetricMemory

_ALIGNMENT = 256


class Window:
    """Building one, and every method, is collective among the mates.

    Args:
        transport: the group.
        members: the group's ranks on this rank's node, in order.
        device: this rank's.
        size: the bytes of each window, with its header.
        seconds: how long to wait for a mate while setting up.
        header: the int32 at its start that `gather` can carry.

    Raises:
        ExchangeFailed: on all mates, if any cannot set it up. The group stays usable.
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
        if len(members) > MOST_WINDOWS:
            raise ExchangeFailed(f"a node has {len(members)} ranks, and {MOST_WINDOWS} is the most")
        self._transport, self._members, self.device = transport, members, device
        self._seconds, self._header = seconds, header
        self._rows_at = header_bytes(header)
        self._map(max(size, self._rows_at + _ALIGNMENT))

    def fence(self, part: str) -> None:
        """`part` names it in the watchdog's lines."""
        self.memory.fence(part)

    def gather(self, record: Tensor | int) -> Tensor:
        """[mates, header] int32: every mate's record, which may be shorter. It is a fence too.

        Another fence must follow before the next gather, or a mate could miss this one's record.
        """
        own = self._headers[self._place]
        if isinstance(record, int):
            own.fill_(record)
        else:
            own[: len(record)].copy_(record)
        self.fence("the fence before its first step")
        return torch.stack(self._headers)

    def reserve(self, row_bytes: int, most: int) -> None:
        """Make room for so many bytes of rows. Growing adds a margin, up to `most`, and syncs."""
        if (needed := self._rows_at + row_bytes) > self.size:
            self.fence("the fence before its windows grow")  # a late mate gets the group's timeout
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            try:
                self._map(max(needed, min(needed + needed // 8, most)))
            except ExchangeFailed as error:
                raise ExchangeFailed(
                    f"This node's windows had to grow to {needed} bytes, but {error}. "
                    "Free some memory, or set nvlink='collective'."
                ) from error

    def _map(self, size: int) -> None:
        local_peers = LocalPeers(self._transport, self._members, self._seconds)
        kind = SharedFiles if self.device.type == "cpu" else SymmetricMemory
        size -= size % -16
        with torch.inference_mode(False):  # it outlives this call, and is written in place
            self.memory: SharedFiles | SymmetricMemory = kind(local_peers, size, self.device)
            buffers = self.memory.buffers
            self._headers = [each[: 4 * self._header].view(torch.int32) for each in buffers]
            rows = [each[self._rows_at :] for each in buffers]
            rows.insert(0, rows.pop(local_peers.place))
            pointers = torch.tensor([each.data_ptr() for each in rows], device=self.device)
        self.rows, self.size, self._place = Windows(rows, pointers), size, local_peers.place


def header_bytes(header: int) -> int:
    """What a header of so many int32 takes of a window."""
    return 4 * header - 4 * header % -_ALIGNMENT
