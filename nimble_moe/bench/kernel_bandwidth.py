"""Times each Triton kernel beside its torch reference and a plain device copy.

A kernel's bandwidth is the bytes that it must read and write, divided by the time of a launch.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels import TORCH, TRITON, Kernels
from nimble_kernels.copy_segments import BYTE_SEGMENT, ByteSegments
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.mark_tokens import WORD_BITS
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, ItemRange, PassTensors, RowMap, wire_format
from nimble_kernels.views import as_bytes
from nimble_moe.config import Config
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.group.metadata_exchange import HEADER_LENGTH
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.topology import Topology

_TOP_K = 8
_COPIES_PER_TOKEN = 4  # as when top-8 routing meets two nodes
_NUM_SEGMENTS = 64


class KernelCall(NamedTuple):
    """A launch to time.

    Attributes:
        kernel: The label of its line in the output.
        num_bytes: The bytes that it reads and writes, or 0 where only its time matters.
        launch: Runs it once, with the given implementation of the kernels.
    """

    kernel: str
    num_bytes: int
    launch: Callable[[Kernels], object]


class KernelSpeed(NamedTuple):
    """The times of a KernelCall.

    Attributes:
        kernel: As in the call.
        num_bytes: As in the call.
        seconds: The time of one launch of the Triton kernel.
        reference_seconds: The time of the torch reference.
    """

    kernel: str
    num_bytes: int
    seconds: float
    reference_seconds: float


def copy_rate(device: torch.device, size: int, repeats: int) -> float:
    """Return the bytes a second, read plus written, of torch's own copy of `size` bytes."""
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    return 2 * size / _seconds_per_launch(partial(target.copy_, source), device, repeats)


def time_calls(
    calls: Iterator[KernelCall], device: torch.device, repeats: int
) -> Iterator[KernelSpeed]:
    """Time each call, in runs of `repeats` launches for Triton and of one for the reference."""
    for call in calls:
        seconds = _seconds_per_launch(partial(call.launch, TRITON), device, repeats)
        reference_seconds = _seconds_per_launch(partial(call.launch, TORCH), device, 1)
        yield KernelSpeed(call.kernel, call.num_bytes, seconds, reference_seconds)


def data_calls(device: torch.device, size: int, hidden: int) -> Iterator[KernelCall]:
    """Yield the kernels that move tokens, on about `size` bytes of bf16 rows in a random order."""
    num_tokens = max(size // (2 * hidden * _COPIES_PER_TOKEN), 1)
    tokens = torch.randn(num_tokens, hidden, device=device).bfloat16()
    grads = tokens.repeat(_COPIES_PER_TOKEN, 1)
    rows = tokens.repeat(_COPIES_PER_TOKEN, 1)
    weights = torch.ones(len(rows), device=device)
    places = torch.randperm(len(rows), device=device).view(num_tokens, _COPIES_PER_TOKEN)
    to_arena = _make_row_map(places, NEW_SUM)
    to_experts = _make_row_map(places, TO_EXPERT)
    bf16 = _make_buffers(tokens, rows, payload_bytes=2 * hidden)
    fp8 = _make_buffers(tokens, rows, payload_bytes=fp8_row_bytes(hidden))
    all_tokens = ItemRange(0, num_tokens, 0, 0)
    copy_arguments = as_bytes(rows), as_bytes(grads), as_bytes(rows), _reversing_segments(rows)

    yield KernelCall(
        "copy_segments",
        2 * rows.nbytes,
        lambda kernels: kernels.copy_segments(*copy_arguments, 0),
    )
    yield KernelCall(
        "scatter_rows",
        tokens.nbytes + rows.nbytes,
        lambda kernels: kernels.scatter_rows(bf16, to_arena, None, False)(all_tokens),
    )
    yield KernelCall(
        "... as fp8",
        tokens.nbytes + fp8.arena.nbytes,
        lambda kernels: kernels.scatter_rows(fp8, to_arena, None, True)(all_tokens),
    )
    yield KernelCall(
        "reduce_rows",
        tokens.nbytes + rows.nbytes,
        lambda kernels: kernels.reduce_rows(bf16, to_experts, weights)(all_tokens),
    )
    yield KernelCall(
        "weight_grads",
        3 * rows.nbytes,
        lambda kernels: kernels.weight_grads(grads, rows, weights),
    )


def routing_calls(device: torch.device, num_tokens: int, num_experts: int) -> Iterator[KernelCall]:
    """Yield the kernels that count tokens, for top-8 routing on two nodes of eight GPUs."""
    planner = TokenPlanner(Topology.load("h100"), None, Config(mode="dedup"), GPU_COSTS)
    counter = TokenCounter(planner, 0, num_experts, device)
    ids = torch.randint(num_experts, (num_tokens, _TOP_K), device=device)
    num_blocks = planner.blocks
    yield KernelCall(
        "count_routes", 0, lambda kernels: kernels.count_routes(ids, counter.lists, num_blocks)
    )
    yield KernelCall(
        "+ pack_counts", 0, lambda kernels: counter.count(kernels, ids, [0] * HEADER_LENGTH, False)
    )
    num_words = -(-num_tokens // WORD_BITS)
    yield KernelCall(
        "mark_tokens", 0, lambda kernels: kernels.mark_tokens(ids, num_experts, num_words)
    )
    ranges = ids.new_tensor([[0, 0, num_tokens, 1]] * planner.fabric.size, dtype=torch.int32)
    yield KernelCall(
        "reassign_choices", 0, lambda kernels: kernels.reassign_choices(ids, ranges, 1, 1)
    )


def _seconds_per_launch(launch: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Return the median of three runs of `repeats` launches, after one run that warms up."""
    runs = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            launch()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        runs.append((time.perf_counter() - start) / repeats)
    return float(np.median(runs[1:]))


def _make_row_map(places: Tensor, flags: int) -> RowMap:
    """Map each token to its rows `places` [T, copies]. A slot is 4 × row + flags, or else -1."""
    num_tokens = len(places)
    unused = torch.full_like(places, -1)
    own_token = -1 - torch.arange(num_tokens, device=places.device)[:, None]
    slots = torch.cat([places * 4 + flags, unused, own_token], 1).int()
    return RowMap(slots, slots.new_empty(num_tokens, _TOP_K))


def _make_buffers(tokens: Tensor, expert_rows: Tensor, payload_bytes: int) -> PassTensors:
    """Add an arena with a row of `payload_bytes` for each of the experts' rows."""
    wire = wire_format(payload_bytes, _TOP_K, 0, False)
    arena = tokens.new_zeros(len(expert_rows), wire.row_bytes, dtype=torch.uint8)
    return PassTensors(tokens, arena, expert_rows, wire)


def _reversing_segments(rows: Tensor) -> ByteSegments:
    """Cut `rows` into segments of whole rows, which are copied in the opposite order."""
    edges = np.linspace(0, len(rows), _NUM_SEGMENTS + 1).astype(np.int64) * rows[0].nbytes
    table = [(0, 1, start, 0, rows.nbytes - end, end - start) for start, end in pairwise(edges)]
    return ByteSegments(np.array(table, BYTE_SEGMENT), 1, rows.device)
