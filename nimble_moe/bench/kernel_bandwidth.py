"""Each kernel's speed beside a plain device copy and its torch reference.

Bandwidth is the bytes that must be read and written, over the time of a launch.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from nimble_kernels import TORCH, TRITON, Kernels
from nimble_kernels.copy_segments import SEGMENT, Segments
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step, wire_format
from nimble_kernels.tables import as_bytes
from nimble_moe.config import Config
from nimble_moe.dispatch.counts import TokenCounter
from nimble_moe.group.metadata_exchange import HEADER
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.topology import Topology

_COPIES = 4  # of each row, as when top-8 routing meets two nodes
Call = tuple[str, int, Callable[[Kernels], object]]  # a name, the bytes that it moves, and a launch


class Speed(NamedTuple):
    kernel: str
    moved: int  # bytes, or 0 for the routing tables, where only the time matters
    seconds: float
    reference_seconds: float


def seconds_of(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of three runs of `repeats` launches, after one run that warms up."""
    runs = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        runs.append((time.perf_counter() - began) / repeats)
    return float(np.median(runs[1:]))


def copy_rate(device: torch.device, size: int, repeats: int) -> float:
    """Bytes a second, read and written, of torch's own copy of `size` bytes."""
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    return 2 * size / seconds_of(partial(target.copy_, source), device, repeats)


def measure(calls: Iterator[Call], device: torch.device, repeats: int) -> Iterator[Speed]:
    for name, moved, launch in calls:
        ours, reference = (partial(launch, each) for each in (TRITON, TORCH))
        yield Speed(
            name, moved, seconds_of(ours, device, repeats), seconds_of(reference, device, 1)
        )


def data_calls(device: torch.device, size: int, hidden: int) -> Iterator[Call]:
    """The kernels that move tokens, on about `size` bytes of bf16 rows in a random order."""
    count = max(size // (2 * hidden * _COPIES), 1)
    tokens = torch.randn(count, hidden, device=device).bfloat16()
    arena, rows = (tokens.repeat(_COPIES, 1) for _ in range(2))
    places = torch.randperm(len(rows), device=device).view(count, _COPIES) * 4
    own, unused = -1 - torch.arange(count, device=device)[:, None], torch.full_like(places, -1)
    to_arena, to_experts = (
        RowMap(torch.cat([places + flags, unused, own], 1).int(), own.new_empty(count, 8).int())
        for flags in (NEW_SUM, TO_EXPERT)
    )
    plain, as_fp8 = (
        Rows(tokens, tokens.new_zeros(len(rows), wire.row_bytes, dtype=torch.uint8), rows, wire)
        for wire in (wire_format(size, 8, 0, False) for size in (2 * hidden, fp8_row_bytes(hidden)))
    )
    weights, step = torch.ones(len(rows), device=device), Step(0, count, 0, 0)

    edges = np.linspace(0, len(rows), 65).astype(np.int64) * 2 * hidden
    pieces = pairwise(edges)
    table = np.array([(0, 1, lo, 0, rows.nbytes - hi, hi - lo) for lo, hi in pieces], SEGMENT)
    flat = as_bytes(rows), as_bytes(arena), as_bytes(rows), Segments(table, 1, device)
    fanned, quantised = tokens.nbytes + rows.nbytes, tokens.nbytes + as_fp8.arena.nbytes
    yield "copy_segments", 2 * rows.nbytes, lambda each: each.copy_segments(*flat, 0)
    yield "scatter_rows", fanned, lambda each: each.scatter_rows(plain, to_arena, None, False)(step)
    yield (
        "... as fp8",
        quantised,
        lambda each: each.scatter_rows(as_fp8, to_arena, None, True)(step),
    )
    yield "reduce_rows", fanned, lambda each: each.reduce_rows(plain, to_experts, weights)(step)
    yield "weight_grads", 3 * rows.nbytes, lambda each: each.weight_grads(arena, rows, weights)


def routing_calls(device: torch.device, tokens: int, experts: int) -> Iterator[Call]:
    """The kernels that count, for top-8 routing on two nodes of eight GPUs."""
    planner = TokenPlanner(Topology.load("h100"), None, Config(mode="dedup"), GPU_COSTS)
    counter = TokenCounter(planner, 0, experts, device)
    ids, blocks = torch.randint(experts, (tokens, 8), device=device), planner.blocks
    yield "count_routes", 0, lambda each: each.count_routes(ids, counter.lists, blocks)
    yield "+ pack_counts", 0, lambda each: counter.count(each, ids, [0] * HEADER, False)
