"""The caching allocator and pinned memory, and the check of every access against earlier ones.

The allocator gives a freed block to the next tensor of the stream that allocated it, at once. So a
new block may still be in use by that stream's earlier work, and a freed one must be in use by no
other stream, unless `record_stream` has named it. Pinned blocks are kept until their copies end.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from tests.cuda.cuda_model.faults import Fault, caller, report
from tests.cuda.cuda_model.streams import Stream, count_host_sync, has_finished, state

Spans = list[tuple[int, int]]  # the first address of each stretch of bytes, and its end


class Part(NamedTuple):
    """Some of a tensor's bytes."""

    tensor: Tensor
    spans: Spans


class _Access(NamedTuple):
    """One operation's read or write of a block. `number` is its position on its stream."""

    stream: Stream
    number: int
    writes: bool
    spans: Spans
    name: str


class Block:
    """One allocation. It is an attribute of its storage, and so dies with the last tensor."""

    def __init__(self, storage: UntypedStorage, pinned: bool) -> None:
        self.pinned, self.stream, self.origin = pinned, state.current, caller()
        self.span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.recorded: set[Stream] = set()
        self.accesses: list[_Access] = []
        if not pinned:
            name = f"the last owner of the memory allocated at {self.origin}"
            latest = self.stream.clock[self.stream]
            self.accesses.append(_Access(self.stream, latest, True, [self.span], name))

    def unfinished(self, spans: Spans, writes: bool, *streams: Stream) -> Iterator[_Access]:
        """Yield the conflicting accesses for which none of `streams` has waited."""
        clocks = [stream.clock for stream in streams]
        for each in self.accesses:
            if (
                each.stream not in streams
                and (writes or each.writes)
                and not has_finished(each.stream, each.number, *clocks)
                and any(max(a, c) < min(b, d) for a, b in spans for c, d in each.spans)
            ):
                yield each

    def free(self) -> None:
        """Report any use by another stream that the allocator would not wait for."""
        if not self.pinned:
            for each in self.unfinished([self.span], True, self.stream, *self.recorded):
                report(Fault.FREED_IN_USE, f"allocated at {self.origin}, and used by {each.name}")
        self.accesses = []

    __del__ = free


class _Thread(threading.local):
    unchecked = False


_thread, _blocks = _Thread(), WeakSet[Block]()
recorded_streams: list[str] = []  # the origin of each block whose reuse `record_stream` delayed


@contextmanager
def unchecked() -> Iterator[None]:
    """Inside, all tensors are the CPU tensors that they really are."""
    before, _thread.unchecked = _thread.unchecked, True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        _thread.unchecked = before


def is_checked() -> bool:
    """Return whether this thread is outside `unchecked`."""
    return not _thread.unchecked


def block_of(tensor: Tensor) -> Block | None:
    """Return a tensor's allocation, or None for pageable host memory."""
    return None if _thread.unchecked else getattr(tensor.untyped_storage(), "block", None)


def on_device(tensor: Tensor) -> bool:
    """Return whether the model takes a tensor to be on the GPU."""
    return (block := block_of(tensor)) is not None and not block.pinned


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in a value and in any lists and tuples inside it."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def allocate(tensor: Tensor, pinned: bool = False) -> Tensor:
    """Register a new CPU tensor as device memory of the current stream, or as pinned memory."""
    storage = tensor.untyped_storage()
    storage.block = Block(storage, pinned)
    _blocks.add(storage.block)
    return tensor


def import_memory(tensor: Tensor) -> Tensor:
    """Register a tensor from DLPack. It may share a block, but the allocator does not know it."""
    storage = tensor.untyped_storage()
    for block in _blocks:
        if block.span[0] <= storage.data_ptr() < block.span[1]:
            storage.block, storage.is_foreign = block, True
    return tensor


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Model `Tensor.record_stream`."""
    block, is_foreign = block_of(tensor), hasattr(tensor.untyped_storage(), "is_foreign")
    if block and stream is not block.stream and not is_foreign:
        block.recorded.add(stream)
        recorded_streams.append(block.origin)


def _whole(tensor: Tensor) -> Part:
    """Return the range from a tensor's first byte to its last, including any gaps."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, length = tensor.data_ptr(), (last + 1) * tensor.element_size()
    return Part(tensor, [(start, start + length)] if tensor.numel() else [])


def launch(
    name: str,
    reads: Iterable[Tensor | Part],
    writes: Iterable[Tensor | Part],
    stream: Stream | None = None,
) -> None:
    """Enqueue one operation, on the current stream unless another is given."""
    stream, name = stream or state.current, f"{name} at {caller()}"
    number = stream.enqueue()
    for parts, is_write in (reads, False), (writes, True):
        for part in parts:
            tensor, spans = part if isinstance(part, Part) else _whole(part)
            if block := block_of(tensor):
                for each in block.unfinished(spans, is_write, stream):
                    report(Fault.RACE, f"{name} does not wait for {each.name}")
                while block.accesses and has_finished(*block.accesses[0][:2]):
                    del block.accesses[0]
                block.accesses.append(_Access(stream, number, is_write, spans, name))


def use_on_host(tensor: Tensor, writes: bool = False) -> None:
    """Report a fault if the host uses a tensor before the device has finished with it."""
    if block := block_of(tensor):
        for each in block.unfinished(_whole(tensor).spans, writes):
            fault = Fault.RACE if writes else Fault.EARLY_READ
            report(fault, f"the host at {caller()} does not wait for {each.name}")


def require_device(name: str, tensors: Iterable[Tensor]) -> None:
    """Report a fault if the operation `name` was given a host tensor."""
    if not all(map(on_device, tensors)):
        report(Fault.WRONG_DEVICE, f"{name} at {caller()}")


def copy(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Model a copy to or from the device."""
    launch("a copy", [source], [target])
    if not non_blocking:
        state.current.synchronize()
    elif not (block_of(target) and block_of(source)):
        count_host_sync()  # with pageable memory the host may wait, but cannot rely on it
