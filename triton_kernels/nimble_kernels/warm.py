"""Compile ahead of time. A rank that compiled in mid-exchange would stall all of the others."""

import numpy as np
import torch

from nimble_kernels.backend import HOST, Kernels
from nimble_kernels.copy_segments import SEGMENT, Segments
from nimble_kernels.count_routes import Lists
from nimble_kernels.fill_runs import NO_INDEX, RUN
from nimble_kernels.reduce_rows import accumulator
from nimble_kernels.scatter_fp8 import fp8_row_bytes
from nimble_kernels.tables import RowTree, Step


def warm_token_kernels(
    kernels: Kernels,
    lists: Lists,
    blocks: int,
    hidden: int,
    dtype: torch.dtype,
    top_k: int,
    fp8: bool,
) -> None:
    """Run each kernel that such tokens can need, on one token that goes nowhere."""
    zero = lists.keys.new_zeros(1)
    ids = zero.new_full((1, top_k), -1, dtype=torch.int64)
    counts = kernels.count_routes(ids, lists, blocks)
    kernels.link_routes(ids, lists, kernels.place_routes(ids, lists, counts))
    kernels.fill_runs(zero, zero, np.array([(1, 0, 0, 1, NO_INDEX)], RUN))

    tree, step = RowTree(zero, zero, ids.int()), Step(0, 1, 1, 1)
    tokens, arena, rows = (zero.new_zeros(1, hidden, dtype=dtype) for _ in range(3))
    kernels.scatter_rows(tokens, arena, rows, tree, step)
    kernels.reduce_rows(tokens, arena, rows, tree, step, None)
    if dtype.is_floating_point:
        weights = zero.to(accumulator(dtype))
        kernels.reduce_rows(tokens, arena, rows, tree, step, weights)
        kernels.weight_grads(tokens, rows, weights)
    if fp8:
        wire = zero.new_zeros(1, fp8_row_bytes(hidden), dtype=torch.uint8)
        kernels.scatter_fp8(tokens, wire, rows, tree, step)


def warm_host_kernels() -> None:
    """Fill numba's cache once, before starting ranks that would each compile the same."""
    lists = Lists(torch.zeros(1, dtype=torch.int32), torch.zeros(1, 4, dtype=torch.int32))
    for dtype in (torch.float32, torch.bfloat16):
        warm_token_kernels(HOST, lists, 1, 2, dtype, 2, fp8=False)
    data, segment = torch.zeros(2, dtype=torch.uint8), np.array([(0, 0, 0, 0, 1, 1)], SEGMENT)
    HOST.copy_segments(data, data, data, Segments(segment, 1, data.device), 0)
