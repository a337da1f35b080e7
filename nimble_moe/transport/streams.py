"""Runs communication on a separate CUDA stream, so that callers can compute in the meantime.

Outputs are allocated on the caller's stream, and the arena on the communication stream. The arena
is used on no other stream, so stream order alone makes its reuse safe.

The caller's tensors are used on both streams. They are kept alive until the caller's stream has
waited for the communication. `record_stream` would also be safe, but it would keep their memory
from being reused for as long as the host runs ahead of the GPU.

On a CPU there are no streams, and work has finished by the time that it has been issued.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache

import torch
from torch import Tensor
from torch.utils import dlpack

from nimble_moe.telemetry.timestamps import Timestamp

_NO_STREAM = nullcontext()


@cache
def _comm_stream(device: torch.device) -> "torch.cuda.Stream":
    """Return the stream that all groups share, so that collectives run in the order of issue."""
    return torch.cuda.Stream(device, priority=-1)


class CommEvent:
    """Tracks some work on the communication stream, and keeps its tensors alive until the wait.

    Example:
        event = CommEvent(device)
        with event.issue(input, output):
            ...  # kernels and collectives, on the communication stream
        ...  # other work, on the caller's stream
        event.wait()

    Args:
        device: The device on which the work runs.

    Attributes:
        on_gpu: Whether `device` is a CUDA device.
        end_timestamp: The end of the work issued so far. It is None before any, and on a CPU.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.end_timestamp: Timestamp | None = None
        self._held: list[Tensor] = []  # the caller's tensors that the work uses
        self._caller: torch.cuda.Stream | None = None  # the stream that was current in `issue`

    def issue(self, *crossing: Tensor) -> AbstractContextManager:
        """Make the communication stream wait for all that the caller has issued so far.

        Args:
            *crossing: Every tensor from the caller's stream that the work reads or writes.

        Returns:
            A context in which the communication stream is the current one.
        """
        if self.on_gpu:
            self._caller = torch.cuda.current_stream(self.device)
            _comm_stream(self.device).wait_stream(self._caller)
            self._held += crossing
        return self.resume()

    def resume(self) -> AbstractContextManager:
        """Return a context for more work on the same tensors, with no new wait for the caller."""
        return self._on_comm_stream() if self.on_gpu else _NO_STREAM

    def wait(self) -> None:
        """Make the current stream wait for the work, and release its tensors. The host goes on."""
        if self.end_timestamp is not None and self.end_timestamp.event is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(self.end_timestamp.event)
            if current == self._caller:
                self._held.clear()
            self._release()

    def has_finished(self) -> bool:
        """Return whether the device has finished the work, without blocking."""
        return self.end_timestamp is None or self.end_timestamp.has_passed()

    def __del__(self) -> None:
        if self._held:  # nobody called `wait`
            with suppress(RuntimeError):
                self._release()

    def _release(self) -> None:
        """Drop the held tensors. First the caller's stream, which will reuse them, has to wait."""
        end = self.end_timestamp
        if self._held and self._caller is not None and end and end.event:
            self._caller.wait_event(end.event)
        self._held.clear()

    @contextmanager
    def _on_comm_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(_comm_stream(self.device)):
            try:
                yield
            finally:
                self.end_timestamp = Timestamp(self.device)


def without_record_stream(buffer: Tensor) -> Tensor:
    """Hide a buffer from the caching allocator, so that `record_stream` has no effect on it.

    ProcessGroupNCCL calls `record_stream` on all that it sends or receives point to point. The
    arena does not need that, because the communication stream waits for every round.

    Args:
        buffer: A tensor that was allocated on the communication stream.

    Returns:
        A tensor of the same shape, dtype and memory.
    """
    return dlpack.from_dlpack(dlpack.to_dlpack(buffer))


def is_capturing(tensor: object) -> bool:
    """Test whether a CUDA graph is being captured, which rules out the count gather's host sync.

    Args:
        tensor: The caller's input. Anything but a CUDA tensor gives False.

    Returns:
        Whether the current stream is capturing.
    """
    return getattr(tensor, "is_cuda", False) and torch.cuda.is_current_stream_capturing()
