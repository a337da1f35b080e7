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
from nimble_kernels.fill_runs import RUN

from nimble_kernels import TORCH, TRITON
from nimble_kernels.copy_segments import SEGMENT, Segments
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.tables import RowTree, Step, as_bytes
from nimble_moe.exchange.lists import Sorter
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology import Topology

_COPIES = 4  # of each row, as when top-8 routing meets two nodes
Call = tuple[str, int, tuple]  # a kernel, the bytes that it moves, and its arguments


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
    for name, moved, arguments in calls:
        ours, reference = (partial(getattr(each, name), *arguments) for each in (TRITON, TORCH))
        yield Speed(
            name, moved, seconds_of(ours, device, repeats), seconds_of(reference, device, 1)
        )


def data_calls(device: torch.device, size: int, hidden: int) -> Iterator[Call]:
    """The kernels that move tokens, on about `size` bytes of bf16 rows in a random order."""
    count = max(size // (2 * hidden * _COPIES), 1)
    tokens = torch.randn(count, hidden, device=device).bfloat16()
    arena, rows = (tokens.repeat(_COPIES, 1) for _ in range(2))
    in_order = torch.arange(count, dtype=torch.int32, device=device)
    slots = torch.randperm(len(rows), device=device).int().view(count, _COPIES)
    tree = RowTree(in_order, in_order, torch.nn.functional.pad(slots, (0, 8 - _COPIES), value=-1))
    packing, landing = Step(0, count, count, count), Step(0, 0, 0, count)
    wire = torch.zeros(len(rows), fp8_row_bytes(hidden), dtype=torch.uint8, device=device)
    weights = torch.ones(len(rows), device=device)

    edges = np.linspace(0, len(rows), 65).astype(np.int64) * 2 * hidden
    pieces = pairwise(edges)
    table = np.array([(0, 1, lo, 0, rows.nbytes - hi, hi - lo) for lo, hi in pieces], SEGMENT)
    flat = (as_bytes(rows), as_bytes(arena), as_bytes(rows))
    fanned = tokens.nbytes + rows.nbytes
    yield "copy_segments", 2 * rows.nbytes, (*flat, Segments(table, 1, device), 0)
    yield "scatter_rows", fanned, (tokens, arena, rows, tree, packing)
    yield "scatter_fp8", tokens.nbytes + wire.nbytes, (tokens, wire, rows, tree, packing)
    yield "reduce_rows", fanned, (tokens, arena, rows, tree, landing, weights)
    yield "weight_grads", 3 * rows.nbytes, (arena, rows, weights)


def routing_calls(device: torch.device, tokens: int, experts: int) -> Iterator[Call]:
    """The kernels that make the tables, for top-8 routing on two nodes of eight GPUs."""
    sorter = Sorter.of(Fabric(Topology.load("h100")), 0, experts, True, device)
    ids, lists = torch.randint(experts, (tokens, 8), device=device), sorter.lists
    counts = TORCH.count_routes(ids, lists, sorter.blocks)
    order = torch.randperm(8 * tokens, device=device).int()
    runs = np.array([(tokens, 0, 0, 0, k * tokens) for k in range(8)], RUN)
    yield "count_routes", 0, (ids, lists, sorter.blocks)
    yield "place_routes", 0, (ids, lists, counts)
    yield "link_routes", 0, (ids, lists, TORCH.place_routes(ids, lists, counts))
    yield "fill_runs", 0, (torch.empty_like(order), order, runs)
