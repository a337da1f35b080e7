"""Times that are taken on the device and read late, so that they cost no sync."""

import time
from collections import deque

import torch

from nimble_moe.telemetry.metrics import times
from nimble_moe.transport.custom_ops import hidden_from_modes


class Timestamp:
    """The moment at which the current stream gets here. On a CPU, that is now."""

    __slots__ = ("_seconds", "event")

    def __init__(self, device: torch.device) -> None:
        self._seconds, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))

    def has_passed(self) -> bool:
        return self.event is None or self.event.query()

    def since(self, earlier: "Timestamp") -> float:
        """Seconds. Both must have passed."""
        if self.event is None or earlier.event is None:
            return self._seconds - earlier._seconds
        return earlier.event.elapsed_time(self.event) / 1e3


_unread: deque[tuple[str, Timestamp, Timestamp]] = deque(maxlen=256)


def record_duration(name: str, began: Timestamp, ended: Timestamp) -> None:
    """It reaches the metrics in a later call, if the device is not there yet."""
    _unread.append((name, began, ended))
    while _unread and _unread[0][2].has_passed():
        name, began, ended = _unread.popleft()
        times.add(name, ended.since(began))


class AsyncHostCopy:
    """A copy of a tensor on the host, which may be read once `stamp` has passed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with hidden_from_modes():
            self.host = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
            self.host.copy_(tensor.detach(), non_blocking=True)
        self.stamp = Timestamp(tensor.device)
