"""Compiles the kernels ahead of time, by running them on a token that has no expert.

A rank that compiled in the middle of an exchange would stall all other ranks.
"""

import numpy as np
import torch

from nimble_kernels.backend import HOST, Kernels
from nimble_kernels.copy_segments import BYTE_SEGMENT, ByteSegments
from nimble_kernels.count_routes import TokenLists
from nimble_kernels.fill_slots import SEGMENT_HEAD, SlotInputs, segments_offset
from nimble_kernels.fp8 import fp8_row_bytes
from nimble_kernels.pack_counts import SUMMARY_LENGTH, RecordSpec
from nimble_kernels.reduce_rows import accumulator_dtype
from nimble_kernels.row_map import ItemRange, PassTensors, RowMap, wire_format
from nimble_kernels.windows import MappedWindows


def warm_row_kernels(
    kernels: Kernels,
    slot_inputs: SlotInputs,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    dedup: bool,
    fp8: bool,
    windows: int = 0,
) -> None:
    """Compile the row kernels for all four passes of a layer.

    Args:
        kernels: The implementation to compile.
        slot_inputs: The inputs for one token whose expert ids are all -1. `table` is not read.
        tokens: [1, H], with the layer's dtype and device.
        weights: [1, K], with the dtype of the layer's routing weights.
        dedup: Whether a row carries all of its token's choices.
        fp8: Whether the forward dispatch quantises.
        windows: The number of GPUs in this node, to compile for the window route, or else 0.
    """
    hidden = tokens.shape[1]
    top_k = weights.shape[1]
    int32_zeros = slot_inputs.keys.new_zeros
    # A table of zeros ends in one TOKENS segment, which begins at item 0.
    table = int32_zeros(segments_offset(slot_inputs) + slot_inputs.segment_width)
    slot_inputs = slot_inputs._replace(table=table)
    row_map = RowMap(int32_zeros(1, top_k + 1), int32_zeros(1, top_k))
    step = ItemRange(first_item=0, items=1, first_segment=0, end_segment=1)

    def make_tensors(*, with_weights: bool, with_routes: bool = False) -> PassTensors:
        payload = fp8_row_bytes(hidden) if fp8 and with_routes else tokens.nbytes
        weight_bytes = weights.element_size() if with_weights else 0
        wire = wire_format(payload, top_k if dedup else 1, weight_bytes, with_routes)
        arena = tokens.new_zeros(1, wire.row_bytes, dtype=torch.uint8)
        tensors = PassTensors(tokens, arena, torch.zeros_like(tokens), wire)
        if with_weights:
            tensors = tensors._replace(weights=weights, expert_weights=weights.new_zeros(1))
        if windows:  # the arena stands in for every window
            pointers = arena.new_full((windows,), arena.data_ptr(), dtype=torch.int64)
            stamps = None if with_routes else int32_zeros(windows)
            mapped = MappedWindows([arena[0]] * windows, pointers, stamps)
            tensors = tensors._replace(windows=mapped)
        return tensors

    # Dispatch and combine.
    dispatched = make_tensors(with_weights=True, with_routes=True)
    kernels.scatter_rows(dispatched, row_map, slot_inputs, fp8)(step)
    kernels.reduce_rows(make_tensors(with_weights=False), row_map, None)(step)
    if tokens.is_floating_point():
        # Combine's backward, a weighted combine, dispatch's backward, and the weights' gradient.
        scales = tokens.new_zeros(1, dtype=accumulator_dtype(tokens.dtype))
        kernels.scatter_rows(make_tensors(with_weights=False), row_map, None, False)(step)
        kernels.reduce_rows(make_tensors(with_weights=False), row_map, scales)(step)
        kernels.reduce_rows(make_tensors(with_weights=True), row_map, None)(step)
        kernels.weight_grads(tokens, torch.zeros_like(tokens), scales)


def warm_host_kernels() -> None:
    """Fill numba's disk cache. Call it before starting CPU ranks, or each compiles the same."""
    zero = torch.zeros(1, dtype=torch.int32)
    zeros = zero.new_zeros
    expert_ids = torch.full((1, 2), -1)
    counts, places = HOST.count_routes(expert_ids, TokenLists(keys=zero, ranges=zeros(3, 4)), 1)
    records = RecordSpec(
        starts=zeros(2, 3), lists=zero, sets=zeros(3), experts=0, length=1 + SUMMARY_LENGTH
    )
    _, rows_before = HOST.pack_counts(counts, zero, records)
    slot_inputs = SlotInputs(
        expert_ids=expert_ids,
        keys=zero,
        places=places,
        rows_before=rows_before,
        gpus=zeros(1, 3),
        table=zero,
        stride=1,
        segment_width=SEGMENT_HEAD + 1,
    )
    for dtype in (torch.float32, torch.bfloat16):
        tokens = torch.zeros(1, 2, dtype=dtype)
        warm_row_kernels(HOST, slot_inputs, tokens, torch.zeros(1, 2), dedup=True, fp8=False)
    HOST.mark_tokens(expert_ids, 1, 1)
    HOST.reassign_choices(expert_ids, zeros(1, 4), 1, 1)
    data = torch.zeros(2, dtype=torch.uint8)
    one_byte = np.array([(0, 0, 0, 0, 1, 1)], BYTE_SEGMENT)
    HOST.copy_segments(data, data, data, ByteSegments(one_byte, 1, data.device), 0)
