"""ProcessGroupNCCL as it is since torch 2.8, on top of gloo groups.

- A blocking collective runs on the current stream, and returns no Work.
- An asynchronous one runs on its group's stream, which first waits for the current one. Its tensors
  are stashed until `Work.wait`, which makes the current stream wait and not the host.
- A batch of sends and receives always runs on the group's stream. It stashes nothing, and calls
  `record_stream` on each tensor. An empty batch returns no Work.
- NCCL ignores tags, and pairs operations by their order alone. So before bytes move, the two ranks
  of each pair compare their operations. A difference is reported as a fault instead of hanging.
"""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tests.cuda.cuda_model import memory
from tests.cuda.cuda_model.faults import Fault, caller, report
from tests.cuda.cuda_model.memory import tensors_in, unchecked
from tests.cuda.cuda_model.streams import Event, Future, Stream, on_stream, state

# Each collective, and whether its first argument is its input as well as its output.
_COLLECTIVES = {
    "allreduce": True,
    "broadcast": True,
    "allgather": False,
    "all_gather_single": False,
    "_allgather_base": False,
    "reduce_scatter_single": False,
    "_reduce_scatter_base": False,
    "all_to_all_single": False,
    "alltoall_base": False,
}
_ORDER_TAG, _DATA_TAG = 1, 2
_TIMEOUT = timedelta(seconds=60)
_gloo = {"send": ProcessGroup.send, "recv": ProcessGroup.recv}
_batches: dict[str, list[tuple[str, Tensor, int]]] = {}  # the open ones, by their group's name
_stashes: list[tuple[Event, list[Tensor]]] = []
_torch_version = SimpleNamespace(before_2_8=False)

Amounts = dict[int, list[int]]  # for each peer in the group: the bytes for it, and those from it


class Work:
    """The handle of an asynchronous operation. It keeps `stash` alive until it is waited for."""

    def __init__(self, stream: Stream, outputs: list[Tensor], stash: list[Tensor]) -> None:
        self._end, self._outputs, self._stash = stream.record_event(), outputs, stash
        self._future = Future(devices=["cuda"])
        with on_stream(stream):
            self._future.set_result(outputs)
        if (
            not state.capturing
        ):  # if nobody waits, torch frees the stash once the collective is over
            _stashes[:] = [(end, held) for end, held in _stashes if held and not end.has_fired()]
            _stashes.append((self._end, stash))

    def wait(self) -> bool:
        self._end.wait()
        self._stash.clear()
        return True

    def is_completed(self) -> bool:
        return self._end.query()

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future:
        return self._future


@contextmanager
def torch_before_2_8() -> Iterator[None]:
    """Act as torch before 2.8, which ran blocking collectives on the group's stream too."""
    _torch_version.before_2_8 = True
    try:
        yield
    finally:
        _torch_version.before_2_8 = False


@cache
def _stream(group_name: str) -> Stream:
    return Stream()


def _out_of_order(detail: str) -> NoReturn:
    report(Fault.COLLECTIVE_ORDER, f"rank {dist.get_rank()} at {caller()}: {detail}")
    raise dist.DistBackendError(f"NCCL would hang or mix up messages: {detail}")


def _check_same_operation(group: ProcessGroup, name: str, amounts: Amounts) -> None:
    """Raise unless each peer in `amounts` has this as its next operation with this rank."""
    if threading.current_thread() is not threading.main_thread():
        _out_of_order(f"{name} comes from another thread")
    world, ranks, works, peer_calls = dist.group.WORLD, dist.get_process_group_ranks(group), [], {}
    operation = zlib.crc32(f"{name} {group.group_name}".encode())
    for peer in amounts.keys() - {group.rank()}:
        own_call, peer_calls[peer] = torch.tensor([[operation, *amounts[peer]], [0, 0, 0]])
        works.append(_gloo["recv"](world, [peer_calls[peer]], ranks[peer], _ORDER_TAG))
        works.append(_gloo["send"](world, [own_call], ranks[peer], _ORDER_TAG))
    try:
        for work in works:
            work.wait(_TIMEOUT)
    except RuntimeError as error:
        _out_of_order(f"a peer does not join {name} ({error})")
    for peer, peer_call in peer_calls.items():
        if peer_call.tolist() != [operation, *amounts[peer][::-1]]:
            _out_of_order(f"rank {ranks[peer]} meets {name} with another call, group or size")


