"""reduce_rows for CPU tensors of fp32 or bf16. Other dtypes take the torch reference."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.routing_weights import gather_weights, weight_arguments
from nimble_kernels.host.tags import reduce_tags, tag_arguments
from nimble_kernels.host.windows import row_at, window_pointers
from nimble_kernels.reduce_rows import reduce_rows_reference
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, ItemRange, Launch, PassTensors, RowMap
from nimble_kernels.tags import stamps_differ

# NumPy has no bf16, so a uint16 holds its bits.
_NUMPY_TYPES = {torch.float32: np.float32, torch.bfloat16: np.uint16}


def _to_fp32(number: Any) -> Any:
    """Widen an element of a row to fp32. Only compiled code can call it, through the overload."""


@overload(_to_fp32)
def _to_fp32_overload(number):  # type: ignore[no-untyped-def]
    if number == numba.uint16:
        return lambda number: np.uint32(np.uint32(number) << 16).view(np.float32)
    return lambda number: number


def _round_like(number: Any, like: np.ndarray) -> Any:
    """Round an fp32 to the dtype of `like`, with ties to even. Only compiled code can call it."""


@overload(_round_like)
def _round_like_overload(number, like):  # type: ignore[no-untyped-def]
    def to_bf16(number, like):  # type: ignore[no-untyped-def]
        bits = np.float32(number).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.uint16(rounded if number == number else 0x7FC0)  # a NaN stays a NaN

    return to_bf16 if like.dtype == numba.uint16 else lambda number, like: number


@compiled
def _reduce_payloads(
    tokens: np.ndarray,  # [T, H], one of _NUMPY_TYPES
    arena: np.ndarray,  # [any, at least H], in the same type
    expert_rows: np.ndarray,  # [R, H], in the same type
    pointers: np.ndarray,  # [windows] int64
    scales: np.ndarray,  # [R] fp32, or empty
    slots: np.ndarray,  # [items, K + 1] int32
    first_item: int,
    num_items: int,
) -> None:
    """Sum the payloads in each item's slots into the item."""
    hidden = tokens.shape[1]
    total = np.zeros(hidden, np.float32)
    partial_sum = np.zeros(hidden, np.float32)
    for item in range(first_item, first_item + num_items):
        has_terms = False
        for slot in slots[item, :-1]:
            if slot < 0:
                continue
            if has_terms and slot & NEW_SUM:
                for i in range(hidden):
                    total[i] += _to_fp32(_round_like(partial_sum[i], tokens))
                    partial_sum[i] = 0
            scale = scales[slot >> 2] if len(scales) and slot & TO_EXPERT else np.float32(1)
            term = (expert_rows if slot & TO_EXPERT else arena)[slot >> 2]
            for i in range(hidden):
                partial_sum[i] += _to_fp32(term[i]) * scale
            has_terms = True

        location = slots[item, -1]
        result = tokens[-1 - location] if location < 0 else row_at(arena, pointers, location)
        for i in range(hidden):
            last_sum = _to_fp32(_round_like(partial_sum[i], tokens))
            result[i] = _round_like(total[i] + last_sum, tokens)
            total[i] = partial_sum[i] = 0


def reduce_rows(tensors: PassTensors, row_map: RowMap, scales: Tensor | None) -> Launch:
    """Return a function that sums the slots of one step's items."""
    numpy_type = _NUMPY_TYPES.get(tensors.tokens.dtype)
    if numpy_type is None or stamps_differ(tensors.windows, tensors.tag):
        return reduce_rows_reference(tensors, row_map, scales)
    tag_args = tag_arguments(tensors, row_map)
    weight_args = None if tensors.weights is None else weight_arguments(tensors, row_map)
    payload_args = (
        as_array(tensors.tokens, numpy_type),
        as_array(tensors.arena, numpy_type),
        as_array(tensors.expert_rows, numpy_type),
        window_pointers(tensors),
        np.empty(0, np.float32) if scales is None else as_array(scales, np.float32),
        row_map.slots.numpy(),
    )

    def launch(step: ItemRange) -> None:
        if not reduce_tags(*tag_args, step.first_item, step.items):
            reduce_rows_reference(tensors, row_map, scales)(step)
            return
        _reduce_payloads(*payload_args, step.first_item, step.items)
        if weight_args is not None:
            gather_weights(*weight_args, step.first_item, step.items)

    return launch
