"""Gives an exchange its name: in the watchdog's lines, in profilers, and among the metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from nimble_moe.exchange.steering import Lap
from nimble_moe.transport.clock import Stamp, note_time
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent


def labelled(transport: Transport, name: str, flight: CommEvent) -> AbstractContextManager:
    """A range for torch's profiler while that runs, and otherwise for Nsight."""
    transport.doing = name
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"nimble::{name}")
    return (
        torch.cuda.nvtx.range(f"nimble::{name}") if flight.device.type == "cuda" else nullcontext()
    )


@contextmanager
def phase(
    transport: Transport, name: str, flight: CommEvent, lap: Lap | None = None
) -> Iterator[None]:
    """`name` is such as "dispatch_forward". With a `lap`, its time counts from the gather."""
    if flight.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        yield
        return
    began = lap.began if lap else Stamp(flight.device)
    with labelled(transport, name, flight):
        yield
    ended = flight.landed or Stamp(flight.device)
    if lap:
        lap.ended = ended
    note_time(name, began, ended)
