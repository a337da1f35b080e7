"""Moves the routing weights with the rows, for CPU tensors. They are copied byte by byte."""

import numpy as np

from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.windows import row_at, window_pointers
from nimble_kernels.row_map import TO_EXPERT, PassTensors, RowMap


def weight_arguments(tensors: PassTensors, row_map: RowMap) -> tuple:
    """Return the arguments of `scatter_weights` and `gather_weights` before `first_item`."""
    assert tensors.weights is not None and tensors.expert_weights is not None
    size = tensors.weights.element_size()
    return (
        as_array(tensors.weights, np.uint8).reshape(*tensors.weights.shape, size),
        as_array(tensors.arena, np.uint8),
        as_array(tensors.expert_weights, np.uint8).reshape(-1, size),
        window_pointers(tensors),
        row_map.slots.numpy(),
        row_map.order.numpy(),
        tensors.wire.weights_offset,
        tensors.wire.choices,
    )


@compiled
def scatter_weights(
    weights: np.ndarray,  # [T, K, bytes] uint8
    arena: np.ndarray,  # [any, row bytes] uint8
    expert_weights: np.ndarray,  # [R, bytes] uint8
    pointers: np.ndarray,  # [windows] int64
    slots: np.ndarray,  # [items, K + 1] int32
    order: np.ndarray,  # [T, K] int32
    offset: int,  # WireFormat.weights_offset
    choices: int,  # WireFormat.choices
    first_item: int,
    num_items: int,
) -> None:
    """Copy each item's weights to its slots."""
    top_k, size = weights.shape[1:]
    for item in range(first_item, first_item + num_items):
        location = slots[item, top_k]
        item_row = row_at(arena, pointers, max(location, 0))
        for k in range(top_k if location < 0 else choices):
            for byte in range(size):
                if location < 0:
                    value = weights[-1 - location, order[-1 - location, k], byte]
                else:
                    value = item_row[offset + k * size + byte]
                if slots[item, k] >= 0 and slots[item, k] & TO_EXPERT:
                    expert_weights[slots[item, k] >> 2, byte] = value
                # If rows carry all choices, every copy gets this weight, and else only slot k's.
                for j in range(top_k) if choices > 1 else range(k, k + 1):
                    if slots[item, j] >= 0 and not slots[item, j] & TO_EXPERT:
                        arena[slots[item, j] >> 2, offset + k % choices * size + byte] = value


@compiled
def gather_weights(
    weights: np.ndarray,
    arena: np.ndarray,
    expert_weights: np.ndarray,
    pointers: np.ndarray,
    slots: np.ndarray,
    order: np.ndarray,
    offset: int,
    choices: int,
    first_item: int,
    num_items: int,
) -> None:
    """Copy each slot's weight back into its item. The arguments are as for `scatter_weights`."""
    top_k, size = weights.shape[1:]
    for item in range(first_item, first_item + num_items):
        location = slots[item, top_k]
        item_row = row_at(arena, pointers, max(location, 0))
        for k in range(top_k if location < 0 else choices):
            slot = slots[item, k]
            for byte in range(size):
                if slot == -1:
                    value = np.uint8(0)
                elif slot >= 0 and slot & TO_EXPERT:
                    value = expert_weights[slot >> 2, byte]
                else:
                    row = slot >> 2 if slot >= 0 else -2 - slot
                    value = arena[row, offset + k % choices * size + byte]
                if location < 0:
                    weights[-1 - location, order[-1 - location, k], byte] = value
                else:
                    item_row[offset + k * size + byte] = value
