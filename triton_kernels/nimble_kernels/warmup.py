"""Compile ahead of time. A rank that compiled in mid-exchange would stall all of the others."""

import numpy as np
import torch

from nimble_kernels.backend import HOST, Kernels
from nimble_kernels.copy_segments import SEGMENT, Segments
from nimble_kernels.count_routes import Lists
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.link_rows import SEGMENT_HEAD, Links, segments_at
from nimble_kernels.pack_counts import SUMMARY, Records
from nimble_kernels.reduce_rows import accumulator
from nimble_kernels.row_map import RowMap, Rows, Step, wire_format
from nimble_kernels.windows import Windows


def warm_row_kernels(
    kernels: Kernels,
    links: Links,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    dedup: bool,
    fp8: bool,
    windows: int = 0,
) -> None:
    """Run all four passes of a layer on one token that goes nowhere.

    Args:
        kernels: the kernels to compile.
        links: those of one token whose ids are all -1. Their table is not read.
        tokens: [1, H], like the layer's.
        weights: [1, K], like the layer's.
        dedup: whether a row carries all of its token's choices.
        fp8: whether the forward dispatch quantises.
        windows: the GPUs of this node, to compile for the window route, or else 0.
    """
    (_, hidden), top_k, step = tokens.shape, weights.shape[1], Step(0, 1, 0, 1)
    links = links._replace(table=links.keys.new_zeros(segments_at(links) + links.segment_width))
    row_map = RowMap(links.keys.new_zeros(1, top_k + 1), links.keys.new_zeros(1, top_k))

    def rows(payload: int, with_weights: bool, routes: bool = False) -> Rows:
        size = weights.element_size() * with_weights
        wire = wire_format(payload, top_k if dedup else 1, size, routes)
        arena = tokens.new_zeros(1, wire.row_bytes, dtype=torch.uint8)
        ours, theirs = (weights, weights.new_zeros(1)) if with_weights else (None, None)
        pointers = links.keys.new_full((windows,), arena.data_ptr(), dtype=torch.int64)
        stamps = None if routes else links.keys.new_zeros(windows)
        mapped = Windows([arena[0]] * windows, pointers, stamps) if windows else None
        return Rows(tokens, arena, torch.zeros_like(tokens), wire, ours, theirs, 0, mapped)

    payload = tokens.nbytes
    dispatched = rows(fp8_row_bytes(hidden) if fp8 else payload, True, True)
    kernels.scatter_rows(dispatched, row_map, links, fp8)(step)
    kernels.reduce_rows(rows(payload, False), row_map, None)(step)
    if tokens.is_floating_point():
        scales = tokens.new_zeros(1, dtype=accumulator(tokens.dtype))
        kernels.scatter_rows(rows(payload, False), row_map, None, False)(step)
        kernels.reduce_rows(rows(payload, False), row_map, scales)(step)
        kernels.reduce_rows(rows(payload, True), row_map, None)(step)
        kernels.weight_grads(tokens, torch.zeros_like(tokens), scales)


def warm_host_kernels() -> None:
    """Fill numba's cache once, before starting ranks that would each compile the same."""
    zero, ids = torch.zeros(1, dtype=torch.int32), torch.full((1, 2), -1)
    counts, places = HOST.count_routes(ids, Lists(zero, zero.new_zeros(3, 4)), 1)
    records = Records(zero.new_zeros(2, 3), zero, zero.new_zeros(3), 0, 1 + SUMMARY)
    _, before = HOST.pack_counts(counts, zero, records)
    links = Links(ids, zero, places, before, zero.new_zeros(1, 3), zero, 1, SEGMENT_HEAD + 1)
    for dtype in (torch.float32, torch.bfloat16):
        warm_row_kernels(
            HOST, links, torch.zeros(1, 2, dtype=dtype), torch.zeros(1, 2), True, False
        )
    data, segment = torch.zeros(2, dtype=torch.uint8), np.array([(0, 0, 0, 0, 1, 1)], SEGMENT)
    HOST.copy_segments(data, data, data, Segments(segment, 1, data.device), 0)
