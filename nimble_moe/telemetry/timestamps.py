"""Times and values that are taken on the device and read later, so that they cost no host sync."""

import time
from collections import deque

import torch

from nimble_moe.telemetry.totals import durations


class Timestamp:
    """The moment at which the current stream reaches this point. On a CPU, that is now.

    Args:
        device: The device whose current stream is timed.

    Attributes:
        event: The CUDA event that marks the moment, or None on a CPU.
    """

    __slots__ = ("_host_seconds", "event")

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self.event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))

    def has_passed(self) -> bool:
        """Return whether the stream has reached this point. This never blocks."""
        return self.event is None or self.event.query()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Return the seconds from `earlier` to this timestamp. Both must have passed."""
        if self.event is None or earlier.event is None:
            return self._host_seconds - earlier._host_seconds
        return earlier.event.elapsed_time(self.event) / 1e3


# The arguments of `record_duration`, for as long as the device has not reached the end.
_pending: deque[tuple[str, Timestamp, Timestamp]] = deque(maxlen=256)


def record_duration(name: str, began: Timestamp, ended: Timestamp) -> None:
    """Add a duration to the metrics: now if it has ended, and otherwise during a later call.

    Args:
        name: What was timed. The metric's key is "nimble/time/<name>_ms".
        began: The start of the duration.
        ended: Its end.
    """
    _pending.append((name, began, ended))
    while _pending and _pending[0][2].has_passed():
        name, began, ended = _pending.popleft()
        durations.add(name, ended.seconds_since(began))


class AsyncHostCopy:
    """Starts to copy a tensor to the host, without waiting for the device.

    The copy issues torch operations. If a recompute might not repeat it, build it inside
    `hidden_from_modes()`, so that selective checkpointing does not see them.

    Args:
        tensor: A tensor of any shape and dtype, on any device.

    Attributes:
        host: The copy. Read it only after `stamp` has passed.
        stamp: The end of the copy.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.host = torch.empty(
            tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
        )
        self.host.copy_(tensor.detach(), non_blocking=True)
        self.stamp = Timestamp(tensor.device)
