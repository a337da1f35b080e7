"""Communication runs on a CUDA stream of its own, so that callers can compute meanwhile.

Outputs are allocated on the caller's stream and buffers on ours. Buffers never leave our stream, so
its order alone guards their reuse. The caller's tensors are held until the caller has waited, since
`record_stream` would keep their memory from reuse for as long as the host runs ahead. On a CPU,
work is done by the time that it has been issued.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache

import torch
from torch import Tensor
from torch.utils import dlpack

from nimble_moe.telemetry.timestamps import Timestamp

_ON_A_CPU = nullcontext()


@cache
def _stream(device: torch.device) -> "torch.cuda.Stream":
    # One for all groups: their collectives then run in the order in which they were called.
    return torch.cuda.Stream(device, priority=-1)


class CommEvent:
    """Work that was issued on the communication stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.landed: Timestamp | None = None  # None on a CPU
        self._held: list[Tensor] = []
        self._caller: torch.cuda.Stream | None = None

    def issue(self, *crossing: Tensor) -> AbstractContextManager:
        """Issue work after all that the caller has issued, on the caller's tensors `crossing`."""
        if self.on_gpu:
            self._caller = torch.cuda.current_stream(self.device)
            _stream(self.device).wait_stream(self._caller)
            self._held += crossing
        return self.resume()

    def resume(self) -> AbstractContextManager:
        """Issue more work on the same tensors, without waiting for what the caller issued since."""
        return self._on_our_stream() if self.on_gpu else _ON_A_CPU

    def wait(self) -> None:
        """Make the current stream wait. The host does not."""
        if self.landed is not None and self.landed.event is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(self.landed.event)
            if current == self._caller:
                self._held.clear()
            self._release()

    def has_landed(self) -> bool:
        return self.landed is None or self.landed.has_passed()

    def __del__(self) -> None:
        if self._held:  # nobody waited
            with suppress(RuntimeError):
                self._release()

    def _release(self) -> None:
        """The stream that will reuse the held tensors' memory waits before they are let go."""
        if self._held and self._caller is not None and self.landed and self.landed.event:
            self._caller.wait_event(self.landed.event)
        self._held.clear()

    @contextmanager
    def _on_our_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(_stream(self.device)):
            try:
                yield
            finally:
                self.landed = Timestamp(self.device)


def without_record_stream(buffer: Tensor) -> Tensor:
    """The same memory, as a tensor that the caching allocator does not know.

    ProcessGroupNCCL calls `record_stream` on all that it sends or receives point to point. For a
    buffer of our stream that is not needed, since the stream waits for every round.
    """
    return dlpack.from_dlpack(dlpack.to_dlpack(buffer))


def capturing(tensor: object) -> bool:
    """Whether a CUDA graph is being recorded, which rules out the count gather's host sync."""
    return getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing()
