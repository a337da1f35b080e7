"""Gives an exchange its name: in the watchdog's lines, in profilers, and among the metrics."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from nimble_moe.exchange.clock import Stamp
from nimble_moe.exchange.steering import Lap
from nimble_moe.exchange.streams import Flight
from nimble_moe.exchange.transport import Transport
from nimble_moe.monitor.metrics import times

_unread: deque[tuple[str, Stamp, Stamp]] = deque(maxlen=256)


@contextmanager
def phase(
    transport: Transport, name: str, flight: Flight, lap: Lap | None = None
) -> Iterator[None]:
    """`name` is such as "dispatch_forward". With a `lap`, its time counts from the gather."""
    transport.doing, on_gpu = name, flight.device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        yield
        return
    began, label = lap.began if lap else Stamp(flight.device), f"nimble::{name}"
    with (
        torch.profiler.record_function(label) if torch.autograd._profiler_enabled() else _NOTHING,
        torch.cuda.nvtx.range(label) if on_gpu else _NOTHING,
    ):
        yield
    ended = flight.landed or Stamp(flight.device)
    if lap:
        lap.ended = ended
    _unread.append((name, began, ended))
    while _unread and _unread[0][2].has_passed():
        name, began, ended = _unread.popleft()
        times.add(name, ended.since(began))


_NOTHING = nullcontext()