def barrier(name: str, ranks: list[int]) -> None:
    """Wait until `ranks` have reached an operation that moves no bytes."""
    _check_same_operation(dist.group.WORLD, name, {rank: [0, 0] for rank in ranks})


def _amounts(group: ProcessGroup, output: Any, input: Any, *splits: list[int]) -> Amounts:
    """Return a collective's bytes for each peer. Only an all-to-all has `splits`."""
    size, sides = group.size(), []
    for tensors, rows in zip((output, input), splits or ((), ()), strict=True):
        total = sum(each.nbytes for each in tensors_in(tensors))
        rows = [*map(int, rows)] or [1] * size
        sides.append([total * count // max(sum(rows), 1) for count in rows])
    received, sent = sides if splits else (sides[1], sides[1])
    return {peer: [sent[peer], received[peer]] for peer in range(size)}


def _check_tensors(tensors: list[Tensor]) -> None:
    if not all(memory.on_device(each) and each.is_contiguous() for each in tensors):
        raise ValueError("NCCL takes only contiguous CUDA tensors.")


def _collective(over_gloo: Callable[..., Any], name: str, in_place: bool) -> Callable[..., Any]:
    """Wrap one of ProcessGroup's collectives, so that it follows NCCL's rules for streams."""

    @wraps(over_gloo)
    def call(group: ProcessGroup, *args: Any) -> Work | None:
        *data, options = args
        data = data * 2 if in_place else data
        outputs, inputs = tensors_in(data[0]), tensors_in(data[1])
        _check_tensors(outputs + inputs)
        with unchecked():
            _check_same_operation(group, name, _amounts(group, *data))
            if work := over_gloo(group, *args):
                work.wait()
        if not (options.asyncOp or _torch_version.before_2_8):
            return memory.launch(name, inputs, outputs)
        stream = _stream(group.group_name)
        stream.wait_stream(state.current)
        memory.launch(name, inputs, outputs, stream)
        return Work(stream, outputs, outputs + inputs)

    return call


def _point_to_point(kind: str) -> Callable[..., None]:
    def call(group: ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> None:
        if group.group_name not in _batches:
            raise NotImplementedError("Outside a batch, NCCL would build a new communicator.")
        _check_tensors(tensors)
        _stream(group.group_name).wait_stream(state.current)
        memory.record_stream(tensors[0], _stream(group.group_name))
        _batches[group.group_name].append((kind, tensors[0], peer))

    return call


def _start_coalescing(group: ProcessGroup, device: torch.device) -> None:
    _batches[group.group_name] = []


def _end_coalescing(group: ProcessGroup, device: torch.device) -> Work | None:
    if not (batch := _batches.pop(group.group_name)):
        return None
    amounts: Amounts = defaultdict(lambda: [0, 0])
    for kind, tensor, peer in batch:
        amounts[peer][kind == "recv"] += tensor.nbytes
    with unchecked():
        _check_same_operation(group, "a batch", amounts)
        for work in [_gloo[kind](group, [tensor], peer, _DATA_TAG) for kind, tensor, peer in batch]:
            work.wait()
    sent, received = ([tensor for kind, tensor, _ in batch if kind == each] for each in _gloo)
    memory.launch("a batch of sends and receives", sent, received, _stream(group.group_name))
    return Work(_stream(group.group_name), [], [])


def install() -> None:
    """Patch ProcessGroup, so that gloo groups act as NCCL groups."""
    for name, in_place in _COLLECTIVES.items():
        if hasattr(ProcessGroup, name):  # releases differ in their names
            operation = "all_to_all" if "all_to_all" in name or "alltoall" in name else name
            setattr(
                ProcessGroup, name, _collective(getattr(ProcessGroup, name), operation, in_place)
            )
    ProcessGroup.send, ProcessGroup.recv = map(_point_to_point, _gloo)
    ProcessGroup._start_coalescing = _start_coalescing
    ProcessGroup._end_coalescing = _end_coalescing
    dist.get_backend_config = lambda group=None: "cuda:nccl"
