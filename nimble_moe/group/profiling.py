"""Names and times an exchange: for profilers, for the watchdog's log lines and for the metrics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from nimble_moe.group.steering import CallTiming
from nimble_moe.telemetry.timestamps import Timestamp, record_duration
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.streams import CommEvent


def profiler_range(transport: Transport, name: str, event: CommEvent) -> AbstractContextManager:
    """Name an exchange, without timing it.

    Args:
        transport: The group, whose watchdog uses the name if the exchange stalls.
        name: The exchange's name, such as "dispatch_forward".
        event: The exchange's work on the communication stream.

    Returns:
        A range called "nimble::<name>": for torch's profiler while that runs, and otherwise for
        Nsight if the exchange is on a GPU.
    """
    transport.current_call = name
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"nimble::{name}")
    if event.device.type == "cuda":
        return torch.cuda.nvtx.range(f"nimble::{name}")
    return nullcontext()


@contextmanager
def timed_exchange(
    transport: Transport, name: str, event: CommEvent, timing: CallTiming | None = None
) -> Iterator[None]:
    """Name and time the exchange that the block issues. Under CUDA graph capture, do neither.

    Args:
        transport: The group, whose watchdog uses the name if the exchange stalls.
        name: The exchange's name, such as "dispatch_forward". Its time is reported under it.
        event: The exchange's work on the communication stream.
        timing: The call timing, if this is the first exchange after a timed count gather. The time
            then counts from the end of the gather, and its end is stored in `timing`.
    """
    if event.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        yield
        return
    began = timing.began if timing else Timestamp(event.device)
    with profiler_range(transport, name, event):
        yield
    ended = event.end_timestamp or Timestamp(event.device)
    if timing:
        timing.ended = ended
    record_duration(name, began, ended)
