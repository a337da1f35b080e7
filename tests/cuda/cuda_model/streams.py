"""Streams, events and futures, ordered by vector clocks.

Each stream numbers its operations. A clock says, for each stream, how many of them are certainly
over: before a stream's next operation, when an event fires, or as far as the host knows.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from threading import current_thread, main_thread
from types import SimpleNamespace
from typing import Any

import torch

from tests.cuda.cuda_model.faults import Fault, caller, report

CUDA = torch.device("cuda", 0)
Clock = dict["Stream", int]

_host: Clock = {}
_syncs: list[str] = []
_polls: list["Event"] = []  # the calling thread's queries since it last enqueued anything
_MAX_POLLS = 5  # this many queries of one event in a row count as a host sync
_microseconds = count(step=10)  # times follow the order of events, so that runs repeat


def has_finished(stream: "Stream", number: int, *clocks: Clock) -> bool:
    """Return whether the host or one of `clocks` has seen a stream's operation finish."""
    return _host.get(stream, 0) >= number or any(each.get(stream, 0) >= number for each in clocks)


def _advance(clock: Clock, to: Clock) -> None:
    clock.update({stream: n for stream, n in to.items() if n > clock.get(stream, 0)})


def count_host_sync() -> None:
    """Record that the host waits here."""
    _syncs.append(caller())
    if state.capturing:
        report(Fault.CAPTURE, f"a host sync at {caller()}")


def _synchronize(*clocks: Clock) -> None:
    count_host_sync()
    for clock in clocks:
        _advance(_host, clock)


class Stream:
    """Stands in for torch.cuda.Stream."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.clock: Clock = {self: 0}
        _streams.append(self)

    def enqueue(self) -> int:
        """Add an operation to the stream, and return its number."""
        self.clock[self] += 1
        _polls.clear()
        return self.clock[self]

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        _advance(self.clock, event.clock)
        self.enqueue()

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        _synchronize(self.clock)


class Event:
    """Stands in for torch.cuda.Event."""

    def __init__(self, enable_timing: bool = False) -> None:
        self.clock: Clock = {}
        self._timed, self._microseconds, self._captured = enable_timing, 0, False

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or state.current
        stream.enqueue()
        self.clock, self._captured = dict(stream.clock), state.capturing
        self._microseconds = next(_microseconds)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or state.current).wait_event(self)

    def synchronize(self) -> None:
        _synchronize(self.clock)

    def query(self) -> bool:
        is_caller = current_thread() is main_thread()
        if self._captured or (state.capturing and is_caller):
            report(Fault.CAPTURE, f"{caller()} queries an event during a capture, or from one")
        if is_caller and not self.has_fired():
            _polls.append(self)
            if _polls[-_MAX_POLLS:] == [self] * _MAX_POLLS:
                self.synchronize()
        return self.has_fired()

    def has_fired(self) -> bool:
        """Return whether the host has synchronised with all that the event follows."""
        return all(has_finished(*each) for each in self.clock.items())

    def elapsed_time(self, end: "Event") -> float:
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with enable_timing=True.")
        if not (self.has_fired() and end.has_fired()):
            report(Fault.EARLY_READ, f"{caller()} reads the time of an event that may be to come")
        return (end._microseconds - self._microseconds) / 1e3


class Future(torch.futures.Future):
    """Stands in for torch's Future. With `devices`, `wait` orders streams as on CUDA."""

    def __init__(self, *, devices: list | None = None) -> None:
        super().__init__()
        self._event = Event() if devices else None

    def set_result(self, result: Any) -> None:
        if self._event:
            self._event.record()
        super().set_result(result)

    def wait(self) -> Any:
        if self._event:
            self._event.wait()
            for tensor in super().wait():
                tensor.record_stream(state.current)
        return super().wait()


class _State:
    """The current stream, with the history of its changes, and whether a graph is captured."""

    def __init__(self) -> None:
        self.capturing = False
        self.switches = [(0, Stream())]  # (the next autograd node's number, the new stream)

    @property
    def current(self) -> Stream:
        return self.switches[-1][1]

    @current.setter
    def current(self, stream: Stream) -> None:
        if stream is not self.current:
            self.switches.append((torch._C._autograd._get_sequence_nr(), stream))


_streams: list[Stream] = []
state = _State()


@contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    """Stands in for torch.cuda.stream."""
    before, state.current = state.current, stream
    try:
        yield
    finally:
        state.current = before


@contextmanager
def graph_capture() -> Iterator[None]:
    """Work still runs, but what would spoil the capture of a CUDA graph is a fault."""
    state.capturing = True
    try:
        yield
    finally:
        state.capturing = False


@contextmanager
def host_syncs(allowed: int) -> Iterator[list[str]]:
    """Report more than `allowed` host syncs. Yields a list, filled on exit with their places."""
    first, places = len(_syncs), list[str]()
    yield places
    places += _syncs[first:]
    if len(places) > allowed:
        report(Fault.HOST_SYNC, f"{allowed} allowed, but the host waited at {', '.join(places)}")


def install() -> None:
    """Patch torch.cuda."""
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        current_stream=lambda device=None: state.current,
        set_stream=lambda stream: setattr(state, "current", stream),
        synchronize=lambda device=None: _synchronize(*(each.clock for each in _streams)),
        is_current_stream_capturing=lambda: state.capturing,
        _sleep=lambda cycles: state.current.enqueue(),
        device=lambda device: nullcontext(),
        current_device=lambda: CUDA.index,
        get_device_properties=lambda device: SimpleNamespace(uuid="model"),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda name: None, range_pop=lambda: None)
    torch.futures.Future = Future
