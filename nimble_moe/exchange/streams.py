"""Communication runs on a CUDA stream of its own, so that callers can compute meanwhile.

Outputs are allocated on the caller's stream and buffers on ours. Buffers never leave our stream, so
its order alone guards their reuse. On a CPU, work is done by the time that it has been issued.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from nimble_moe.exchange.clock import Stamp


@cache
def _stream(device: torch.device) -> "torch.cuda.Stream":
    # One for all groups: their collectives then run in the order in which they were called.
    return torch.cuda.Stream(device, priority=-1)


class Flight:
    """Work that was issued on the communication stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.landed: Stamp | None = None  # None on a CPU

    @contextmanager
    def issue(self, *crossing: Tensor) -> Iterator[None]:
        """Issue work after all that the caller has issued, on the caller's tensors `crossing`."""
        if self.device.type != "cuda":
            yield
            return
        stream = _stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in crossing:
            tensor.record_stream(stream)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield
            self.landed = Stamp(self.device)

    def wait(self) -> None:
        """Make the current stream wait. The host does not."""
        if self.landed is not None and self.landed.event is not None:
            torch.cuda.current_stream(self.device).wait_event(self.landed.event)

    def has_landed(self) -> bool:
        return self.landed is None or self.landed.has_passed()


def capturing(tensor: object) -> bool:
    """Whether a CUDA graph is being recorded, which rules out the count gather's host sync."""
    return getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing()
