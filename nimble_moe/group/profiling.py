"""Gives an exchange its name: in the watchdog's lines, in profilers, and among the metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from nimble_moe.group.steering import CallTiming
from nimble_moe.telemetry.timestamps import Timestamp, record_duration
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent


def profiler_range(transport: Transport, name: str, event: CommEvent) -> AbstractContextManager:
    """A range for torch's profiler while that runs, and otherwise for Nsight."""
    transport.doing = name
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"nimble::{name}")
    return (
        torch.cuda.nvtx.range(f"nimble::{name}") if event.device.type == "cuda" else nullcontext()
    )


@contextmanager
def phase(
    transport: Transport, name: str, event: CommEvent, timing: CallTiming | None = None
) -> Iterator[None]:
    """`name` is such as "dispatch_forward". With a `timing`, its time counts from the gather."""
    if event.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        yield
        return
    began = timing.began if timing else Timestamp(event.device)
    with profiler_range(transport, name, event):
        yield
    ended = event.landed or Timestamp(event.device)
    if timing:
        timing.ended = ended
    record_duration(name, began, ended)
